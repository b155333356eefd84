package openaiclient

import (
	"bufio"
	"bytes"
	"io"
	"iter"
	"time"
)

// Events reads a stream of server-sent events in OpenAI's manner.
type Events struct {
	lines *bufio.Scanner
	// Done is set once the stream has said that it is whole.
	Done bool
}

// NewEvents fails at a line of more than maxBytes. It does not close the stream.
func NewEvents(stream io.Reader, maxBytes int) *Events {
	lines := bufio.NewScanner(stream)
	lines.Buffer(nil, maxBytes)
	return &Events{lines: lines}
}

// All yields each event's data, which lasts until the next.
func (e *Events) All() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for e.lines.Scan() {
			data, isData := bytes.CutPrefix(e.lines.Bytes(), []byte("data:"))
			data = bytes.TrimSpace(data)
			if !isData || len(data) == 0 {
				continue
			}
			e.Done = string(data) == "[DONE]"
			if e.Done || !yield(data) {
				return
			}
		}
	}
}

// Err says why reading failed.
func (e *Events) Err() error { return e.lines.Err() }

// Finish closes a reply. Its end comes just after the last event, and frees the connection for the next request.
func Finish(reply io.ReadCloser) {
	const patience = 5 * time.Millisecond
	defer time.AfterFunc(patience, func() { _ = reply.Close() }).Stop()
	_, _ = io.CopyN(io.Discard, reply, maxReplyBytes)
	_ = reply.Close()
}
