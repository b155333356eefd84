package gateway

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

// rest is the REST form of the gRPC API.
type rest struct {
	mux       *runtime.ServeMux
	marshaler runtime.Marshaler
	relay     *relay.Relay
}

// headerKey finds the reply's header, which grpc-gateway does not give to a stream's error handler.
type headerKey struct{}

// elapsedHeader has the nanoseconds that a request spent in this front, so that its TTFT includes them.
const elapsedHeader = "baton-elapsed"

// timeInREST believes only the gateway's own connection, since an earlier arrival is an earlier deadline.
func timeInREST(ctx context.Context, header func(string) string) time.Duration {
	if from, ok := peer.FromContext(ctx); !ok || from.Addr.Network() != "bufconn" {
		return 0
	}
	elapsed, _ := strconv.ParseInt(header(elapsedHeader), 10, 64)
	return time.Duration(elapsed)
}

// newREST serves through self, a connection to the gateway's own gRPC server.
func newREST(ctx context.Context, self *grpc.ClientConn, r *relay.Relay) (*rest, error) {
	s := &rest{relay: r, marshaler: &runtime.JSONPb{
		MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true},
		UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
	}}
	none := func(string) (string, bool) { return "", false }
	s.mux = runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, s.marshaler),
		runtime.WithDisablePathLengthFallback(),
		runtime.WithIncomingHeaderMatcher(none),
		runtime.WithMetadata(func(ctx context.Context, _ *http.Request) metadata.MD {
			caller := relay.CallerOf(ctx)
			header := metadata.Pairs(requestIDHeader, caller.RequestID, elapsedHeader, strconv.FormatInt(int64(time.Since(caller.Arrived)), 10))
			// Read and written again, since gRPC would refuse a malformed one.
			telemetry.LinkTo(caller.Link.Attach(ctx)).Write(func(name, value string) { header.Set(name, value) })
			return header
		}),
		runtime.WithOutgoingHeaderMatcher(func(name string) (string, bool) { return name, name != requestIDHeader && name != "content-type" }),
		runtime.WithOutgoingTrailerMatcher(none),
		runtime.WithErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, request *http.Request, err error) {
			// The relay's errors have details. This one is of a body that grpc-gateway could not read.
			if failure := status.Convert(err); failure.Code() == codes.InvalidArgument && len(failure.Details()) == 0 {
				r.TurnedAway(request.Context(), request.URL.Path, err)
			}
			s.fail(w, err)
		}),
		runtime.WithStreamErrorHandler(func(ctx context.Context, err error) *status.Status {
			if header, ok := ctx.Value(headerKey{}).(http.Header); ok {
				relay.AsError(err).HTTPStatus(header)
			}
			return status.Convert(err)
		}),
	)
	return s, cmp.Or(batonv1.RegisterInferenceServiceHandler(ctx, s.mux, self), batonv1.RegisterOperatorServiceHandler(ctx, s.mux, self))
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
	err = cmp.Or(err, checkUnknown(body))
	if err != nil {
		s.relay.TurnedAway(r.Context(), r.URL.Path, err)
		s.fail(w, err)
		return
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), headerKey{}, w.Header())))
}
