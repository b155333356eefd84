package gateway

import (
	"io"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/cors"

	"github.com/baton/baton/gateway/internal/console"
	openapi "github.com/baton/baton/proto"
	"github.com/baton/baton/services/telemetry"
)

// A body that waits for memory stays unread. On HTTP/2 it must then not use up the window that its connection's other streams need.
const (
	http2Streams     = 250
	http2StreamBytes = 256 << 10
)

func newHTTPServer(c Config, g guard, rest *rest, metrics http.Handler, ready func() bool) *http.Server {
	mux := http.NewServeMux()
	handleFrontEnds(mux, g)
	handleREST(mux, g, rest)
	mux.Handle("GET /metrics", g.identified(metrics, rest.fail))
	console.Register(mux)
	mux.HandleFunc("GET /openapi.json", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		timed := newTimedWriter(w, c.Timeouts.Write)
		defer timed.close()
		_, _ = io.WriteString(timed, openapi.Document)
	})
	telemetry.HandleProbes(mux, ready)
	var handler http.Handler = mux
	if len(c.Origins) > 0 {
		handler = cors.New(cors.Options{
			AllowedOrigins: c.Origins, AllowedMethods: []string{http.MethodGet, http.MethodPost}, AllowedHeaders: []string{"*"},
			ExposedHeaders: []string{"X-Request-Id", "Request-Id", "X-First-Token-Ms", "Server-Timing", "Retry-After"},
			MaxAge:         int(time.Hour.Seconds()),
		}).Handler(mux)
	}
	return &http.Server{
		Handler: handler, MaxHeaderBytes: maxHeaderBytes, ErrorLog: slog.NewLogLogger(c.Log.Handler(), slog.LevelWarn),
		ReadHeaderTimeout: c.Timeouts.Header, ReadTimeout: c.Timeouts.Body, IdleTimeout: idleLimit,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:          http2Streams,
			MaxReceiveBufferPerStream:     http2StreamBytes,
			MaxReceiveBufferPerConnection: http2Streams * http2StreamBytes,
		},
	}
}

// timedWriter fails a write that its client blocks for longer than a limit. The reply may be silent between writes for any time.
//
// It cannot just set a write deadline before each write. On HTTP/2, a deadline that passes resets the stream even if no write is under
// way, and setting and clearing one for each token would cost two messages to the connection's goroutine. So a write only notes when it
// started, and a timer looks at that note about once in each limit.
type timedWriter struct {
	http.ResponseWriter
	limit   time.Duration
	created time.Time
	// writeStarted is when the write under way started, as a duration since created. It is notWriting between writes.
	writeStarted atomic.Int64

	mu     sync.Mutex
	timer  *time.Timer
	closed bool
}

const notWriting = -1

// newTimedWriter returns a writer that the caller must close before its handler returns.
func newTimedWriter(response http.ResponseWriter, limit time.Duration) *timedWriter {
	w := &timedWriter{ResponseWriter: response, limit: limit, created: time.Now()}
	w.writeStarted.Store(notWriting)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer = time.AfterFunc(limit, w.check)
	return w
}

func (w *timedWriter) Write(p []byte) (int, error) {
	w.writeStarted.Store(int64(time.Since(w.created)))
	defer w.writeStarted.Store(notWriting)
	return w.ResponseWriter.Write(p)
}

// FlushError is what http.ResponseController calls to flush. A flush blocks on the client just as a write does.
func (w *timedWriter) FlushError() error {
	w.writeStarted.Store(int64(time.Since(w.created)))
	defer w.writeStarted.Store(notWriting)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// SetReadDeadline is what http.ResponseController calls to set the deadline of the request's body.
func (w *timedWriter) SetReadDeadline(deadline time.Time) error {
	return http.NewResponseController(w.ResponseWriter).SetReadDeadline(deadline)
}

func (w *timedWriter) check() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	var blocked time.Duration
	if started := w.writeStarted.Load(); started != notWriting {
		blocked = time.Since(w.created) - time.Duration(started)
	}
	if blocked < w.limit {
		w.timer.Reset(w.limit - blocked)
		return
	}
	// A deadline in the past fails the blocked write, and every later one.
	w.closed = true
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(w.created)
}

// close stops the timer. It leaves a deadline for the end of the reply, which the server writes after the handler has returned.
func (w *timedWriter) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	w.closed = true
	w.timer.Stop()
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(w.limit))
}
