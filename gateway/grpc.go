package gateway

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/tap"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/autoscale"
)

const (
	requestIDHeader = relay.RequestIDHeader
	maxHeaderBytes  = 64 << 10
)

// watchdogKey finds the timer that ends a call whose client is too slow. gRPC has no such time-outs of its own.
type watchdogKey struct{}

func newGRPCServer(r *relay.Relay, patience Patience, status *health.Server) *grpc.Server {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(rpc.MaxMessageBytes),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.ConnectionTimeout(patience.Header),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: idleLimit}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		// Before any of the request is read. Health and reflection stay open.
		grpc.InTapHandle(func(ctx context.Context, call *tap.Info) (context.Context, error) {
			if !strings.HasPrefix(call.FullMethodName, "/baton.") {
				return ctx, nil
			}
			header := func(name string) string { return strings.Join(call.Header.Get(name), ",") }
			caller, err := r.Identify(header)
			if err != nil {
				r.TurnedAway(caller.Attach(ctx), call.FullMethodName, err)
				return ctx, err
			}
			caller.Arrived = caller.Arrived.Add(-timeInREST(ctx, header))
			ctx, cancel := context.WithCancel(caller.Attach(ctx))
			watchdog := time.AfterFunc(patience.Body, cancel)
			context.AfterFunc(ctx, func() { watchdog.Stop() })
			return context.WithValue(ctx, watchdogKey{}, watchdog), nil
		}),
	)
	batonv1.RegisterInferenceServiceServer(server, inference{relay: r, writeLimit: patience.Write})
	batonv1.RegisterOperatorServiceServer(server, operator{relay: r, writeLimit: patience.Write})
	healthpb.RegisterHealthServer(server, status)
	reflection.Register(server)
	return server
}

// inference is the InferenceService.
type inference struct {
	batonv1.UnimplementedInferenceServiceServer
	relay      *relay.Relay
	writeLimit time.Duration
}

// call is one that has been read.
type call struct {
	ctx      context.Context
	watchdog *time.Timer
	header   metadata.MD
}

func begin(ctx context.Context) call {
	watchdog, _ := ctx.Value(watchdogKey{}).(*time.Timer)
	watchdog.Stop()
	return call{ctx: ctx, watchdog: watchdog, header: metadata.Pairs(requestIDHeader, relay.CallerOf(ctx).RequestID)}
}

// end sends no header with an error, since gRPC's own retries stop once a client has had one.
func (c call) end(err error) error {
	if err == nil {
		// This fails only if the header has gone out with a stream's first event.
		_ = grpc.SetHeader(c.ctx, c.header)
		return nil
	}
	_ = grpc.SetTrailer(c.ctx, c.header)
	failure := relay.AsError(err)
	failure.RequestID = relay.CallerOf(c.ctx).RequestID
	return failure
}

func (s inference) complete(ctx context.Context, request relay.Request) (*batonv1.Completion, error) {
	c := begin(ctx)
	completion, err := s.relay.Complete(ctx, request)
	if err == nil {
		timing := http.Header{}
		relay.SetTiming(timing, completion.GetRecord())
		for name, values := range timing {
			c.header.Set(name, values...)
		}
	}
	return completion, c.end(err)
}

func (s inference) stream(request relay.Request, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	c := begin(stream.Context())
	setHeader := sync.OnceValue(func() error { return stream.SetHeader(c.header) })
	return c.end(s.relay.Stream(c.ctx, request, func(event *batonv1.Event, _ bool) error {
		c.watchdog.Reset(s.writeLimit)
		defer c.watchdog.Stop()
		return cmp.Or(setHeader(), stream.Send(event))
	}))
}

func (s inference) Generate(ctx context.Context, r *batonv1.GenerateRequest) (*batonv1.Completion, error) {
	return s.complete(ctx, relay.ForGenerate(r))
}

func (s inference) GenerateStream(r *batonv1.GenerateRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.stream(relay.ForGenerate(r), stream)
}

func (s inference) Chat(ctx context.Context, r *batonv1.ChatRequest) (*batonv1.Completion, error) {
	return s.complete(ctx, relay.ForChat(r))
}

func (s inference) ChatStream(r *batonv1.ChatRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.stream(relay.ForChat(r), stream)
}

func (s inference) Tokenize(ctx context.Context, r *batonv1.TokenizeRequest) (*batonv1.TokenizeResponse, error) {
	c := begin(ctx)
	tokens, err := s.relay.Tokenize(ctx, relay.ForTokenize(r))
	return &batonv1.TokenizeResponse{TokenIds: tokens}, c.end(err)
}

func (s inference) ListModels(ctx context.Context, _ *batonv1.ListModelsRequest) (*batonv1.ListModelsResponse, error) {
	return &batonv1.ListModelsResponse{Models: s.relay.Models()}, begin(ctx).end(nil)
}

func (s inference) ListWorkers(ctx context.Context, _ *batonv1.ListWorkersRequest) (*batonv1.ListWorkersResponse, error) {
	return &batonv1.ListWorkersResponse{Workers: s.relay.Fleet.Workers()}, begin(ctx).end(nil)
}

func (s inference) GetStatus(ctx context.Context, _ *batonv1.GetStatusRequest) (*batonv1.FleetStatus, error) {
	workers := s.relay.Fleet.Workers()
	return &batonv1.FleetStatus{Workers: workers, Replicas: s.relay.Fleet.Replicas(), GpuAdvice: autoscale.AdviseGPUs(workers)}, begin(ctx).end(nil)
}
