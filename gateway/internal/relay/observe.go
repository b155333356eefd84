package relay

import (
	"context"
	"errors"
	"regexp"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/observe"
	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry"
)

// generatingPath matches the HTTP paths and gRPC methods that ask for generated text. Only those count as requests in the metrics.
var generatingPath = regexp.MustCompile(`(?i)/(completions|responses|messages|chatahead|(generate|chat)(/?stream)?)$`)

// beginObserving starts a request's span, metrics and log line. The caller ends the result.
func beginObserving(ctx context.Context, observer *observe.Observer, operation string) (context.Context, *observe.Request) {
	caller := api.CallerOf(ctx)
	arrival := observe.Arrival{ID: caller.RequestID, At: caller.Arrived, Link: caller.Link, Operation: operation}
	if caller.Account != nil {
		arrival.Key = caller.Account.Name
	}
	return observer.Begin(ctx, arrival)
}

// traceAttempt starts the span of one attempt, under which its workers' spans lie. A worker that dies
// takes its own open spans with it, so only this one can show that the attempt failed.
func traceAttempt(ctx context.Context, placed *placement) (_ context.Context, end func(error)) {
	if !trace.SpanFromContext(ctx).IsRecording() {
		return ctx, func(error) {}
	}
	ctx, span := telemetry.Start(ctx, "attempt", trace.WithAttributes(attribute.String("baton.decode_worker", placed.decoder().GetId())))
	return ctx, func(err error) {
		failure, ofWorker := errors.AsType[*workerFailure](err)
		movedAsPlanned := errors.Is(err, errMovedBack) || errors.Is(err, errPreempted) || ofWorker && failure.kind == retry.Draining
		if movedAsPlanned {
			err = nil
		}
		telemetry.End(span, statusForOperator(ctx, err).Err())
	}
}

// operationOf returns OpenTelemetry's name for what a request asks.
func operationOf(r api.Request) string {
	if r.Chat != nil {
		return "chat"
	}
	return "text_completion"
}

// statusForOperator returns a request's error without any words that may quote the request. It is nil without an error.
func statusForOperator(clientCtx context.Context, err error) *status.Status {
	if err == nil {
		return nil
	}
	failure := api.AsError(err)
	clientLeft := context.Cause(clientCtx) == context.Canceled //nolint:errorlint // A cause that only wraps it is not the client's.
	if clientLeft && failure.Code != codes.InvalidArgument {
		return status.New(codes.Canceled, "the client left")
	}
	return status.New(failure.Code, failure.Redacted())
}

// originOf returns what the records of all a request's prompts start from.
func originOf(req *request, target target) record.Origin {
	origin := record.Origin{
		Arrived:    req.caller.Arrived,
		Admitted:   req.admitted,
		ColdStart:  target.coldStart,
		Class:      req.class,
		TraceID:    req.watch.TraceID(),
		AnsweredBy: target.Model,
		Fallbacks:  target.earlierFailures,
		Warnings:   req.warnings,
		OnFallback: req.watch.FellBack,
	}
	if target.Endpoint != nil {
		origin.AnsweredBy = target.Endpoint.Host()
		origin.Remote = true
	}
	return origin
}

// observedTimeline is a prompt's timeline that also feeds the metrics and the trace.
type observedTimeline struct {
	*record.Timeline
	watch *observe.Request
	// observed is nil until the first token has been sent.
	observed *observe.Prompt
	path     observe.Path
}

func newObservedTimeline(origin record.Origin, watch *observe.Request) *observedTimeline {
	return &observedTimeline{Timeline: record.NewTimeline(origin), watch: watch, path: watch.Path()}
}

// The next five methods add to those of record.Timeline, to tie the prompt to the events of its workers.

func (t *observedTimeline) Routed(now time.Time, plan route.Plan) {
	t.Timeline.Routed(now, plan)
	t.path.Routed(plan.Decode.Worker)
}

func (t *observedTimeline) JobAccepted(prefiller *batonv1.Worker) {
	t.Timeline.JobAccepted(prefiller)
	t.path.JobAccepted(prefiller)
}

func (t *observedTimeline) HandOffFailed(reason string) {
	t.Timeline.HandOffFailed(reason)
	t.path.HandOffFailed()
}

func (t *observedTimeline) Moved() {
	t.Timeline.Moved()
	t.path.MovedBack()
}

func (t *observedTimeline) Preempted() {
	t.Timeline.Preempted()
	t.path.Preempted()
}

// AddReport also notices a hand-off that the decode worker gave up for a prefill of its own.
func (t *observedTimeline) AddReport(report *batonv1.DecodeReport) *batonv1.CacheHits {
	if report.GetFallback() != "" {
		t.path.HandOffFailed()
	}
	return t.Timeline.AddReport(report)
}

func (t *observedTimeline) addToken(now time.Time, choice int32) {
	if gap, ok := t.AddToken(now, int(choice)); ok {
		t.observed.Gap(now, gap)
	}
}

// observeFirstTokenOnce is called after each token has been sent, so that the first token does not wait for its metrics and spans.
func (t *observedTimeline) observeFirstTokenOnce(promptTokens int) {
	if t.observed == nil && t.watch != nil && t.Tokens() > 0 {
		t.observed = t.watch.FirstToken(t.Record(), promptTokens)
	}
}

// observeEnd follows the prompt's last token or its failure.
func (t *observedTimeline) observeEnd() {
	if t.observed != nil {
		t.observed.End(t.Record(), t.Gaps())
		t.EndAttempt()
	}
}
