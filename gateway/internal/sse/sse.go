// Package sse writes a reply as server-sent events, for every front end that streams over HTTP.
package sse

import (
	"encoding/json"
	"net/http"
)

// maxBuffered is how many bytes of events may wait for the events right behind them.
const maxBuffered = 16 << 10

// Writer buffers events until Flush. It is for one goroutine at a time.
type Writer struct {
	response http.ResponseWriter
	// keepAlive is the comment that breaks a silence.
	keepAlive string
	started   bool
	buffer    []byte
	// marshalErr is why an event since the last Flush is missing.
	marshalErr error
}

// NewWriter returns a writer for the reply to r. Nothing is sent before the first Flush, so a request that fails before
// its first event can still get an ordinary error status.
func NewWriter(w http.ResponseWriter, r *http.Request) *Writer {
	// Older versions of openai-go take a blank line after a comment for an event without JSON, and fail. Readers built on
	// fetch() often cut the stream at blank lines, so only they get one.
	keepAlive := ": keep-alive\n"
	if r.Header.Get("Sec-Fetch-Mode") != "" {
		keepAlive = ": keep-alive\n\n"
	}
	return &Writer{response: w, keepAlive: keepAlive}
}

// Started reports whether the reply has become a stream. From then on, an error can only be sent as an event.
func (w *Writer) Started() bool { return w.started }

// Event buffers one event, whose data is the parts joined. The data must hold no line break, as compact JSON never does.
// An empty name leaves the "event:" line out.
func (w *Writer) Event(name string, parts ...[]byte) {
	w.start()
	if name != "" {
		w.buffer = append(w.buffer, "event: "...)
		w.buffer = append(w.buffer, name...)
		w.buffer = append(w.buffer, '\n')
	}
	w.buffer = append(w.buffer, "data: "...)
	for _, part := range parts {
		w.buffer = append(w.buffer, part...)
	}
	w.buffer = append(w.buffer, "\n\n"...)
}

// JSON buffers one event whose data is a value's JSON. If the value cannot be marshalled, the next Flush fails.
func JSON[Value any](w *Writer, name string, value Value) {
	data, err := json.Marshal(value)
	if err != nil {
		w.marshalErr = err
		return
	}
	w.Event(name, data)
}

// KeepAlive buffers a comment, which clients ignore and which keeps proxies from closing a silent stream.
func (w *Writer) KeepAlive() {
	w.start()
	w.buffer = append(w.buffer, w.keepAlive...)
}

func (w *Writer) start() {
	if w.started {
		return
	}
	w.started = true
	header := w.response.Header()
	header.Set("Content-Type", "text/event-stream")
	header.Set("Cache-Control", "no-cache")
	header.Set("X-Accel-Buffering", "no")
}

// Flush sends the buffered events. If more is set, another event follows at once, so a small buffer waits to share its write.
func (w *Writer) Flush(more bool) error {
	if err := w.marshalErr; err != nil {
		w.marshalErr = nil
		return err
	}
	if more && len(w.buffer) < maxBuffered {
		return nil
	}
	_, err := w.response.Write(w.buffer)
	w.buffer = w.buffer[:0]
	if err != nil {
		return err
	}
	return http.NewResponseController(w.response).Flush()
}
