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

// Link is a W3C trace context: the header values that tell another process which span to continue.
// The zero Link means no trace. It is unrelated to OpenTelemetry's span links.
type Link struct{ Parent, State string }

// LinkFrom reads the trace context from a request, whose headers header looks up.
func LinkFrom(header func(name string) string) Link {
	return Link{Parent: header(ParentHeader), State: header(StateHeader)}
}

// LinkTo returns the trace context of the current span of ctx.
func LinkTo(ctx context.Context) Link {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return Link{}
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return LinkFrom(carrier.Get)
}

// Write calls set for each header that has a value.
func (l Link) Write(set func(name, value string)) {
	if l.Parent != "" {
		set(ParentHeader, l.Parent)
	}
	if l.Parent != "" && l.State != "" {
		set(StateHeader, l.State)
	}
}

// Attach returns a context in which the linked span is the parent of the next span. A malformed link is ignored, as W3C requires.
func (l Link) Attach(ctx context.Context) context.Context {
	if l.Parent == "" {
		return ctx
	}
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{ParentHeader: l.Parent, StateHeader: l.State})
}

// Continue starts this process's first span of the linked trace. With a nil tracer it records nothing,
// but the returned context still carries the trace on to other processes.
func (l Link) Continue(
	ctx context.Context, tracer trace.Tracer, name string, options ...trace.SpanStartOption,
) (context.Context, trace.Span) {
	if tracer == nil {
		tracer = noop.Tracer{}
	}
	return tracer.Start(l.Attach(ctx), name, options...)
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
