package gateway

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

const (
	selfBufferBytes = 1 << 20
	selfWindowBytes = 64 << 10
)

// rest is the REST form of the gRPC API. grpc-gateway streams only over a real gRPC connection, so this front end calls the gateway's own
// gRPC server through an in-memory listener.
type rest struct {
	// listener must be served by the gRPC server.
	listener  *bufconn.Listener
	self      *grpc.ClientConn
	mux       *runtime.ServeMux
	marshaler runtime.Marshaler
	backend   api.Backend
}

// headerKey is the context key of the reply's header, which grpc-gateway does not give to a stream's error handler.
type headerKey struct{}

// elapsedHeader has the nanoseconds that a request spent in the REST front end, so that its TTFT includes them.
const elapsedHeader = "baton-elapsed"

// timeInREST reads elapsedHeader. It trusts only the gateway's own connection, because a client could claim an earlier arrival to get an
// earlier deadline.
func timeInREST(ctx context.Context, header func(string) string) time.Duration {
	if from, ok := peer.FromContext(ctx); !ok || from.Addr.Network() != "bufconn" {
		return 0
	}
	elapsed, _ := strconv.ParseInt(header(elapsedHeader), 10, 64)
	return time.Duration(elapsed)
}

// newREST returns a front end that the caller closes.
func newREST(ctx context.Context, backend api.Backend) (_ *rest, err error) {
	s := &rest{backend: backend, listener: bufconn.Listen(selfBufferBytes), marshaler: &runtime.JSONPb{
		MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true},
		UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
	}}
	s.self, err = grpc.NewClient("passthrough:///gateway",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		// A window that grew would buffer megabytes for each slow reader.
		grpc.WithStaticStreamWindowSize(selfWindowBytes), grpc.WithStaticConnWindowSize(selfBufferBytes),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return s.listener.DialContext(ctx) }))
	if err != nil {
		return nil, err
	}

	none := func(string) (string, bool) { return "", false }
	s.mux = runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, s.marshaler),
		runtime.WithDisablePathLengthFallback(),
		runtime.WithIncomingHeaderMatcher(none),
		runtime.WithMetadata(callerMetadata),
		runtime.WithOutgoingHeaderMatcher(func(name string) (string, bool) {
			return name, name != api.RequestIDHeader && name != "content-type"
		}),
		runtime.WithOutgoingTrailerMatcher(none),
		runtime.WithErrorHandler(s.handleError),
		runtime.WithRoutingErrorHandler(s.noRoute),
		runtime.WithStreamErrorHandler(handleStreamError),
	)
	err = cmp.Or(batonv1.RegisterInferenceServiceHandler(ctx, s.mux, s.self), batonv1.RegisterOperatorServiceHandler(ctx, s.mux, s.self))
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *rest) close() { _ = s.self.Close() }

// callerMetadata passes the request's id, its arrival, its session and its trace on to the gRPC server.
func callerMetadata(ctx context.Context, r *http.Request) metadata.MD {
	caller := api.CallerOf(ctx)
	header := metadata.Pairs(api.RequestIDHeader, caller.RequestID, elapsedHeader, strconv.FormatInt(int64(time.Since(caller.Arrived)), 10))
	header.Set(api.SessionHeader, caller.Session)
	// grpc-gateway itself passes on the Authorization header.
	if key := r.Header.Get(api.KeyHeader); key != "" && !strings.ContainsFunc(key, func(r rune) bool { return r < ' ' || r > '~' }) {
		header.Set(api.KeyHeader, key)
	}
	// The trace headers are written anew and not copied, because gRPC would refuse a call with a malformed header.
	telemetry.TraceContextOf(caller.Link.Attach(ctx)).Write(func(name, value string) { header.Set(name, value) })
	return header
}

func (s *rest) handleError(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
	// The relay's errors have details. An error without any is about a body that grpc-gateway could not read, which the relay never saw.
	if failure := status.Convert(err); failure.Code() == codes.InvalidArgument && len(failure.Details()) == 0 {
		s.backend.Rejected(r.Context(), r.URL.Path, err)
	}
	s.fail(w, err)
}

func (s *rest) noRoute(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, r *http.Request, code int) {
	err := noRoute(r)
	if code == http.StatusMethodNotAllowed {
		err.Code = codes.Unimplemented
	}
	s.fail(w, err)
}

// handleStreamError sets the error's headers, such as Retry-After. They take effect if the stream fails before its first event.
func handleStreamError(ctx context.Context, err error) *status.Status {
	if header, ok := ctx.Value(headerKey{}).(http.Header); ok {
		api.AsError(err).HTTPStatus(header)
	}
	return status.Convert(err)
}

func (s *rest) fail(w http.ResponseWriter, err error) {
	// A status always marshals, and if the write fails, the client is gone.
	body, _ := s.marshaler.Marshal(status.Convert(err).Proto())
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(api.AsError(err).HTTPStatus(w.Header()))
	_, _ = w.Write(body)
}

func (s *rest) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	err = cmp.Or(err, checkUnknownFields(body))
	if err != nil {
		s.backend.Rejected(r.Context(), r.URL.Path, err)
		s.fail(w, err)
		return
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), headerKey{}, w.Header())))
}
