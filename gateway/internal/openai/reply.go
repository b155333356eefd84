package openai

import (
	"cmp"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// reply is a completion or a chunk of one, on either route.
type reply struct {
	ID      string   `json:"id"`
	Object  string   `json:"object"`
	Created int64    `json:"created"`
	Model   string   `json:"model"`
	Choices []choice `json:"choices"`
	Usage   *usage   `json:"usage,omitempty"`
	Baton   *record  `json:"baton,omitempty"`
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
	PromptTokens     int32 `json:"prompt_tokens"`
	CompletionTokens int32 `json:"completion_tokens"`
	TotalTokens      int32 `json:"total_tokens"`
}

func usageOf(u *batonv1.Usage) *usage {
	if u == nil {
		return nil
	}
	return &usage{u.GetPromptTokens(), u.GetCompletionTokens(), u.GetPromptTokens() + u.GetCompletionTokens()}
}

// record is batonv1.Record with zeros kept and kv_bytes as a number, which protojson would quote.
type record struct {
	Route                string          `json:"route"`
	PrefillWorker        string          `json:"prefill_worker"`
	DecodeWorker         string          `json:"decode_worker"`
	KVBytes              int64           `json:"kv_bytes"`
	PromptTokensOnDecode int32           `json:"prompt_tokens_on_decode"`
	Migrations           int32           `json:"migrations"`
	Preemptions          int32           `json:"preemptions"`
	Fallbacks            []string        `json:"fallbacks"`
	TTFT                 float64         `json:"ttft_ms"`
	Stages               *batonv1.Stages `json:"stages_ms,omitempty"`
	AnsweredBy           string          `json:"answered_by"`
	ColdStart            *float64        `json:"cold_start_ms,omitempty"`
	ITL                  *percentiles    `json:"itl_ms,omitempty"`
}

type percentiles struct {
	P50 float64 `json:"p50"`
	P90 float64 `json:"p90"`
	P95 float64 `json:"p95"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
}

func recordOf(r *batonv1.Record) *record {
	converted := &record{
		Route: r.GetRoute(), PrefillWorker: r.GetPrefillWorker(), DecodeWorker: r.GetDecodeWorker(),
		KVBytes: r.GetKvBytes(), PromptTokensOnDecode: r.GetPromptTokensOnDecode(),
		Migrations: r.GetMigrations(), Preemptions: r.GetPreemptions(), Fallbacks: append([]string{}, r.GetFallbacks()...),
		TTFT: r.GetTtftMs(), Stages: r.GetStagesMs(), AnsweredBy: r.GetAnsweredBy(), ColdStart: r.ColdStartMs,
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
