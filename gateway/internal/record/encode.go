package record

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

// presence says whether a field that is zero or empty appears in the JSON. The log line always leaves such a field out.
type presence bool

const (
	always presence = true
	ifSet  presence = false
)

// addRecord is the one list of the record's fields, for both the JSON and the log line. It is written by hand, because reflection
// would double the cost of a log line. A test fails if it lacks a field of the message.
func (f *fields) addRecord(r *batonv1.Record) {
	f.text("route", r.GetRoute(), always)
	f.text("prefill_worker", r.GetPrefillWorker(), always)
	f.text("decode_worker", r.GetDecodeWorker(), always)
	f.count("kv_bytes", r.GetKvBytes())
	f.count("prompt_tokens_on_decode", int64(r.GetPromptTokensOnDecode()))
	f.count("migrations", int64(r.GetMigrations()))
	f.count("preemptions", int64(r.GetPreemptions()))
	f.list("fallbacks", r.GetFallbacks(), always)
	f.number("ttft_ms", &r.TtftMs)
	f.number("first_delta_ms", r.FirstDeltaMs)
	if r.GetStagesMs() != nil {
		stages := f.nested(len(stats.StageNames))
		for stage, ms := range stats.EachStage(r.GetStagesMs()) {
			stages.number(stage, &ms)
		}
		f.group("stages_ms", stages)
	}
	f.number("import_ms", r.ImportMs)
	f.number("decode_ms", r.DecodeMs)
	f.number("total_ms", r.TotalMs)
	f.text("answered_by", r.GetAnsweredBy(), always)
	f.number("cold_start_ms", r.ColdStartMs)
	if itl := r.GetItlMs(); itl != nil {
		percentiles := f.nested(5)
		percentiles.number("p50", &itl.P50)
		percentiles.number("p90", &itl.P90)
		percentiles.number("p95", &itl.P95)
		percentiles.number("p99", &itl.P99)
		percentiles.number("max", &itl.Max)
		f.group("itl_ms", percentiles)
	}
	f.text("class", r.GetClass(), always)
	f.text("reason", r.GetReason(), ifSet)
	f.number("predicted_ttft_ms", r.PredictedTtftMs)
	if hits := r.GetCache(); hits != nil {
		cache := f.nested(3)
		cache.count("memory_tokens", int64(hits.GetMemoryTokens()))
		cache.count("disk_tokens", int64(hits.GetDiskTokens()))
		cache.count("peer_tokens", int64(hits.GetPeerTokens()))
		f.group("cache", cache)
	}
	f.text("kv_type", r.GetKvType(), ifSet)
	f.text("wire_kv_type", r.GetWireKvType(), ifSet)
	f.count("drafted_tokens", int64(r.GetDraftedTokens()))
	f.count("accepted_tokens", int64(r.GetAcceptedTokens()))
	f.flag("simulated", r.GetSimulated())
	f.list("warnings", r.GetWarnings(), ifSet)
	f.text("trace_id", r.GetTraceId(), ifSet)
	f.number("device_ms", r.DeviceMs)
	f.number("energy_joules", r.EnergyJoules)
	f.number("joules_per_token", r.JoulesPerToken)
	f.list("throttled_workers", r.GetThrottledWorkers(), ifSet)
	f.list("borrowed_workers", r.GetBorrowedWorkers(), ifSet)
	// The JSON shows that a count is unknown by leaving it out. The log line leaves out every zero, so it has to name them.
	if !f.keepZeros {
		f.list("unknown", r.GetUnknown(), ifSet)
	}
}

// fields collects a record's fields as attributes, from which both forms are written.
type fields struct {
	attrs []slog.Attr
	// keepZeros is set for the JSON.
	keepZeros bool
	// unknown names the counts that the engine does not reveal.
	unknown []string
}

func (f *fields) keeps(p presence) bool { return f.keepZeros && p == always }

func (f *fields) text(name, value string, p presence) {
	if value != "" || f.keeps(p) {
		f.attrs = append(f.attrs, slog.String(name, value))
	}
}

func (f *fields) list(name string, values []string, p presence) {
	if len(values) > 0 || f.keeps(p) {
		f.attrs = append(f.attrs, slog.Any(name, values))
	}
}

func (f *fields) count(name string, value int64) {
	if f.keepZeros && !slices.Contains(f.unknown, name) || !f.keepZeros && value != 0 {
		f.attrs = append(f.attrs, slog.Int64(name, value))
	}
}

func (f *fields) number(name string, value *float64) {
	if value != nil {
		f.attrs = append(f.attrs, slog.Float64(name, *value))
	}
}

func (f *fields) flag(name string, value bool) {
	if value {
		f.attrs = append(f.attrs, slog.Bool(name, true))
	}
}

func (f *fields) nested(size int) fields {
	return fields{attrs: make([]slog.Attr, 0, size), keepZeros: f.keepZeros}
}

func (f *fields) group(name string, members fields) {
	if len(members.attrs) > 0 {
		f.attrs = append(f.attrs, slog.GroupAttrs(name, members.attrs...))
	}
}

// AppendLogAttrs appends the fields of a record that are not zero to a log line's attributes.
func AppendLogAttrs(attrs []slog.Attr, r *batonv1.Record) []slog.Attr {
	f := fields{attrs: attrs}
	f.addRecord(r)
	return f.attrs
}

// JSON is a record as the HTTP front ends send it, in a reply's "baton" field. It differs from protojson's form in that kv_bytes is
// a number and not a string, and that an unknown count is absent and not 0.
type JSON struct{ Record *batonv1.Record }

// MarshalJSON implements json.Marshaler.
func (j JSON) MarshalJSON() ([]byte, error) {
	const usualFields, usualBytes = 32, 1024
	f := fields{attrs: make([]slog.Attr, 0, usualFields), keepZeros: true, unknown: j.Record.GetUnknown()}
	f.addRecord(j.Record)
	return appendObject(make([]byte, 0, usualBytes), f.attrs), nil
}

func appendObject(data []byte, attrs []slog.Attr) []byte {
	data = append(data, '{')
	for i, attr := range attrs {
		if i > 0 {
			data = append(data, ',')
		}
		data = append(data, '"')
		data = append(data, attr.Key...)
		data = append(data, '"', ':')
		data = appendValue(data, attr.Value)
	}
	return append(data, '}')
}

func appendValue(data []byte, value slog.Value) []byte {
	switch value.Kind() {
	case slog.KindGroup:
		return appendObject(data, value.Group())
	case slog.KindInt64:
		return strconv.AppendInt(data, value.Int64(), 10)
	case slog.KindFloat64:
		return strconv.AppendFloat(data, value.Float64(), 'f', -1, 64)
	}
	if list, isList := value.Any().([]string); isList && len(list) == 0 {
		return append(data, "[]"...)
	}
	// What is left is a string, a list of strings or a boolean, which always marshal.
	encoded, _ := json.Marshal(value.Any())
	return append(data, encoded...)
}

// SetTimingHeaders tells the client of a non-streaming reply when the first token came, and where that time went.
func SetTimingHeaders(header http.Header, r *batonv1.Record) {
	format := func(ms float64) string { return strconv.FormatFloat(ms, 'f', -1, 64) }
	header.Set("X-First-Token-Ms", format(r.GetTtftMs()))
	timings := []string{"ttft;dur=" + format(r.GetTtftMs())}
	for stage, ms := range stats.EachStage(r.GetStagesMs()) {
		timings = append(timings, stage+";dur="+format(ms))
	}
	header.Set("Server-Timing", strings.Join(timings, ", "))
}
