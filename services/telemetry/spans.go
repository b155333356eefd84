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

// The names of W3C's trace context, in HTTP and gRPC alike.
const (
	ParentHeader = "traceparent"
	StateHeader  = "tracestate"
)

// Link is a span as another process is told of it. The zero Link is none.
type Link struct{ Parent, State string }

// LinkFrom reads a request's headers.
func LinkFrom(header func(name string) string) Link {
	return Link{Parent: header(ParentHeader), State: header(StateHeader)}
}

// LinkTo returns the link to the span of ctx.
func LinkTo(ctx context.Context) Link {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return Link{}
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return LinkFrom(carrier.Get)
}

// Write sets the headers that it has.
func (l Link) Write(set func(name, value string)) {
	if l.Parent != "" {
		set(ParentHeader, l.Parent)
	}
	if l.Parent != "" && l.State != "" {
		set(StateHeader, l.State)
	}
}

// Attach makes it the parent of the next span. A malformed link is ignored, as W3C asks.
func (l Link) Attach(ctx context.Context) context.Context {
	if l.Parent == "" {
		return ctx
	}
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{ParentHeader: l.Parent, StateHeader: l.State})
}

// Continue starts a process's first span of a trace. With a nil tracer it only passes the link on.
func (l Link) Continue(ctx context.Context, tracer trace.Tracer, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	if tracer == nil {
		tracer = noop.Tracer{}
	}
	return tracer.Start(l.Attach(ctx), name, options...)
}

// Start starts a child of the span of ctx.
func Start(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	return trace.SpanFromContext(ctx).TracerProvider().Tracer(scope).Start(ctx, name, options...)
}

// End marks a span as failed, unless its client left. The message of an invalid request may quote it, and is left out.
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
