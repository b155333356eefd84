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

// traceStages adds a span for the TTFT and for each of its stages. It lays the record's durations end to end on the gateway's clock,
// so that no other host's clock can distort them. It returns the open span of the stream, or nil if the trace is not recorded.
func traceStages(request trace.Span, arrived time.Time, record *batonv1.Record) trace.Span {
	if !request.IsRecording() {
		return nil
	}
	duration := func(ms float64) time.Duration {
		return time.Duration(ms * float64(time.Millisecond)).Round(time.Microsecond)
	}
	ctx := trace.ContextWithSpan(context.Background(), request)
	at := arrived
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

func endStreamSpan(span trace.Span, record *batonv1.Record) {
	if span == nil {
		return
	}
	if itl := record.GetItlMs(); itl != nil {
		span.SetAttributes(
			attribute.Float64("baton.itl_ms.p50", itl.GetP50()), attribute.Float64("baton.itl_ms.p95", itl.GetP95()),
			attribute.Float64("baton.itl_ms.p99", itl.GetP99()), attribute.Float64("baton.itl_ms.max", itl.GetMax()))
	}
	if record.DeviceMs != nil {
		span.SetAttributes(attribute.Float64("baton.device_ms", record.GetDeviceMs()))
	}
	if record.JoulesPerToken != nil {
		span.SetAttributes(
			attribute.Float64("baton.energy_joules", record.GetEnergyJoules()),
			attribute.Float64("baton.joules_per_token", record.GetJoulesPerToken()))
	}
	span.End()
}

func traceFallback(request trace.Span, kind, reason string) {
	request.AddEvent("fallback", trace.WithAttributes(attribute.String("baton.kind", kind), attribute.String("baton.reason", reason)))
}

// endRequestSpan names the span and its attributes by OpenTelemetry's conventions for generative AI.
func endRequestSpan(request trace.Span, operation string, summary *batonv1.RequestSummary, failure error) {
	if !request.IsRecording() {
		return
	}
	if operation != "" {
		request.SetName(strings.TrimSpace(operation + " " + summary.GetModel()))
	}
	request.SetAttributes(
		attribute.String("gen_ai.provider.name", "baton"), attribute.String("gen_ai.operation.name", operation),
		attribute.String("gen_ai.request.model", summary.GetModel()),
		attribute.Int("gen_ai.usage.input_tokens", int(summary.GetUsage().GetPromptTokens())),
		attribute.Int("gen_ai.usage.output_tokens", int(summary.GetUsage().GetCompletionTokens())),
		attribute.String("baton.request_id", summary.GetRequestId()), attribute.String("baton.class", summary.GetClass()),
		attribute.String("baton.key", summary.GetKey()), attribute.Int("baton.cached_tokens", int(summary.GetUsage().GetCachedTokens())))
	if failure != nil {
		request.SetAttributes(attribute.String("error.type", summary.GetOutcome()))
	}
	telemetry.End(request, failure)
}
