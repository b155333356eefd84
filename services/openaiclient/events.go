package openaiclient

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"iter"
	"time"
)

// Events is a stream of server-sent events as OpenAI's API uses them: each event is one "data:" line, and the last is "[DONE]".
type Events struct {
	body  io.Reader
	lines *bufio.Scanner
	done  bool
}

// NewEvents reads events from any body, where [Client.Open] reads them from a server. A line of more than maxBytes fails the stream.
func NewEvents(body io.Reader, maxBytes int) *Events {
	lines := bufio.NewScanner(body)
	lines.Buffer(nil, maxBytes)
	return &Events{body: body, lines: lines}
}

// Chunks yields each event decoded from JSON into a new Chunk, until "[DONE]" or the end of the body. An error is the last thing
// that it yields: an [*InlineError] if the server reported one, or else a malformed event or a failure to read.
func Chunks[Chunk any](events *Events) iter.Seq2[*Chunk, error] {
	return func(yield func(*Chunk, error) bool) {
		for data := range events.all() {
			chunk := new(Chunk)
			if err := decode(data, chunk); err != nil {
				yield(nil, err)
				return
			}
			if !yield(chunk, nil) {
				return
			}
		}
		if err := events.Err(); err != nil {
			yield(nil, fmt.Errorf("read the stream: %w", err))
		}
	}
}

// all yields each event's data, which is valid until the next is read.
func (e *Events) all() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for e.lines.Scan() {
			data, isData := bytes.CutPrefix(e.lines.Bytes(), []byte("data:"))
			data = bytes.TrimSpace(data)
			if !isData || len(data) == 0 {
				continue
			}
			e.done = string(data) == "[DONE]"
			if e.done || !yield(data) {
				return
			}
		}
	}
}

// Err returns the failure to read, if that is what ended the stream. It is nil after an error event or a malformed one.
func (e *Events) Err() error { return e.lines.Err() }

// Close ends the stream, which also makes a server that is still generating abort the request.
//
// A connection can be reused only if its reply was read to the end, and that end comes just after the last event.
// So Close first waits a few milliseconds for the end.
func (e *Events) Close() {
	const drainTimeout = 5 * time.Millisecond
	body, ok := e.body.(io.Closer)
	if !ok {
		return
	}
	timer := time.AfterFunc(drainTimeout, func() { _ = body.Close() })
	defer timer.Stop()
	_, _ = io.CopyN(io.Discard, e.body, defaultMaxBytes)
	_ = body.Close()
}
