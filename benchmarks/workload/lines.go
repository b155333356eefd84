package workload

import (
	"bufio"
	"bytes"
	"fmt"
	"io"

	"github.com/baton/baton/services/term/plaintext"
)

const maxRowBytes = 64 << 20

// lineFeedReader normalizes line ends piece by piece, because a trace can be too large to read whole, as plaintext.Read does.
type lineFeedReader struct{ text *bufio.Reader }

func (r lineFeedReader) Read(p []byte) (int, error) {
	n, err := r.text.Read(p)
	// If a piece ends in the middle of "\r\n", its "\r" becomes the line feed, so the next piece must not bring another.
	if n > 0 && p[n-1] == '\r' {
		if next, _ := r.text.Peek(1); string(next) == "\n" {
			_, _ = r.text.Discard(1)
		}
	}
	return copy(p, plaintext.NormalizeLineEnds(string(p[:n]))), err
}

// lineCounter counts the lines that have been read through it, and bounds how much is read for one row.
type lineCounter struct {
	text     io.Reader
	lines    int
	rowBytes int
}

func (c *lineCounter) Read(p []byte) (int, error) {
	if c.rowBytes > maxRowBytes {
		return 0, fmt.Errorf("a row is larger than %d MiB", maxRowBytes>>20)
	}
	n, err := c.text.Read(p)
	c.lines += bytes.Count(p[:n], []byte("\n"))
	c.rowBytes += n
	return n, err
}

// endRow starts the bound anew for the next row.
func (c *lineCounter) endRow() { c.rowBytes = 0 }

// lineOf returns the line on which tail begins, where tail is the last of the text that has been read.
func (c *lineCounter) lineOf(tail []byte) int { return 1 + c.lines - bytes.Count(tail, []byte("\n")) }
