package observe

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/services/telemetry/stats"
)

// Arrival is what is known of a request before it is checked.
type Arrival struct {
	ID   string
	At   time.Time
	Link telemetry.Link
	// Operation is "chat" or "text_completion", or empty if the request could not be read.
	Operation string
}

// Request is one request under observation. Its methods do nothing if it is nil.
type Request struct {
	observer *Observer
	arrival  Arrival
	span     trace.Span
	// These are set before any prompt begins.
	model string
	class policy.Class

	mu sync.Mutex
	// shown is the prompt that stands for the request: the one that waited longest.
	shown *Prompt
	// These are set if any prompt missed that objective.
	lateTTFT, lateITL bool
}

// Begin returns a context with the request's span. The request must be ended.
func (o *Observer) Begin(ctx context.Context, a Arrival) (context.Context, *Request) {
	if o == nil {
		return ctx, nil
	}
	r := &Request{observer: o, arrival: a}
	ctx, r.span = a.Link.Continue(ctx, o.config.Tracer, "request", trace.WithSpanKind(trace.SpanKindServer), trace.WithTimestamp(a.At))
	o.metrics.inFlight.Inc()
	return ctx, r
}

func (r *Request) exemplar() prometheus.Labels {
	// An exemplar holds 128 characters in all.
	const idRoom = 64
	exemplar := prometheus.Labels{"request_id": r.arrival.ID[:min(len(r.arrival.ID), idRoom)]}
	if r.span.SpanContext().IsSampled() {
		exemplar["trace_id"] = r.TraceID()
	}
	return exemplar
}

// TraceID is empty without a trace.
func (r *Request) TraceID() string {
	if r == nil || !r.span.SpanContext().HasTraceID() {
		return ""
	}
	return r.span.SpanContext().TraceID().String()
}

// Admitted says that the request has passed its checks, and now waits for a token.
func (r *Request) Admitted(model string, class policy.Class) {
	if r == nil {
		return
	}
	o := r.observer
	o.mu.Lock()
	defer o.mu.Unlock()
	r.model, r.class = o.label(model), class
	o.waiting[r] = struct{}{}
}

func (r *Request) stopWaiting() {
	r.observer.mu.Lock()
	defer r.observer.mu.Unlock()
	delete(r.observer.waiting, r)
}

// Fallback names what a request had to do without.
type Fallback string

// The fallbacks.
const (
	OfModel   Fallback = "model"
	OfDecode  Fallback = "decode"
	OfStream  Fallback = "migration"
	OfPrefill Fallback = "prefill"
	OfHandOff Fallback = "hand_off"
	OfCache   Fallback = "cache"
)

// FellBack counts one fallback.
func (r *Request) FellBack(kind Fallback, reason string) {
	if r != nil {
		r.observer.metrics.fallbacks.WithLabelValues(r.model, string(kind)).Inc()
		r.traceFallback(kind, reason)
	}
}

// End takes the request's usage so far, and its error as the operator may see it.
func (r *Request) End(usage *batonv1.Usage, failure *status.Status) {
	if r == nil {
		return
	}
	r.stopWaiting()
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	result := r.result(failure.Code(), now.Sub(r.arrival.At))
	counted := r.observer.metricsOf(ending{r.labels(""), failure.Code(), result})
	summary := &batonv1.RequestSummary{
		RequestId: r.arrival.ID, Arrived: timestamppb.New(r.arrival.At), Model: r.model, Class: string(r.class),
		Outcome: counted.outcome, Error: failure.Message(), DurationMs: stats.Milliseconds(now.Sub(r.arrival.At)), Usage: usage,
	}
	if r.shown != nil {
		summary.Record, summary.GapsMs, summary.GapsPerValue = r.shown.record, r.shown.strip, r.shown.gapsPerValue
	}
	r.observer.metrics.inFlight.Dec()
	counted.count(now, r, usage)
	r.endSpan(summary, failure.Err())
	r.observer.remember(summary, result != "" && r.shown == nil, now)
	logRequest(r.observer.config.Log, now, summary, r.TraceID())
}

func (r *Request) labels(route string) labels {
	return labels{r.model, route, string(r.class), r.arrival.Operation}
}

// result is empty if nothing was owed yet.
func (r *Request) result(outcome codes.Code, took time.Duration) string {
	switch unanswered := r.shown == nil; {
	case r.class == "", outcome == codes.InvalidArgument, outcome == codes.Canceled && unanswered && took <= r.objective().TTFT:
		return ""
	case outcome != codes.OK && outcome != codes.Canceled:
		return "failed"
	case r.lateTTFT || unanswered:
		return "missed_ttft"
	case r.lateITL:
		return "missed_itl"
	default:
		return "met"
	}
}

func (r *Request) objective() policy.Objective { return r.observer.config.Objectives.Of(r.class) }
