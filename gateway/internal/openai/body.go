package openai

import (
	"encoding/json"

	"github.com/baton/baton/gateway/internal/jsonbody"
)

// body is a request to either completion route, as clients send it and as fallback endpoints get it.
// A field that can have several JSON types is a json.RawMessage.
type body struct {
	Model    string          `json:"model"`
	Prompt   json.RawMessage `json:"prompt,omitzero"`
	Suffix   string          `json:"suffix,omitzero"`
	Messages []message       `json:"messages,omitzero"`

	Stream        bool `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`

	jsonbody.Sampling
	MaxTokens           *int32          `json:"max_tokens,omitzero"`
	MaxCompletionTokens *int32          `json:"max_completion_tokens,omitzero"`
	Stop                json.RawMessage `json:"stop,omitzero"`
	N                   *int32          `json:"n,omitzero"`
	BestOf              int32           `json:"best_of,omitzero"`
	// Logprobs is a boolean in a chat, and in a text completion the number of top tokens.
	Logprobs       json.RawMessage `json:"logprobs,omitzero"`
	TopLogprobs    int32           `json:"top_logprobs,omitzero"`
	ResponseFormat responseFormat  `json:"response_format,omitzero"`

	Tools             []tool          `json:"tools,omitzero"`
	ToolChoice        json.RawMessage `json:"tool_choice,omitzero"`
	ParallelToolCalls *bool           `json:"parallel_tool_calls,omitzero"`
	ReasoningEffort   string          `json:"reasoning_effort,omitzero"`
	// vLLM takes ContinueFinalMessage only if AddGenerationPrompt is false.
	ContinueFinalMessage bool  `json:"continue_final_message,omitzero"`
	AddGenerationPrompt  *bool `json:"add_generation_prompt,omitzero"`

	// The salt and the tier are never sent to an endpoint, which may refuse cache_salt, and may bill by service_tier.
	jsonbody.Caching
	ServiceTier string `json:"service_tier,omitzero"`
}

type message struct {
	Role         string                 `json:"role"`
	Content      json.RawMessage        `json:"content"`
	Name         string                 `json:"name,omitzero"`
	ToolCalls    []toolCall             `json:"tool_calls,omitzero"`
	ToolCallID   string                 `json:"tool_call_id,omitzero"`
	CacheControl *jsonbody.CacheControl `json:"cache_control,omitzero"`
	reasoningFields
	jsonbody.Unreadable
}

// reasoningFields has both field names that servers use for a model's reasoning. Baton reads either, and writes reasoning_content.
type reasoningFields struct {
	ReasoningContent string `json:"reasoning_content,omitzero"`
	Reasoning        string `json:"reasoning,omitzero"`
}

// part is an item of a message's content, when that is a list.
type part struct {
	Type         string                 `json:"type"`
	Text         string                 `json:"text"`
	Refusal      string                 `json:"refusal,omitzero"`
	Breakpoint   *jsonbody.Breakpoint   `json:"prompt_cache_breakpoint,omitzero"`
	CacheControl *jsonbody.CacheControl `json:"cache_control,omitzero"`
}

// function is the only type of tool that Baton supports.
const function = "function"

type tool struct {
	Type         string                 `json:"type"`
	Function     toolFunction           `json:"function"`
	CacheControl *jsonbody.CacheControl `json:"cache_control,omitzero"`
}

type toolFunction struct {
	Name        string          `json:"name"`
	Description string          `json:"description,omitzero"`
	Parameters  json.RawMessage `json:"parameters,omitzero"`
	Strict      bool            `json:"strict,omitzero"`
}

// toolChoice is tool_choice when it is an object: one function, or a list of allowed functions.
type toolChoice struct {
	tool
	AllowedTools struct {
		Mode  string `json:"mode"`
		Tools []tool `json:"tools"`
	} `json:"allowed_tools"`
}

// toolCall is a whole call in a message, and a piece of a call in a chunk. Only a piece has an index.
type toolCall struct {
	Index    *int32 `json:"index,omitzero"`
	ID       string `json:"id,omitzero"`
	Type     string `json:"type,omitzero"`
	Function struct {
		Name      string `json:"name,omitzero"`
		Arguments string `json:"arguments"`
	} `json:"function"`
}

func newToolCall(id, name, arguments string) (call toolCall) {
	call.ID = id
	call.Function.Name = name
	call.Function.Arguments = arguments
	// Only a call's first piece has the type.
	if id != "" || name != "" {
		call.Type = function
	}
	return call
}

type responseFormat struct {
	Type       string     `json:"type"`
	JSONSchema jsonSchema `json:"json_schema,omitzero"`
	// Schema is where llama-server's clients put the schema.
	Schema json.RawMessage `json:"schema,omitzero"`
}

type jsonSchema struct {
	Name        string          `json:"name"`
	Description string          `json:"description,omitzero"`
	Schema      json.RawMessage `json:"schema"`
	Strict      bool            `json:"strict,omitzero"`
}
