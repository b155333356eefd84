package observe

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

// fields are a line's. They are listed by hand, since reflection would double the cost of a line.
type fields []slog.Attr

func (f *fields) text(name, value string) {
	if value != "" {
		*f = append(*f, slog.String(name, value))
	}
}

func (f *fields) count(name string, value int32) {
	if value != 0 {
		*f = append(*f, slog.Int(name, int(value)))
	}
}

func (f *fields) number(name string, value *float64) {
	if value != nil {
		*f = append(*f, slog.Float64(name, *value))
	}
}

func (f *fields) list(name string, values []string) {
	if len(values) > 0 {
		*f = append(*f, slog.Any(name, values))
	}
}

func (f *fields) group(name string, members fields) {
	if len(members) > 0 {
		*f = append(*f, slog.GroupAttrs(name, members...))
	}
}

func logRequest(log *slog.Logger, now time.Time, s *batonv1.RequestSummary, traceID string) {
	if log == nil || !log.Enabled(context.Background(), slog.LevelInfo) {
		return
	}
	f := make(fields, 0, 40)
	f.text("request_id", s.GetRequestId())
	f.text("outcome", s.GetOutcome())
	f.text("error", s.GetError())
	f.text("model", s.GetModel())
	f.number("duration_ms", &s.DurationMs)
	f.count("prompt_tokens", s.GetUsage().GetPromptTokens())
	f.count("completion_tokens", s.GetUsage().GetCompletionTokens())
	f.count("cached_tokens", s.GetUsage().GetCachedTokens())
	f.text("class", cmp.Or(s.GetRecord().GetClass(), s.GetClass()))
	f.text("trace_id", cmp.Or(s.GetRecord().GetTraceId(), traceID))
	if record := s.GetRecord(); record != nil {
		f.times(record)
		f.route(record)
	}
	line := slog.NewRecord(now, slog.LevelInfo, "request", 0)
	line.AddAttrs(f...)
	// There is nowhere to report that the log has failed.
	_ = log.Handler().Handle(context.Background(), line)
}

func (f *fields) times(r *batonv1.Record) {
	f.number("ttft_ms", &r.TtftMs)
	f.number("predicted_ttft_ms", r.PredictedTtftMs)
	f.number("cold_start_ms", r.ColdStartMs)
	f.number("import_ms", r.ImportMs)
	f.number("decode_ms", r.DecodeMs)
	f.number("total_ms", r.TotalMs)
	stages := make(fields, 0, len(stats.StageNames))
	for stage, ms := range stats.EachStage(r.GetStagesMs()) {
		stages.number(stage, &ms)
	}
	f.group("stages_ms", stages)
	if itl := r.GetItlMs(); itl != nil {
		f.group("itl_ms", fields{
			slog.Float64("p50", itl.GetP50()), slog.Float64("p90", itl.GetP90()), slog.Float64("p95", itl.GetP95()), slog.Float64("p99", itl.GetP99()), slog.Float64("max", itl.GetMax()),
		})
	}
	f.number("energy_joules", r.EnergyJoules)
	f.number("joules_per_token", r.JoulesPerToken)
}

func (f *fields) route(r *batonv1.Record) {
	f.text("route", r.GetRoute())
	f.text("prefill_worker", r.GetPrefillWorker())
	f.text("decode_worker", r.GetDecodeWorker())
	f.text("answered_by", r.GetAnsweredBy())
	f.text("reason", r.GetReason())
	f.text("kv_type", r.GetKvType())
	f.text("wire_kv_type", r.GetWireKvType())
	if r.GetKvBytes() > 0 {
		*f = append(*f, slog.Int64("kv_bytes", r.GetKvBytes()))
	}
	f.count("prompt_tokens_on_decode", r.GetPromptTokensOnDecode())
	var cache fields
	cache.count("memory_tokens", r.GetCache().GetMemoryTokens())
	cache.count("disk_tokens", r.GetCache().GetDiskTokens())
	cache.count("peer_tokens", r.GetCache().GetPeerTokens())
	f.group("cache", cache)
	f.count("migrations", r.GetMigrations())
	f.count("preemptions", r.GetPreemptions())
	f.count("drafted_tokens", r.GetDraftedTokens())
	f.count("accepted_tokens", r.GetAcceptedTokens())
	f.list("fallbacks", r.GetFallbacks())
	f.list("warnings", r.GetWarnings())
	f.list("throttled_workers", r.GetThrottledWorkers())
	f.list("unknown", r.GetUnknown())
	if r.GetSimulated() {
		*f = append(*f, slog.Bool("simulated", true))
	}
}
