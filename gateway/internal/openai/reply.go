package openai

import (
	"cmp"
	"slices"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// reply is a completion or a chunk of one, on either route.
type reply struct {
	ID      string   `json:"id"`
	Object  string   `json:"object"`
	Created int64    `json:"created"`
	Model   string   `json:"model"`
	Choices []choice `json:"choices"`
	Usage   *usage   `json:"usage,omitempty"`
	// ServiceTier comes with the record.
	ServiceTier string  `json:"service_tier,omitempty"`
	Baton       *record `json:"baton,omitempty"`
}

type choice struct {
	Index        int32      `json:"index"`
	Text         *string    `json:"text,omitempty"`
	Message      *wholeTurn `json:"message,omitempty"`
	Delta        *turn      `json:"delta,omitempty"`
	Logprobs     *logprobs  `json:"logprobs"`
	FinishReason *string    `json:"finish_reason"`
}

type turn struct {
	Role    string  `json:"role,omitempty"`
	Content *string `json:"content,omitempty"`
	thought
	ToolCalls []toolCall `json:"tool_calls,omitempty"`
}

// wholeTurn has null for content that is absent.
type wholeTurn struct {
	turn
	Content *string `json:"content"`
}

type usage struct {
	PromptTokens     int32         `json:"prompt_tokens"`
	CompletionTokens int32         `json:"completion_tokens"`
	TotalTokens      int32         `json:"total_tokens"`
	Details          promptDetails `json:"prompt_tokens_details"`
}

type promptDetails struct {
	CachedTokens int32 `json:"cached_tokens"`
}

func usageOf(u *batonv1.Usage) *usage {
	if u == nil {
		return nil
	}
	return &usage{u.GetPromptTokens(), u.GetCompletionTokens(), u.GetPromptTokens() + u.GetCompletionTokens(), promptDetails{u.GetCachedTokens()}}
}

// record is batonv1.Record with zeros kept and kv_bytes as a number, which protojson would quote.
type record struct {
	Route                string          `json:"route"`
	PrefillWorker        string          `json:"prefill_worker"`
	DecodeWorker         string          `json:"decode_worker"`
	KVBytes              *int64          `json:"kv_bytes,omitempty"`
	PromptTokensOnDecode *int32          `json:"prompt_tokens_on_decode,omitempty"`
	Migrations           int32           `json:"migrations"`
	Preemptions          *int32          `json:"preemptions,omitempty"`
	Fallbacks            []string        `json:"fallbacks"`
	TTFT                 float64         `json:"ttft_ms"`
	Stages               *batonv1.Stages `json:"stages_ms,omitempty"`
	Import               *float64        `json:"import_ms,omitempty"`
	Decode               *float64        `json:"decode_ms,omitempty"`
	Total                *float64        `json:"total_ms,omitempty"`
	AnsweredBy           string          `json:"answered_by"`
	ColdStart            *float64        `json:"cold_start_ms,omitempty"`
	ITL                  *percentiles    `json:"itl_ms,omitempty"`
	Class                string          `json:"class"`
	Reason               string          `json:"reason,omitempty"`
	PredictedTTFT        *float64        `json:"predicted_ttft_ms,omitempty"`
	Cache                *cacheHits      `json:"cache,omitempty"`
	KVType               string          `json:"kv_type,omitempty"`
	WireKVType           string          `json:"wire_kv_type,omitempty"`
	Drafted              *int32          `json:"drafted_tokens,omitempty"`
	Accepted             *int32          `json:"accepted_tokens,omitempty"`
	Simulated            bool            `json:"simulated,omitempty"`
	Warnings             []string        `json:"warnings,omitempty"`
	TraceID              string          `json:"trace_id,omitempty"`
	Joules               *float64        `json:"energy_joules,omitempty"`
	JoulesPerToken       *float64        `json:"joules_per_token,omitempty"`
	Throttled            []string        `json:"throttled_workers,omitempty"`
}

type cacheHits struct {
	Memory int32 `json:"memory_tokens"`
	Disk   int32 `json:"disk_tokens"`
	Peer   int32 `json:"peer_tokens"`
}

// serviceTiers has OpenAI's name for each class, since its SDKs take no other.
var serviceTiers = map[policy.Class]string{policy.Realtime: "priority", policy.Interactive: "default", policy.Batch: "flex"}

func (r *reply) setRecord(record *batonv1.Record) {
	r.Baton, r.ServiceTier = recordOf(record), serviceTiers[policy.Class(record.GetClass())]
}

type percentiles struct {
	P50 float64 `json:"p50"`
	P90 float64 `json:"p90"`
	P95 float64 `json:"p95"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
}

func ifKnown[T int32 | int64](r *batonv1.Record, field string, value T) *T {
	if slices.Contains(r.GetUnknown(), field) {
		return nil
	}
	return &value
}

func recordOf(r *batonv1.Record) *record {
	converted := &record{
		Route: r.GetRoute(), PrefillWorker: r.GetPrefillWorker(), DecodeWorker: r.GetDecodeWorker(),
		KVBytes: ifKnown(r, "kv_bytes", r.GetKvBytes()), PromptTokensOnDecode: ifKnown(r, "prompt_tokens_on_decode", r.GetPromptTokensOnDecode()),
		Migrations: r.GetMigrations(), Preemptions: ifKnown(r, "preemptions", r.GetPreemptions()), Fallbacks: append([]string{}, r.GetFallbacks()...),
		TTFT: r.GetTtftMs(), Stages: r.GetStagesMs(), AnsweredBy: r.GetAnsweredBy(), ColdStart: r.ColdStartMs,
		Import: r.ImportMs, Decode: r.DecodeMs, Total: r.TotalMs,
		Class: r.GetClass(), Reason: r.GetReason(), PredictedTTFT: r.PredictedTtftMs, KVType: r.GetKvType(), WireKVType: r.GetWireKvType(),
		Drafted: ifKnown(r, "drafted_tokens", r.GetDraftedTokens()), Accepted: ifKnown(r, "accepted_tokens", r.GetAcceptedTokens()),
		Simulated: r.GetSimulated(), Warnings: r.GetWarnings(),
		TraceID: r.GetTraceId(), Joules: r.EnergyJoules, JoulesPerToken: r.JoulesPerToken, Throttled: r.GetThrottledWorkers(),
	}
	if hits := r.GetCache(); hits != nil {
		converted.Cache = &cacheHits{hits.GetMemoryTokens(), hits.GetDiskTokens(), hits.GetPeerTokens()}
	}
	if p := r.GetItlMs(); p != nil {
		converted.ITL = &percentiles{p.GetP50(), p.GetP90(), p.GetP95(), p.GetP99(), p.GetMax()}
	}
	return converted
}

var finishReasons = map[batonv1.FinishReason]string{
	batonv1.FinishReason_FINISH_REASON_STOP:           "stop",
	batonv1.FinishReason_FINISH_REASON_LENGTH:         "length",
	batonv1.FinishReason_FINISH_REASON_TOOL_CALLS:     "tool_calls",
	batonv1.FinishReason_FINISH_REASON_CONTENT_FILTER: "content_filter",
}

type model struct {
	ID          string `json:"id"`
	Object      string `json:"object"`
	Created     int64  `json:"created"`
	OwnedBy     string `json:"owned_by"`
	MaxModelLen int32  `json:"max_model_len,omitzero"`
}

type modelList struct {
	Object string  `json:"object"`
	Data   []model `json:"data"`
}

type failure struct {
	Error struct {
		Message string  `json:"message"`
		Type    string  `json:"type"`
		Param   *string `json:"param"`
		Code    *string `json:"code"`
	} `json:"error"`
}

var errorTypes = map[codes.Code]string{
	codes.InvalidArgument:   "invalid_request_error",
	codes.NotFound:          "invalid_request_error",
	codes.Unauthenticated:   "invalid_request_error",
	codes.ResourceExhausted: "rate_limit_error",
}

func failureOf(err *relay.Error) (f failure) {
	f.Error.Message, f.Error.Type = err.Message, cmp.Or(errorTypes[err.Code], "server_error")
	if err.Field != "" {
		f.Error.Param = &err.Field
	}
	if err.Reason != "" {
		f.Error.Code = &err.Reason
	}
	return f
}
