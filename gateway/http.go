package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/cors"
	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/console"
	"github.com/baton/baton/gateway/internal/keys"
	openapi "github.com/baton/baton/proto"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/telemetry"
)

func newHTTPServer(c Config, ring *keys.Ring, backend api.Backend, rest *rest, metrics http.Handler, ready func() bool) *http.Server {
	g := guard{ring: ring, backend: backend, timeouts: c.Timeouts}
	mux := http.NewServeMux()
	handleFrontEnds(mux, g)
	mux.Handle("/baton/v1/", g.wrap(rest, rest.fail))
	mux.Handle("GET /metrics", g.wrap(exemplarsForOperators(metrics), rest.fail))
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
	}
}

// guard stands before each HTTP front end. It checks the key, and bounds what a client can make the gateway read or wait for.
type guard struct {
	ring     *keys.Ring
	backend  api.Backend
	timeouts Timeouts
}

// wrap returns a handler whose requests have an api.Caller and a body in memory. fail writes an error in the front end's format.
func (g guard) wrap(next http.Handler, fail func(http.ResponseWriter, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller, err := api.Identify(g.ring, r.Header.Get)
		r = r.WithContext(caller.Attach(r.Context()))
		w.Header().Set(api.RequestIDHeader, caller.RequestID)
		var body []byte
		if err == nil {
			body, err = g.readBody(w, r)
		}
		timed := newTimedWriter(w, g.timeouts.Write)
		defer timed.close()
		if err != nil {
			g.backend.Rejected(r.Context(), r.URL.Path, err)
			fail(timed, err)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		next.ServeHTTP(timed, r)
	})
}

func (g guard) readBody(w http.ResponseWriter, r *http.Request) (body []byte, err error) {
	if r.ContentLength <= rpc.MaxMessageBytes {
		body, err = io.ReadAll(http.MaxBytesReader(w, r.Body, rpc.MaxMessageBytes))
	}
	_, tooLarge := errors.AsType[*http.MaxBytesError](err)
	switch {
	case tooLarge || r.ContentLength > rpc.MaxMessageBytes:
		return nil, &api.Error{
			Code: codes.InvalidArgument, Reason: api.TooLarge,
			Message: fmt.Sprintf("the body is larger than %d MiB", rpc.MaxMessageBytes>>20),
		}
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, &api.Error{
			Code: codes.DeadlineExceeded, Reason: api.TooSlow,
			Message: fmt.Sprintf("the body did not arrive within %s", g.timeouts.Body),
		}
	case err != nil:
		return nil, &api.Error{Code: codes.InvalidArgument, Message: "cannot read the body: " + err.Error()}
	}
	// Editors on Windows begin a file with a byte order mark.
	return bytes.TrimPrefix(body, []byte("\ufeff")), nil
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
