package anthropic

import (
	"cmp"
	"encoding/json"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

type message struct {
	ID      string  `json:"id"`
	Type    string  `json:"type"`
	Role    string  `json:"role"`
	Model   string  `json:"model"`
	Content []block `json:"content"`
	ending
	Usage usage        `json:"usage"`
	Baton *record.JSON `json:"baton,omitzero"`
}

// ending is null in both fields until the message has ended.
type ending struct {
	StopReason   *string `json:"stop_reason"`
	StopSequence *string `json:"stop_sequence"`
}

var stopReasons = map[batonv1.FinishReason]string{
	batonv1.FinishReason_FINISH_REASON_STOP:           "end_turn",
	batonv1.FinishReason_FINISH_REASON_LENGTH:         "max_tokens",
	batonv1.FinishReason_FINISH_REASON_TOOL_CALLS:     "tool_use",
	batonv1.FinishReason_FINISH_REASON_CONTENT_FILTER: "refusal",
}

func endingOf(finish *batonv1.Finish) ending {
	if stop := finish.GetStopString(); stop != "" {
		return ending{StopReason: new("stop_sequence"), StopSequence: &stop}
	}
	return ending{StopReason: new(stopReasons[finish.GetReason()])}
}

// block has the fields of every type of block in a message's content, and of every delta of one.
type block struct {
	Type      string  `json:"type"`
	Text      *string `json:"text,omitzero"`
	Thinking  *string `json:"thinking,omitzero"`
	Signature *string `json:"signature,omitzero"`

	ID          string          `json:"id,omitzero"`
	Name        string          `json:"name,omitzero"`
	Input       json.RawMessage `json:"input,omitzero"`
	PartialJSON *string         `json:"partial_json,omitzero"`
}

// usage counts the prompt's tokens in three parts that add up.
type usage struct {
	InputTokens     int32 `json:"input_tokens"`
	CacheReadTokens int32 `json:"cache_read_input_tokens"`
	// CacheCreationTokens is always 0, since Baton counts no write to its cache apart.
	CacheCreationTokens int32  `json:"cache_creation_input_tokens"`
	OutputTokens        int32  `json:"output_tokens"`
	ServiceTier         string `json:"service_tier,omitzero"`
}

// serviceTiers has Anthropic's name for each class.
var serviceTiers = map[policy.Class]string{policy.Realtime: "priority", policy.Interactive: "standard", policy.Batch: "batch"}

func usageOf(u *batonv1.Usage) usage {
	cached := u.GetCachedTokens()
	return usage{InputTokens: u.GetPromptTokens() - cached, CacheReadTokens: cached, OutputTokens: u.GetCompletionTokens()}
}

// event has the fields of every type of event in a stream, except for message_delta.
type event struct {
	Type         string   `json:"type"`
	Message      *message `json:"message,omitzero"`
	Index        *int     `json:"index,omitzero"`
	ContentBlock *block   `json:"content_block,omitzero"`
	Delta        *block   `json:"delta,omitzero"`
}

type messageDelta struct {
	Type  string       `json:"type"`
	Delta ending       `json:"delta"`
	Usage usage        `json:"usage"`
	Baton *record.JSON `json:"baton"`
}

type tokenCount struct {
	InputTokens int `json:"input_tokens"`
}

type model struct {
	Type           string    `json:"type"`
	ID             string    `json:"id"`
	DisplayName    string    `json:"display_name"`
	CreatedAt      time.Time `json:"created_at"`
	Lifecycle      string    `json:"lifecycle"`
	MaxInputTokens int32     `json:"max_input_tokens,omitzero"`
}

type modelList struct {
	Data    []model `json:"data"`
	HasMore bool    `json:"has_more"`
	FirstID *string `json:"first_id"`
	LastID  *string `json:"last_id"`
}

type errorReply struct {
	Type  string `json:"type"`
	Error struct {
		Type    string `json:"type"`
		Message string `json:"message"`
	} `json:"error"`
	RequestID string `json:"request_id,omitzero"`
}

var errorTypes = map[codes.Code]string{
	codes.InvalidArgument:   "invalid_request_error",
	codes.Unauthenticated:   "authentication_error",
	codes.PermissionDenied:  "permission_error",
	codes.NotFound:          "not_found_error",
	codes.ResourceExhausted: "rate_limit_error",
	codes.DeadlineExceeded:  "timeout_error",
	codes.Unavailable:       "overloaded_error",
}

func errorReplyOf(err *api.Error, requestID string) errorReply {
	r := errorReply{Type: "error", RequestID: requestID}
	r.Error.Message = err.Message
	r.Error.Type = cmp.Or(errorTypes[err.Code], "api_error")
	if err.Reason == api.TooLarge {
		r.Error.Type = "request_too_large"
	}
	return r
}
