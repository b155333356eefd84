package openai

import (
	"cmp"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/record"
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
	// ServiceTier and Baton are set only where the record is known: in a completion, and in a choice's last chunk.
	ServiceTier string       `json:"service_tier,omitempty"`
	Baton       *record.JSON `json:"baton,omitempty"`
}

// choice has Text in a text completion. In a chat it has Message, or in a chunk Delta.
type choice struct {
	Index        int32         `json:"index"`
	Text         *string       `json:"text,omitempty"`
	Message      *replyMessage `json:"message,omitempty"`
	Delta        *messageDelta `json:"delta,omitempty"`
	Logprobs     *logprobs     `json:"logprobs"`
	FinishReason *string       `json:"finish_reason"`
}

type messageDelta struct {
	Role    string  `json:"role,omitempty"`
	Content *string `json:"content,omitempty"`
	reasoningFields
	ToolCalls []toolCall `json:"tool_calls,omitempty"`
}

// replyMessage is a whole message. It differs from a delta in that absent content is null, and is not left out.
type replyMessage struct {
	messageDelta
	Content *string `json:"content"`
}

type usage struct {
	PromptTokens      int32             `json:"prompt_tokens"`
	CompletionTokens  int32             `json:"completion_tokens"`
	TotalTokens       int32             `json:"total_tokens"`
	Details           promptDetails     `json:"prompt_tokens_details"`
	CompletionDetails completionDetails `json:"completion_tokens_details"`
}

type completionDetails struct {
	ReasoningTokens int32 `json:"reasoning_tokens"`
}

type promptDetails struct {
	CachedTokens int32 `json:"cached_tokens"`
}

func usageOf(u *batonv1.Usage) *usage {
	if u == nil {
		return nil
	}
	return &usage{
		PromptTokens:      u.GetPromptTokens(),
		CompletionTokens:  u.GetCompletionTokens(),
		TotalTokens:       u.GetPromptTokens() + u.GetCompletionTokens(),
		Details:           promptDetails{CachedTokens: u.GetCachedTokens()},
		CompletionDetails: completionDetails{ReasoningTokens: u.GetReasoningTokens()},
	}
}

// ServiceTiers has OpenAI's name for each class, since OpenAI's SDKs accept no other values.
var ServiceTiers = map[policy.Class]string{policy.Realtime: "priority", policy.Interactive: "default", policy.Batch: "flex"}

func (r *reply) setRecord(of *batonv1.Record) {
	r.Baton = &record.JSON{Record: of}
	r.ServiceTier = ServiceTiers[policy.Class(of.GetClass())]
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

type errorReply struct {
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

func errorReplyOf(err *api.Error) (r errorReply) {
	r.Error.Message = err.Message
	r.Error.Type = cmp.Or(errorTypes[err.Code], "server_error")
	if err.Field != "" {
		r.Error.Param = &err.Field
	}
	if err.Reason != "" {
		r.Error.Code = &err.Reason
	}
	return r
}
