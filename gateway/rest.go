package gateway

import (
	"cmp"
	"context"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"sync"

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
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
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
	callers   *restCallers
}

// headerKey is the context key of the reply's header, which grpc-gateway does not give to a stream's error handler.
type headerKey struct{}

// callerHeader has the number under which restCallers keeps a call's api.Caller.
const callerHeader = "baton-caller"

// restCallers passes each REST request's api.Caller on to the gRPC server, which would otherwise identify and admit the request again.
// It is safe for concurrent use.
type restCallers struct {
	mu       sync.Mutex
	byNumber map[string]api.Caller
	last     int
}

// add returns the value for callerHeader. It holds until remove is called.
func (c *restCallers) add(caller api.Caller) (number string, remove func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last++
	number = strconv.Itoa(c.last)
	c.byNumber[number] = caller
	return number, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.byNumber, number)
	}
}

// find trusts only the gateway's own connection.
func (c *restCallers) find(ctx context.Context, number string) (_ api.Caller, found bool) {
	if from, ok := peer.FromContext(ctx); !ok || from.Addr.Network() != "bufconn" {
		return api.Caller{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	caller, found := c.byNumber[number]
	return caller, found
}

// newREST returns a front end that the caller closes.
func newREST(ctx context.Context, backend api.Backend) (_ *rest, err error) {
	s := &rest{backend: backend, listener: bufconn.Listen(selfBufferBytes), marshaler: &runtime.JSONPb{
		MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true},
		UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
	}}
	s.callers = &restCallers{byNumber: map[string]api.Caller{}}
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
		runtime.WithMetadata(func(_ context.Context, r *http.Request) metadata.MD {
			return metadata.Pairs(callerHeader, r.Header.Get(callerHeader))
		}),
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

// serveWithPrompt is ServeHTTP for a request whose body is in memory.
func (s *rest) serveWithPrompt(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	err = cmp.Or(err, checkUnknownFields(body))
	if err != nil {
		s.backend.Rejected(r.Context(), r.URL.Path, err)
		s.fail(w, err)
		return
	}
	r.Body = jsonbody.InMemory(body)
	s.ServeHTTP(w, r)
}

func (s *rest) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	number, remove := s.callers.add(api.CallerOf(r.Context()))
	defer remove()
	r.Header.Set(callerHeader, number)
	// grpc-gateway would pass the key on, and gRPC refuses a header that is not ASCII.
	r.Header.Del("Authorization")
	s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), headerKey{}, w.Header())))
}
