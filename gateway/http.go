package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"time"

	"github.com/rs/cors"
	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/console"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/openai"
	openapi "github.com/baton/baton/proto"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/telemetry"
)

func newHTTPServer(c Config, ring *keys.Ring, backend api.Backend, rest *rest, metrics http.Handler, ready func() bool) *http.Server {
	g := guard{ring: ring, backend: backend, patience: c.Patience}
	mux := http.NewServeMux()
	mux.Handle("/v1/", g.wrap(openai.Handler(backend), openai.Fail))
	mux.Handle("/baton/v1/", g.wrap(rest, rest.fail))
	mux.Handle("GET /metrics", g.wrap(exemplarsForOperators(metrics), rest.fail))
	console.Register(mux)
	mux.HandleFunc("GET /openapi.json", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(&timedWriter{ResponseWriter: w, limit: c.Patience.Write}, openapi.Document)
	})
	telemetry.HandleProbes(mux, ready)
	var handler http.Handler = mux
	if len(c.Origins) > 0 {
		handler = cors.New(cors.Options{
			AllowedOrigins: c.Origins, AllowedMethods: []string{http.MethodGet, http.MethodPost}, AllowedHeaders: []string{"*"},
			ExposedHeaders: []string{"X-Request-Id", "X-First-Token-Ms", "Server-Timing", "Retry-After"}, MaxAge: int(time.Hour.Seconds()),
		}).Handler(mux)
	}
	return &http.Server{
		Handler: handler, MaxHeaderBytes: maxHeaderBytes, ErrorLog: slog.NewLogLogger(c.Log.Handler(), slog.LevelWarn),
		ReadHeaderTimeout: c.Patience.Header, ReadTimeout: c.Patience.Body, IdleTimeout: idleLimit,
	}
}

// guard stands before each HTTP front end. It checks the key, and bounds what a client can make the gateway read or wait for.
type guard struct {
	ring     *keys.Ring
	backend  api.Backend
	patience Patience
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
		timed := &timedWriter{ResponseWriter: w, limit: g.patience.Write}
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
			Message: fmt.Sprintf("the body did not arrive within %s", g.patience.Body),
		}
	case err != nil:
		return nil, &api.Error{Code: codes.InvalidArgument, Message: "cannot read the body: " + err.Error()}
	}
	// Editors on Windows begin a file with a byte order mark.
	return bytes.TrimPrefix(body, []byte("\ufeff")), nil
}

// timedWriter gives each write a time limit of its own, and a little more, so that not every token moves a timer.
type timedWriter struct {
	http.ResponseWriter
	limit    time.Duration
	deadline time.Time
}

func (w *timedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *timedWriter) Write(p []byte) (int, error) {
	if time.Until(w.deadline) < w.limit {
		w.deadline = time.Now().Add(w.limit + w.limit/16)
		_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(w.deadline)
	}
	return w.ResponseWriter.Write(p)
}
