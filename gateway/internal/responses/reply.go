package responses

import (
	"encoding/json"

	"github.com/baton/baton/gateway/internal/openai"
	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// The values of a response's or an item's status.
const (
	inProgress = "in_progress"
	completed  = "completed"
	incomplete = "incomplete"
	failed     = "failed"
)

type response struct {
	ID                string             `json:"id"`
	Object            string             `json:"object"`
	CreatedAt         int64              `json:"created_at"`
	Model             string             `json:"model"`
	Status            string             `json:"status"`
	Error             *failure           `json:"error"`
	IncompleteDetails *incompleteDetails `json:"incomplete_details"`
	Output            []*item            `json:"output"`
	Usage             *usage             `json:"usage"`
	ServiceTier       string             `json:"service_tier,omitzero"`
	Baton             *record.JSON       `json:"baton,omitzero"`

	// These repeat the request, or say what Baton always does.
	Instructions       *string          `json:"instructions"`
	MaxOutputTokens    *int32           `json:"max_output_tokens"`
	Temperature        *float64         `json:"temperature"`
	TopP               *float64         `json:"top_p"`
	Text               textOptions      `json:"text"`
	Reasoning          reasoningOptions `json:"reasoning"`
	Tools              json.RawMessage  `json:"tools"`
	ToolChoice         json.RawMessage  `json:"tool_choice"`
	ParallelToolCalls  bool             `json:"parallel_tool_calls"`
	Metadata           json.RawMessage  `json:"metadata"`
	PreviousResponseID *string          `json:"previous_response_id"`
	Store              bool             `json:"store"`
	Truncation         string           `json:"truncation"`
}

type failure struct {
	Code    string `json:"code"`
	Message string `json:"message"`
	// Type and Param are only in an error event.
	Type  string `json:"type,omitzero"`
	Param string `json:"param,omitzero"`
}

type incompleteDetails struct {
	Reason string `json:"reason"`
}

var incompleteReasons = map[batonv1.FinishReason]string{
	batonv1.FinishReason_FINISH_REASON_LENGTH:         "max_output_tokens",
	batonv1.FinishReason_FINISH_REASON_CONTENT_FILTER: "content_filter",
}

// item has the fields of every type of item in a response's output.
type item struct {
	ID     string `json:"id"`
	Type   string `json:"type"`
	Status string `json:"status"`

	Role             string `json:"role,omitzero"`
	Content          []part `json:"content,omitzero"`
	Summary          []part `json:"summary,omitzero"`
	EncryptedContent string `json:"encrypted_content,omitzero"`

	toolName
	CallID    string  `json:"call_id,omitzero"`
	Arguments *string `json:"arguments,omitzero"`
	Input     *string `json:"input,omitzero"`
}

// idPrefixes are by an item's type.
var idPrefixes = map[string]string{messageItem: "msg_", reasoningItem: "rs_", functionCallItem: "fc_", customCallItem: "ctc_"}

// part is the text of a message or of reasoning. Only a message's has the two lists.
type part struct {
	Type        string                `json:"type"`
	Text        string                `json:"text"`
	Annotations []struct{}            `json:"annotations,omitzero"`
	Logprobs    []openai.TokenLogprob `json:"logprobs,omitzero"`
}

type usage struct {
	InputTokens  int32 `json:"input_tokens"`
	OutputTokens int32 `json:"output_tokens"`
	TotalTokens  int32 `json:"total_tokens"`
	InputDetails struct {
		CachedTokens int32 `json:"cached_tokens"`
		// CacheWriteTokens is always 0, since Baton counts no write to its cache apart. SDKs require the field.
		CacheWriteTokens int32 `json:"cache_write_tokens"`
	} `json:"input_tokens_details"`
	OutputDetails struct {
		ReasoningTokens int32 `json:"reasoning_tokens"`
	} `json:"output_tokens_details"`
}

func usageOf(u *batonv1.Usage) *usage {
	if u == nil {
		return nil
	}
	converted := &usage{InputTokens: u.GetPromptTokens(), OutputTokens: u.GetCompletionTokens()}
	converted.TotalTokens = converted.InputTokens + converted.OutputTokens
	converted.InputDetails.CachedTokens = u.GetCachedTokens()
	converted.OutputDetails.ReasoningTokens = u.GetReasoningTokens()
	return converted
}

// event has the fields of every type of event in a stream.
type event struct {
	Type           string    `json:"type"`
	SequenceNumber int       `json:"sequence_number"`
	Response       *response `json:"response,omitzero"`

	OutputIndex  *int   `json:"output_index,omitzero"`
	ItemID       string `json:"item_id,omitzero"`
	ContentIndex *int   `json:"content_index,omitzero"`
	SummaryIndex *int   `json:"summary_index,omitzero"`
	Item         *item  `json:"item,omitzero"`
	Part         *part  `json:"part,omitzero"`

	Delta     *string               `json:"delta,omitzero"`
	Text      *string               `json:"text,omitzero"`
	Logprobs  []openai.TokenLogprob `json:"logprobs,omitzero"`
	Name      string                `json:"name,omitzero"`
	Arguments *string               `json:"arguments,omitzero"`
	Input     *string               `json:"input,omitzero"`

	// An error event has its code and message at the top level by OpenAI's reference, and in Error where its SDKs look for them.
	Code    string   `json:"code,omitzero"`
	Message string   `json:"message,omitzero"`
	Error   *failure `json:"error,omitzero"`
}

type tokenCount struct {
	Object      string `json:"object"`
	InputTokens int    `json:"input_tokens"`
}
