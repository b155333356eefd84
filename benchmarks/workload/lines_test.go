package workload

import (
	"bufio"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/baton/baton/services/testkit"
)

func TestLineEndsAreNormalizedWhereverAReadCutsThem(t *testing.T) {
	const text, want = "a\r\nb\rc\n\r\r\n\r", "a\nb\nc\n\n\n\n"
	for _, source := range []io.Reader{strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))} {
		testkit.Check(t, iotest.TestReader(lineFeedReader{bufio.NewReader(source)}, []byte(want)))
	}
}
