package gateway

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway/internal/openai"
	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/rpc"
)

const (
	headerLimit = 10 * time.Second
	bodyLimit   = time.Minute
	// writeLimit is for each write, so a stream lasts as long as its client reads.
	writeLimit = time.Minute
	idleLimit  = 2 * time.Minute
)

// newHTTPServer serves REST through self, a connection to the gateway's own gRPC server.
func newHTTPServer(ctx context.Context, r *relay.Relay, self *grpc.ClientConn, key apiKey, ready func() bool) (*http.Server, error) {
	marshaler := &runtime.JSONPb{
		MarshalOptions: protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true},
		// A misspelt or newer field would otherwise be dropped without a word.
		UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: false},
	}
	rest := runtime.NewServeMux(runtime.WithMarshalerOption(runtime.MIMEWildcard, marshaler))
	if err := batonv1.RegisterInferenceServiceHandler(ctx, rest, self); err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("/v1/", guard(key, openai.Handler(r), func(w http.ResponseWriter, _ *http.Request, err error) { openai.Fail(w, err) }))
	mux.Handle("/baton/v1/", guard(key, rest, func(w http.ResponseWriter, r *http.Request, err error) {
		runtime.HTTPError(r.Context(), rest, marshaler, w, r, err)
	}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !ready() {
			http.Error(w, "waiting for workers", http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ready\n")
	})
	return &http.Server{Handler: mux, ReadHeaderTimeout: headerLimit, ReadTimeout: bodyLimit, IdleTimeout: idleLimit}, nil
}

// guard checks the key, and bounds what a client can make the gateway read or wait for.
func guard(key apiKey, next http.Handler, fail func(http.ResponseWriter, *http.Request, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := key.check(r.Header.Get("Authorization")); err != nil {
			fail(w, r, err)
			return
		}
		r.Body = http.MaxBytesReader(w, r.Body, rpc.MaxMessageBytes)
		next.ServeHTTP(timedWriter{w}, r)
	})
}

type timedWriter struct{ http.ResponseWriter }

func (w timedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w timedWriter) Write(p []byte) (int, error) {
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(writeLimit))
	return w.ResponseWriter.Write(p)
}
