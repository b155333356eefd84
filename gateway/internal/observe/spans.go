package observe

import (
	"context"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/services/telemetry/stats"
)

// traceStages lays the record's durations end to end on the gateway's clock, so that no other
// host's clock can bend them. It returns the span that follows them, or nil if nothing is recorded.
func (r *Request) traceStages(record *batonv1.Record) trace.Span {
	if !r.span.IsRecording() {
		return nil
	}
	duration := func(ms float64) time.Duration {
		return time.Duration(ms * float64(time.Millisecond)).Round(time.Microsecond)
	}
	ctx, at := trace.ContextWithSpan(context.Background(), r.span), r.arrival.At
	first := at.Add(duration(record.GetTtftMs()))
	waiting, ttft := telemetry.Start(ctx, "ttft", trace.WithTimestamp(at), trace.WithAttributes(
		attribute.String("baton.route", record.GetRoute()), attribute.String("baton.reason", record.GetReason()),
		attribute.String("baton.prefill_worker", record.GetPrefillWorker()), attribute.String("baton.decode_worker", record.GetDecodeWorker()),
		attribute.Int64("baton.kv_bytes", record.GetKvBytes()), attribute.Int("baton.cached_tokens", int(stats.Cached(record.GetCache()))),
		attribute.Bool("baton.simulated", record.GetSimulated())))
	for stage, ms := range stats.EachStage(record.GetStagesMs()) {
		_, span := telemetry.Start(waiting, stage, trace.WithTimestamp(at))
		at = at.Add(duration(ms))
		span.End(trace.WithTimestamp(at))
	}
	ttft.End(trace.WithTimestamp(first))
	_, stream := telemetry.Start(ctx, "stream", trace.WithTimestamp(first))
	return stream
}

func endStream(span trace.Span, record *batonv1.Record) {
	if span == nil {
		return
	}
	if itl := record.GetItlMs(); itl != nil {
		span.SetAttributes(
			attribute.Float64("baton.itl_ms.p50", itl.GetP50()), attribute.Float64("baton.itl_ms.p95", itl.GetP95()),
			attribute.Float64("baton.itl_ms.p99", itl.GetP99()), attribute.Float64("baton.itl_ms.max", itl.GetMax()))
	}
	if record.JoulesPerToken != nil {
		span.SetAttributes(attribute.Float64("baton.joules_per_token", record.GetJoulesPerToken()))
	}
	span.End()
}

func (r *Request) traceFallback(kind Fallback, reason string) {
	r.span.AddEvent("fallback", trace.WithAttributes(attribute.String("baton.kind", string(kind)), attribute.String("baton.reason", reason)))
}

// endSpan names things as OpenTelemetry's conventions for generative AI do.
func (r *Request) endSpan(summary *batonv1.RequestSummary, failure error) {
	if !r.span.IsRecording() {
		return
	}
	if r.arrival.Operation != "" {
		r.span.SetName(strings.TrimSpace(r.arrival.Operation + " " + r.model))
	}
	r.span.SetAttributes(
		attribute.String("gen_ai.provider.name", "baton"), attribute.String("gen_ai.operation.name", r.arrival.Operation),
		attribute.String("gen_ai.request.model", r.model),
		attribute.Int("gen_ai.usage.input_tokens", int(summary.GetUsage().GetPromptTokens())),
		attribute.Int("gen_ai.usage.output_tokens", int(summary.GetUsage().GetCompletionTokens())),
		attribute.String("baton.request_id", summary.GetRequestId()), attribute.String("baton.class", summary.GetClass()))
	if failure != nil {
		r.span.SetAttributes(attribute.String("error.type", summary.GetOutcome()))
	}
	telemetry.End(r.span, failure)
}
