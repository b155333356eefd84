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

	"golang.org/x/text/encoding"
	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxBytes = 4 << 20

// Decode follows a byte order mark if there is one, and makes every line end a line feed.
func Decode(r io.Reader) io.Reader {
	return transform.NewReader(r, transform.Chain(utf.BOMOverride(encoding.Nop.NewDecoder()), new(lineEnds)))
}

type lineEnds struct{ afterReturn bool }

func (l *lineEnds) Reset() { l.afterReturn = false }

func (l *lineEnds) Transform(to, from []byte, _ bool) (written, read int, err error) {
	for ; read < len(from); read++ {
		if written == len(to) {
			return written, read, transform.ErrShortDst
		}
		b := from[read]
		counted := b == '\n' && l.afterReturn
		l.afterReturn = b == '\r'
		if l.afterReturn {
			b = '\n'
		}
		if !counted {
			to[written] = b
			written++
		}
	}
	return written, read, nil
}

// Read decodes a whole small file.
func Read(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(Decode(file), maxBytes+1))
	switch {
	case err != nil:
		return "", err
	case len(content) > maxBytes:
		return "", fmt.Errorf("it is larger than %d MiB", maxBytes>>20)
	case !utf8.Valid(content) || strings.Contains(string(content), "\x00"):
		return "", errors.New("it is not text in UTF-8; save it as that")
	}
	return string(content), nil
}

// Printable keeps text from steering the terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}
