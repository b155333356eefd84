package observe

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/services/telemetry/stats"
)

// Arrival is what is known of a request before it is checked.
type Arrival struct {
	ID string
	// Key is the name of the API key, or empty if the key was wrong.
	Key  string
	At   time.Time
	Link telemetry.TraceContext
	// Operation is "chat" or "text_completion", or empty if the request could not be read.
	Operation string
}

// Request is one request under observation. Its methods do nothing if it is nil.
type Request struct {
	observer *Observer
	arrival  Arrival
	span     trace.Span
	// Admitted sets the next four before any prompt starts, so they need no lock.
	model      string
	class      policy.Class
	timeSeries *timeSeries
	// queuesBefore is the integral of the model's queues up to the request's admission.
	queuesBefore policy.Queues
	// lostWorker is set once a worker has failed or drained under the request.
	lostWorker atomic.Bool

	mu sync.Mutex
	// slowest is the prompt that waited longest for its first token. Its record stands for the whole request.
	slowest *Prompt
	// lateTTFT and lateITL are set if any prompt missed that objective.
	lateTTFT, lateITL bool
	deviceMs          float64
	// decoder is the worker that a prompt was last routed to.
	decoder     *batonv1.Worker
	leftWorkers []string
}

// Begin starts observing a request, and returns a context with the request's span. The caller must call End.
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
	// Prometheus allows an exemplar's labels 128 characters in all.
	const idRoom = 64
	exemplar := prometheus.Labels{"request_id": r.arrival.ID[:min(len(r.arrival.ID), idRoom)]}
	if r.span.SpanContext().IsSampled() {
		exemplar["trace_id"] = r.TraceID()
	}
	return exemplar
}

// TraceID returns the id of the request's trace, or the empty string if it has none.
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
	r.model = o.label(model)
	r.class = class
	o.waiting[r] = struct{}{}
	o.mu.Unlock()
	now := time.Now()
	r.countArrival(now)
	r.queuesBefore = o.fleet.queuesSoFar(r.model, class, now)
}

func (r *Request) countArrival(now time.Time) {
	r.timeSeries = r.observer.timeSeriesOf(modelClass{r.model, r.class})
	r.timeSeries.addArrival(now)
}

func (r *Request) stopWaiting() {
	r.observer.mu.Lock()
	defer r.observer.mu.Unlock()
	delete(r.observer.waiting, r)
}

// FirstToken counts a prompt's first token. It keeps the record, which must not be changed later. The caller must end the prompt.
func (r *Request) FirstToken(first *batonv1.Record, promptTokens int) *Prompt {
	if r == nil {
		return nil
	}
	r.stopWaiting()
	now := time.Now()
	s := r.observer.seriesOf(r.labels(first.GetRoute()))
	s.ttft.observe(now, first.GetTtftMs()/1000, r)
	s.genAITTFT.observe(now, first.GetTtftMs()/1000, r)
	for stage, ms := range stats.EachStage(first.GetStagesMs()) {
		s.stages[stage].observe(now, ms/1000, r)
	}
	queues := r.observer.fleet.queuesSoFar(r.model, r.class, now)
	queues.Add(r.queuesBefore, -1)
	r.timeSeries.addFirstToken(now, policy.FirstToken{
		Record: first, PromptTokens: promptTokens, LostWorker: r.lostWorker.Load(), Queues: queues,
	})
	p := &Prompt{request: r, series: s, stream: traceStages(r.span, r.arrival.At, first), uncountedTokens: int32(promptTokens)}
	p.countCache(first.GetCache())
	return p
}

// FellBack counts one detour from the request's intended route, and adds it to the trace.
func (r *Request) FellBack(kind record.Fallback, reason string) {
	if r != nil {
		r.observer.metrics.fallbacks.WithLabelValues(r.model, string(kind)).Inc()
		traceFallback(r.span, string(kind), reason)
	}
}

// End counts, traces and logs the finished request. The failure is nil on success, and must hold nothing of the prompt.
func (r *Request) End(usage *batonv1.Usage, failure *status.Status) {
	if r == nil {
		return
	}
	r.stopWaiting()
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	attainment := r.attainment(failure.Code(), now.Sub(r.arrival.At))
	counted := r.observer.metricsOf(ending{r.labels(""), failure.Code(), attainment})
	result := resultOf(failure.Code(), attainment)
	summary := &batonv1.RequestSummary{
		RequestId: r.arrival.ID, Key: r.arrival.Key, Arrived: timestamppb.New(r.arrival.At), Model: r.model, Class: string(r.class),
		Outcome: counted.outcome, Error: failure.Message(), DurationMs: stats.Milliseconds(now.Sub(r.arrival.At)), Usage: usage,
		Result: result.String(), LeftWorkers: r.leftWorkers,
	}
	if r.slowest != nil {
		summary.Record = r.slowest.record
		summary.GapsMs = r.slowest.worstGapsMs
		summary.GapsPerValue = r.slowest.gapsPerValue
	}
	r.observer.metrics.inFlight.Dec()
	counted.count(now, r, usage)
	endRequestSpan(r.span, r.arrival.Operation, summary, failure.Err())
	traceID := r.TraceID()
	r.remember(&finished{
		summary: summary, ended: now, result: result, traceID: traceID, unanswered: attainment != "" && r.slowest == nil, deviceMs: r.deviceMs,
	})
	logRequest(r.observer.config.Log, now, summary, traceID)
}

func (r *Request) remember(f *finished) {
	if r.timeSeries == nil {
		r.countArrival(f.ended)
	}
	r.timeSeries.addEnd(f.ended, f)
	r.observer.history.add(f)
	if f.result == failed && r.decoder != nil {
		r.observer.fleet.requestLeft(r.decoder, leaver{id: r.arrival.ID, at: f.ended, failed: true})
	}
}

func resultOf(outcome codes.Code, attainment string) result {
	switch outcome {
	case codes.InvalidArgument, codes.NotFound, codes.Unauthenticated, codes.PermissionDenied:
		return invalid
	case codes.ResourceExhausted:
		return refused
	case codes.OK, codes.Canceled:
	default:
		return failed
	}
	switch {
	case attainment == "missed_ttft" || attainment == "missed_itl":
		return late
	case outcome == codes.Canceled:
		return cancelled
	default:
		return ok
	}
}

func (r *Request) labels(route string) labels {
	return labels{r.model, route, string(r.class), r.arrival.Operation}
}

// attainment returns the label of baton_attainment_total. It is empty for a request that cannot have missed an objective: one that was not
// admitted or was invalid, whose key was revoked, or whose client left before the first token was due.
func (r *Request) attainment(outcome codes.Code, took time.Duration) string {
	unanswered := r.slowest == nil
	leftEarly := outcome == codes.Canceled && unanswered && took <= r.objective().TTFT
	switch {
	case r.class == "" || outcome == codes.InvalidArgument || outcome == codes.Unauthenticated || leftEarly:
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
