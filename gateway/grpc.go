package gateway

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/tap"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/record"
	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/autoscale"
)

const maxHeaderBytes = 64 << 10

// watchdogKey is the context key of the timer that ends a call whose client is too slow. gRPC has no such timeouts of its own.
type watchdogKey struct{}

// newGRPCServer returns a server with the health and reflection services. The caller registers Baton's own services.
func newGRPCServer(ring *keys.Ring, backend api.Backend, timeouts Timeouts, status *health.Server) *grpc.Server {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(rpc.MaxMessageBytes),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.ConnectionTimeout(timeouts.Header),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: idleLimit}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		// The key is checked here, before any of the request's message is read. Health and reflection need no key.
		grpc.InTapHandle(func(ctx context.Context, call *tap.Info) (context.Context, error) {
			if !strings.HasPrefix(call.FullMethodName, "/baton.") {
				return ctx, nil
			}
			header := func(name string) string { return strings.Join(call.Header.Get(name), ",") }
			caller, err := api.Identify(ring, header)
			if err != nil {
				backend.Rejected(caller.Attach(ctx), call.FullMethodName, err)
				return ctx, err
			}
			caller.Arrived = caller.Arrived.Add(-timeInREST(ctx, header))
			ctx, cancel := context.WithCancel(caller.Attach(ctx))
			watchdog := time.AfterFunc(timeouts.Body, cancel)
			context.AfterFunc(ctx, func() { watchdog.Stop() })
			return context.WithValue(ctx, watchdogKey{}, watchdog), nil
		}),
	)
	healthpb.RegisterHealthServer(server, status)
	reflection.Register(server)
	return server
}

// call is a gRPC call whose request has been read.
type call struct {
	ctx      context.Context
	watchdog *time.Timer
	header   metadata.MD
}

// begin stops the watchdog that limited the reading of the request. Every handler must call it.
func begin(ctx context.Context) call {
	watchdog, _ := ctx.Value(watchdogKey{}).(*time.Timer)
	watchdog.Stop()
	return call{ctx: ctx, watchdog: watchdog, header: metadata.Pairs(api.RequestIDHeader, api.CallerOf(ctx).RequestID)}
}

// end returns the call's error as the client gets it, and sends the request id. With an error, the id goes into the trailer,
// because gRPC's own retries stop once a client has received a header.
func (c call) end(err error) error {
	if err == nil {
		// This fails only if the header has gone out with a stream's first event.
		_ = grpc.SetHeader(c.ctx, c.header)
		return nil
	}
	_ = grpc.SetTrailer(c.ctx, c.header)
	failure := api.AsError(err)
	failure.RequestID = api.CallerOf(c.ctx).RequestID
	return failure
}

// inference is the gRPC front end, the InferenceService.
type inference struct {
	batonv1.UnimplementedInferenceServiceServer
	relay      *relay.Relay
	registry   *fleet.Registry
	autoscaler *fleet.Autoscaler
	timeouts   Timeouts
}

func (s inference) complete(ctx context.Context, request api.Request) (*batonv1.Completion, error) {
	c := begin(ctx)
	completion, err := api.Complete(ctx, s.relay, request)
	if err == nil {
		timing := http.Header{}
		record.SetTimingHeaders(timing, completion.GetRecord())
		for name, values := range timing {
			c.header.Set(name, values...)
		}
	}
	return completion, c.end(err)
}

// eventStream is the sending half of a call that streams events.
type eventStream interface {
	SetHeader(metadata.MD) error
	Send(*batonv1.Event) error
}

func (s inference) emitter(c call, stream eventStream) api.Emit {
	setHeader := sync.OnceValue(func() error { return stream.SetHeader(c.header) })
	return func(event *api.Event, _ bool) error {
		c.watchdog.Reset(s.timeouts.Write)
		defer c.watchdog.Stop()
		return cmp.Or(setHeader(), stream.Send(event))
	}
}

func (s inference) stream(request api.Request, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	c := begin(stream.Context())
	return c.end(s.relay.Stream(c.ctx, request, s.emitter(c, stream)))
}

func (s inference) Generate(ctx context.Context, r *batonv1.GenerateRequest) (*batonv1.Completion, error) {
	return s.complete(ctx, api.FromGenerate(r))
}

func (s inference) GenerateStream(r *batonv1.GenerateRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.stream(api.FromGenerate(r), stream)
}

func (s inference) Chat(ctx context.Context, r *batonv1.ChatRequest) (*batonv1.Completion, error) {
	return s.complete(ctx, api.FromChat(r))
}

func (s inference) ChatStream(r *batonv1.ChatRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.stream(api.FromChat(r), stream)
}

func (s inference) Prefill(ctx context.Context, r *batonv1.PrefillRequest) (*batonv1.PrefillResponse, error) {
	c := begin(ctx)
	response, err := relay.Prefiller{Relay: s.relay}.Prefill(ctx, api.FromPrefill(r))
	return response, c.end(err)
}

func (s inference) ChatAhead(stream grpc.BidiStreamingServer[batonv1.ChatUpdate, batonv1.Event]) error {
	c := begin(stream.Context())
	receive := func() (*batonv1.ChatUpdate, error) {
		c.watchdog.Reset(s.timeouts.Body)
		defer c.watchdog.Stop()
		update, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil, &api.Error{Code: codes.Aborted, Message: "the stream was closed without a commit, so there is no reply"}
		}
		return update, err
	}
	return c.end(relay.LiveChats{Relay: s.relay}.Serve(c.ctx, receive, s.emitter(c, stream)))
}

func (s inference) Detokenize(ctx context.Context, r *batonv1.DetokenizeRequest) (*batonv1.DetokenizeResponse, error) {
	c := begin(ctx)
	text, err := s.relay.Detokenize(ctx, r)
	return text, c.end(err)
}

func (s inference) Tokenize(ctx context.Context, r *batonv1.TokenizeRequest) (*batonv1.TokenizeResponse, error) {
	c := begin(ctx)
	tokens, err := s.relay.Tokenize(ctx, api.FromTokenize(r))
	return &batonv1.TokenizeResponse{TokenIds: tokens}, c.end(err)
}

func (s inference) ListModels(ctx context.Context, _ *batonv1.ListModelsRequest) (*batonv1.ListModelsResponse, error) {
	return &batonv1.ListModelsResponse{Models: s.relay.Models()}, begin(ctx).end(nil)
}

func (s inference) ListWorkers(ctx context.Context, _ *batonv1.ListWorkersRequest) (*batonv1.ListWorkersResponse, error) {
	return &batonv1.ListWorkersResponse{Workers: s.registry.Workers()}, begin(ctx).end(nil)
}

func (s inference) GetStatus(ctx context.Context, _ *batonv1.GetStatusRequest) (*batonv1.FleetStatus, error) {
	workers := s.registry.Workers()
	status := &batonv1.FleetStatus{Workers: workers, Replicas: s.autoscaler.Replicas(), GpuAdvice: autoscale.AdviseGPUs(workers)}
	return status, begin(ctx).end(nil)
}
