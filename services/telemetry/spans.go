package telemetry

import (
	"context"
	"errors"

	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The names of the W3C trace context headers, which are the same in HTTP and in gRPC metadata.
const (
	ParentHeader = "traceparent"
	StateHeader  = "tracestate"
)

// TraceContext is a W3C trace context: the header values that tell another process which span to continue.
// The zero TraceContext means no trace.
type TraceContext struct{ Parent, State string }

// TraceContextFrom reads the trace context from a request, whose headers header looks up.
func TraceContextFrom(header func(name string) string) TraceContext {
	return TraceContext{Parent: header(ParentHeader), State: header(StateHeader)}
}

// TraceContextOf returns the trace context of the current span of ctx.
func TraceContextOf(ctx context.Context) TraceContext {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return TraceContext{}
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return TraceContextFrom(carrier.Get)
}

// Write calls set for each header that has a value.
func (t TraceContext) Write(set func(name, value string)) {
	if t.Parent != "" {
		set(ParentHeader, t.Parent)
	}
	if t.Parent != "" && t.State != "" {
		set(StateHeader, t.State)
	}
}

// Attach returns a context in which the linked span is the parent of the next span. A malformed link is ignored, as W3C requires.
func (t TraceContext) Attach(ctx context.Context) context.Context {
	if t.Parent == "" {
		return ctx
	}
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{ParentHeader: t.Parent, StateHeader: t.State})
}

// Continue starts this process's first span of the linked trace. With a nil tracer it records nothing,
// but the returned context still carries the trace on to other processes.
func (t TraceContext) Continue(
	ctx context.Context, tracer trace.Tracer, name string, options ...trace.SpanStartOption,
) (context.Context, trace.Span) {
	if tracer == nil {
		tracer = noop.Tracer{}
	}
	return tracer.Start(t.Attach(ctx), name, options...)
}

// Start starts a child of the span of ctx.
func Start(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	return trace.SpanFromContext(ctx).TracerProvider().Tracer(scope).Start(ctx, name, options...)
}

// End ends a span, and marks it as failed if err is neither nil nor a cancellation. The message of an invalid
// request's error is left out, because it may quote the client's prompt.
func End(span trace.Span, err error) {
	switch code := status.Code(err); {
	case err == nil || code == codes.Canceled || errors.Is(err, context.Canceled):
	case code == codes.InvalidArgument:
		span.SetStatus(otelcodes.Error, "the request is invalid")
	default:
		span.SetStatus(otelcodes.Error, err.Error())
	}
	span.End()
}
