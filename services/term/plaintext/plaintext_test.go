package plaintext_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"

	"github.com/baton/baton/services/term/plaintext"
	"github.com/baton/baton/services/testkit"
)

const text = "größe: 東京 🙂\n\nnext: 2\n"

func read(t *testing.T, content string) (string, error) {
	path := filepath.Join(t.TempDir(), "file")
	testkit.Check(t, os.WriteFile(path, []byte(content), 0o600))
	return plaintext.Read(path)
}

func utf16(order unicode.Endianness, bom unicode.BOMPolicy, text string) string {
	return testkit.Must(unicode.UTF16(order, bom).NewEncoder().String(text))
}

func TestFilesAreReadAsEditorsSaveThem(t *testing.T) {
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	for name, content := range map[string]string{
		"UTF-8":                        text,
		"UTF-8 with a byte order mark": "\ufeff" + windows,
		"UTF-16, little-endian":        utf16(unicode.LittleEndian, unicode.UseBOM, windows),
		"UTF-16, big-endian":           utf16(unicode.BigEndian, unicode.UseBOM, text),
		"carriage returns alone":       strings.ReplaceAll(text, "\n", "\r"),
		"mixed line ends":              strings.Replace(text, "\n\n", "\r\r\n", 1),
	} {
		if got, err := read(t, content); err != nil || got != text {
			t.Errorf("%s is read as %q, %v", name, got, err)
		}
	}
	for _, short := range []string{"", "a", "ab"} {
		if got := testkit.Must(read(t, short)); got != short {
			t.Errorf("%q is read as %q", short, got)
		}
	}
}

func TestAFileThatIsNotTextIsRefused(t *testing.T) {
	utf16WithoutMark := utf16(unicode.LittleEndian, unicode.IgnoreBOM, "key")
	for _, content := range []string{"gr\xf6\xdfe", "\ufeffgr\xf6\xdfe", utf16WithoutMark, "PK\x03\x04\x00"} {
		_, err := read(t, content)
		testkit.WantError(t, err, "not text in UTF-8")
	}
}

func TestTheSizeLimitCountsTheDecodedText(t *testing.T) {
	const limit = 4 << 20
	if got := testkit.Must(read(t, strings.Repeat("\r\n", limit))); len(got) != limit {
		t.Errorf("%d bytes were read", len(got))
	}
	for _, end := range []string{"\n", "\r\n"} {
		_, err := read(t, strings.Repeat(end, limit+1))
		testkit.WantError(t, err, "larger than 4 MiB")
	}
}

func TestDecodeWorksOnAStreamAndKeepsBytesThatAreNotUTF8(t *testing.T) {
	for content, want := range map[string]string{utf16(unicode.LittleEndian, unicode.UseBOM, text): text, "caf\xe9": "caf\xe9"} {
		if got := string(testkit.Must(io.ReadAll(plaintext.Decode(iotest.OneByteReader(strings.NewReader(content)))))); got != want {
			t.Errorf("%q is decoded as %q", content, got)
		}
	}
}

func TestPrintableReplacesControlCharactersButNotLayout(t *testing.T) {
	if got := plaintext.Printable("a\x1b[2J\r\u009b\tb\n"); got != "a\ufffd[2J\ufffd\ufffd\tb\n" {
		t.Errorf("got %q", got)
	}
}
