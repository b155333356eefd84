package gateway

import (
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/tap"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	maxHeaderBytes = 64 << 10
	// smallMessageBytes bounds a request without a prompt, which is read without admission.
	smallMessageBytes = 64 << 10
	// The flow-control windows are fixed. A window that grew would let in the whole message of a call that still waits for memory.
	streamWindowBytes     = 64 << 10
	connectionWindowBytes = 16 << 20
)

// watchdogKey is the context key of the timer that ends a call whose client is too slow. gRPC has no such timeouts of its own.
type watchdogKey struct{}

// newGRPCServer returns a server with the health and reflection services. The caller registers Baton's own services.
func newGRPCServer(g guard, fromREST *restCallers, status *health.Server) *grpc.Server {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(smallMessageBytes),
		grpc.ForceServerCodecV2(newReplyCodec()),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.StaticStreamWindowSize(streamWindowBytes),
		grpc.StaticConnWindowSize(connectionWindowBytes),
		grpc.ConnectionTimeout(g.timeouts.Header),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: idleLimit}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		// The key is checked here, before any of the request's message is read. Health and reflection need no key.
		grpc.InTapHandle(func(ctx context.Context, call *tap.Info) (context.Context, error) {
			if !strings.HasPrefix(call.FullMethodName, "/baton.") {
				return ctx, nil
			}
			header := func(name string) string { return strings.Join(call.Header.Get(name), ",") }
			caller, known := fromREST.find(ctx, header(callerHeader))
			if !known {
				var err error
				caller, err = api.Identify(g.ring, header)
				if err != nil {
					g.backend.Rejected(caller.Attach(ctx), call.FullMethodName, err)
					return ctx, err
				}
			}
			ctx, cancel := context.WithCancel(caller.Attach(ctx))
			watchdog := time.AfterFunc(g.timeouts.Body, cancel)
			context.AfterFunc(ctx, func() { watchdog.Stop() })
			return context.WithValue(ctx, watchdogKey{}, watchdog), nil
		}),
	)
	healthpb.RegisterHealthServer(server, status)
	reflection.Register(server)
	return server
}

// guardedInference returns the InferenceService with a guard before each method that takes a prompt. The unary ones among those
// are described as streams, which is the same on the wire, so that nothing is read before their handlers run.
func guardedInference(g guard) *grpc.ServiceDesc {
	service := batonv1.InferenceService_ServiceDesc
	methods := service.Methods
	service.Methods = nil
	service.Streams = slices.Clone(service.Streams)
	for _, method := range methods {
		if slices.Contains([]string{"ListModels", "ListWorkers", "GetStatus"}, method.MethodName) {
			service.Methods = append(service.Methods, method)
			continue
		}
		service.Streams = append(service.Streams, grpc.StreamDesc{StreamName: method.MethodName, Handler: asStream(method.Handler)})
	}
	for i, stream := range service.Streams {
		service.Streams[i].Handler = admitCalls(g, path.Join("/", service.ServiceName, stream.StreamName), stream.Handler)
	}
	return &service
}

func asStream(unary grpc.MethodHandler) grpc.StreamHandler {
	return func(server any, stream grpc.ServerStream) error {
		reply, err := unary(server, stream.Context(), stream.RecvMsg, nil)
		if err != nil {
			return err
		}
		return stream.SendMsg(reply)
	}
}

// admitCalls returns a handler whose calls have a permit, and whose messages are read within the limits.
func admitCalls(g guard, method string, next grpc.StreamHandler) grpc.StreamHandler {
	return func(server any, stream grpc.ServerStream) error {
		ctx := stream.Context()
		caller := api.CallerOf(ctx)
		// The REST front end has admitted its own requests.
		if caller.Permit != nil {
			return next(server, &guardedStream{ServerStream: stream, ctx: ctx, guard: g, method: method, fromREST: true})
		}
		caller, err := g.admit(caller, method == batonv1.InferenceService_Prefill_FullMethodName)
		if err != nil {
			g.backend.Rejected(ctx, method, err)
			return begin(ctx).end(err)
		}
		guarded := &guardedStream{ServerStream: stream, ctx: caller.Attach(ctx), guard: g, method: method}
		defer guarded.close()
		return next(server, guarded)
	}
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
