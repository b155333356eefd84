package gateway

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// rest is the REST form of the gRPC API.
type rest struct {
	mux       *runtime.ServeMux
	marshaler runtime.Marshaler
}

// headerKey finds the reply's header, which grpc-gateway does not give to a stream's error handler.
type headerKey struct{}

// newREST serves through self, a connection to the gateway's own gRPC server.
func newREST(ctx context.Context, self *grpc.ClientConn) (*rest, error) {
	s := &rest{marshaler: &runtime.JSONPb{
		MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true},
		UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
	}}
	none := func(string) (string, bool) { return "", false }
	s.mux = runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, s.marshaler),
		runtime.WithDisablePathLengthFallback(),
		runtime.WithIncomingHeaderMatcher(none),
		runtime.WithMetadata(func(ctx context.Context, _ *http.Request) metadata.MD {
			return metadata.Pairs(requestIDHeader, relay.CallerOf(ctx).RequestID)
		}),
		runtime.WithOutgoingHeaderMatcher(func(name string) (string, bool) { return name, name != requestIDHeader && name != "content-type" }),
		runtime.WithOutgoingTrailerMatcher(none),
		runtime.WithErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
			s.fail(w, err)
		}),
		runtime.WithStreamErrorHandler(func(ctx context.Context, err error) *status.Status {
			if header, ok := ctx.Value(headerKey{}).(http.Header); ok {
				relay.AsError(err).HTTPStatus(header)
			}
			return status.Convert(err)
		}),
	)
	return s, batonv1.RegisterInferenceServiceHandler(ctx, s.mux, self)
}

func (s *rest) fail(w http.ResponseWriter, err error) {
	// A status always marshals, and if the write fails, the client is gone.
	body, _ := s.marshaler.Marshal(status.Convert(err).Proto())
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(relay.AsError(err).HTTPStatus(w.Header()))
	_, _ = w.Write(body)
}

func (s *rest) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err = cmp.Or(err, checkUnknown(body)); err != nil {
		s.fail(w, err)
		return
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), headerKey{}, w.Header())))
}
