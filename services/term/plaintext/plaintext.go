// Package plaintext reads text files as editors and spreadsheets save them, and makes other people's text safe to print.
package plaintext

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxBytes bounds the text that Read returns.
const maxBytes = 4 << 20

// Decode converts UTF-16 with a byte order mark to UTF-8, and drops the mark from either encoding. Other bytes pass unchanged.
func Decode(r io.Reader) io.Reader {
	return transform.NewReader(r, utf.BOMOverride(transform.Nop))
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// NormalizeLineEnds turns the line ends of Windows and of classic Mac OS into line feeds.
func NormalizeLineEnds(text string) string { return lineEnds.Replace(text) }

// Read returns the whole of a small text file, in UTF-8 and with line feeds.
func Read(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	// Normalizing can halve the text, so more than twice the bound must be read to know that the bound is exceeded.
	content, err := io.ReadAll(io.LimitReader(Decode(file), 2*maxBytes+1))
	if err != nil {
		return "", err
	}
	text := NormalizeLineEnds(string(content))
	if len(text) > maxBytes {
		return "", fmt.Errorf("it is larger than %d MiB", maxBytes>>20)
	}
	if !utf8.ValidString(text) || strings.Contains(text, "\x00") {
		return "", errors.New("it is not text in UTF-8; save it as that")
	}
	return text, nil
}

// Printable replaces control characters other than line feeds and tabs, so that text from a server or a file cannot steer a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}
