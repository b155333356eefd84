package observe

import (
	"context"
	"log/slog"
	"time"

	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// logRequest writes a request's one log line. Fields that are zero or empty are left out.
func logRequest(log *slog.Logger, now time.Time, s *batonv1.RequestSummary, traceID string) {
	if log == nil || !log.Enabled(context.Background(), slog.LevelInfo) {
		return
	}
	const usualAttrs = 40
	attrs := make([]slog.Attr, 0, usualAttrs)
	text := func(name, value string) {
		if value != "" {
			attrs = append(attrs, slog.String(name, value))
		}
	}
	count := func(name string, value int32) {
		if value != 0 {
			attrs = append(attrs, slog.Int(name, int(value)))
		}
	}
	text("request_id", s.GetRequestId())
	text("key", s.GetKey())
	text("outcome", s.GetOutcome())
	text("error", s.GetError())
	text("model", s.GetModel())
	attrs = append(attrs, slog.Float64("duration_ms", s.GetDurationMs()))
	count("prompt_tokens", s.GetUsage().GetPromptTokens())
	count("completion_tokens", s.GetUsage().GetCompletionTokens())
	count("cached_tokens", s.GetUsage().GetCachedTokens())
	count("reasoning_tokens", s.GetUsage().GetReasoningTokens())
	if s.GetRecord() != nil {
		attrs = record.AppendLogAttrs(attrs, s.GetRecord())
	} else {
		// A request without a token has no record, which would have had these two.
		text("class", s.GetClass())
		text("trace_id", traceID)
	}
	line := slog.NewRecord(now, slog.LevelInfo, "request", 0)
	line.AddAttrs(attrs...)
	// There is nowhere to report that the log has failed.
	_ = log.Handler().Handle(context.Background(), line)
}
