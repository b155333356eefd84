package observe

import (
	"context"
	"log/slog"

	"google.golang.org/protobuf/reflect/protoreflect"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func logRequest(ctx context.Context, log *slog.Logger, s *batonv1.RequestSummary, traceID string) {
	if log == nil || !log.Enabled(ctx, slog.LevelInfo) {
		return
	}
	record := s.GetRecord()
	attributes := append(make([]slog.Attr, 0, 40),
		slog.String("request_id", s.GetRequestId()), slog.String("outcome", s.GetOutcome()), slog.String("model", s.GetModel()), slog.Float64("duration_ms", s.GetDurationMs()))
	if s.GetError() != "" {
		attributes = append(attributes, slog.String("error", s.GetError()))
	}
	if record == nil {
		record = &batonv1.Record{Class: s.GetClass(), TraceId: traceID}
	}
	attributes = appendFields(appendFields(attributes, s.GetUsage().ProtoReflect()), record.ProtoReflect())
	log.LogAttrs(ctx, slog.LevelInfo, "request", attributes...)
}

// appendFields follows the message, so that the line has whatever a record has. Its lists are all of strings.
func appendFields(attributes []slog.Attr, message protoreflect.Message) []slog.Attr {
	for i, fields := 0, message.Descriptor().Fields(); i < fields.Len(); i++ {
		field := fields.Get(i)
		if !message.Has(field) {
			continue
		}
		switch name, value := string(field.Name()), message.Get(field); {
		case field.IsList():
			items := make([]string, value.List().Len())
			for j := range items {
				items[j] = value.List().Get(j).String()
			}
			attributes = append(attributes, slog.Any(name, items))
		case field.Message() != nil:
			attributes = append(attributes, slog.GroupAttrs(name, appendFields(make([]slog.Attr, 0, field.Message().Fields().Len()), value.Message())...))
		default:
			attributes = append(attributes, slog.Any(name, value.Interface()))
		}
	}
	return attributes
}
