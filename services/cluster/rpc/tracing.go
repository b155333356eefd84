package rpc

import (
	"context"
	"strings"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

// These interceptors stand in for otelgrpc. Baton ends a finished stream by cancelling it,
// which otelgrpc would record as a failure in every trace.

// clientTracing sends the caller's trace context with each call.
func clientTracing() []grpc.DialOption {
	withTraceContext := func(ctx context.Context) context.Context {
		telemetry.TraceContextOf(ctx).Write(func(name, value string) { ctx = metadata.AppendToOutgoingContext(ctx, name, value) })
		return ctx
	}
	return []grpc.DialOption{
		grpc.WithUnaryInterceptor(func(
			ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
		) error {
			return invoke(withTraceContext(ctx), method, request, reply, conn, options...)
		}),
		grpc.WithStreamInterceptor(func(
			ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption,
		) (grpc.ClientStream, error) {
			return open(withTraceContext(ctx), desc, conn, method, options...)
		}),
	}
}

// serverTracing continues the caller's trace with a span for each call. Liveness pings get no span.
func serverTracing(tracer trace.Tracer) []grpc.ServerOption {
	start := func(ctx context.Context, method string) (context.Context, trace.Span) {
		link := telemetry.TraceContextFrom(func(name string) string { return strings.Join(metadata.ValueFromIncomingContext(ctx, name), ",") })
		caller := trace.SpanContextFromContext(link.Attach(ctx))
		ctx, span := link.Continue(ctx, tracer, strings.TrimPrefix(method, "/"), trace.WithSpanKind(trace.SpanKindServer))
		if caller.IsValid() {
			ctx = trace.ContextWithSpan(ctx, underCaller{span, caller})
		}
		return ctx, span
	}
	return []grpc.ServerOption{
		grpc.UnaryInterceptor(func(
			ctx context.Context, request any, call *grpc.UnaryServerInfo, handle grpc.UnaryHandler,
		) (reply any, err error) {
			if call.FullMethod == batonv1.PeerService_Ping_FullMethodName {
				return handle(ctx, request)
			}
			ctx, span := start(ctx, call.FullMethod)
			defer func() { telemetry.End(span, err) }()
			return handle(ctx, request)
		}),
		grpc.StreamInterceptor(func(server any, stream grpc.ServerStream, call *grpc.StreamServerInfo, handle grpc.StreamHandler) (err error) {
			ctx, span := start(stream.Context(), call.FullMethod)
			defer func() { telemetry.End(span, err) }()
			return handle(server, tracedStream{stream, ctx})
		}),
	}
}

// underCaller is a call's span that makes its children those of the caller's span. A worker that is killed
// never exports its open spans, so their children would have no parent in the trace.
type underCaller struct {
	trace.Span
	caller trace.SpanContext
}

func (s underCaller) SpanContext() trace.SpanContext { return s.caller }

type tracedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s tracedStream) Context() context.Context { return s.ctx }
