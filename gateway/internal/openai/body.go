package openai

import (
	"cmp"
	"encoding/json"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// body is a request to either completion route, as clients send it and as fallback endpoints get it.
// A field that can have several JSON types is a json.RawMessage.
type body struct {
	Model    string          `json:"model"`
	Prompt   json.RawMessage `json:"prompt,omitzero"`
	Messages []message       `json:"messages,omitzero"`

	Stream        bool `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`

	MaxTokens           *int32            `json:"max_tokens,omitzero"`
	MaxCompletionTokens *int32            `json:"max_completion_tokens,omitzero"`
	MinTokens           int32             `json:"min_tokens,omitzero"`
	Temperature         *float64          `json:"temperature,omitzero"`
	TopP                *float64          `json:"top_p,omitzero"`
	TopK                *int32            `json:"top_k,omitzero"`
	MinP                *float64          `json:"min_p,omitzero"`
	Seed                *int64            `json:"seed,omitzero"`
	Stop                json.RawMessage   `json:"stop,omitzero"`
	IgnoreEOS           bool              `json:"ignore_eos,omitzero"`
	LogitBias           map[int32]float64 `json:"logit_bias,omitempty"`
	PresencePenalty     *float64          `json:"presence_penalty,omitzero"`
	FrequencyPenalty    *float64          `json:"frequency_penalty,omitzero"`
	RepetitionPenalty   *float64          `json:"repetition_penalty,omitzero"`
	N                   *int32            `json:"n,omitzero"`
	BestOf              int32             `json:"best_of,omitzero"`
	// Logprobs is a boolean in a chat, and in a text completion the number of top tokens.
	Logprobs       json.RawMessage `json:"logprobs,omitzero"`
	TopLogprobs    int32           `json:"top_logprobs,omitzero"`
	ResponseFormat responseFormat  `json:"response_format,omitzero"`

	Tools              []tool          `json:"tools,omitzero"`
	ToolChoice         json.RawMessage `json:"tool_choice,omitzero"`
	ParallelToolCalls  *bool           `json:"parallel_tool_calls,omitzero"`
	ChatTemplateKwargs json.RawMessage `json:"chat_template_kwargs,omitzero"`
	ReasoningEffort    string          `json:"reasoning_effort,omitzero"`
	// vLLM takes ContinueFinalMessage only if AddGenerationPrompt is false.
	ContinueFinalMessage bool  `json:"continue_final_message,omitzero"`
	AddGenerationPrompt  *bool `json:"add_generation_prompt,omitzero"`

	PromptCacheKey       string        `json:"prompt_cache_key,omitzero"`
	PromptCacheRetention string        `json:"prompt_cache_retention,omitzero"`
	CacheControl         *cacheControl `json:"cache_control,omitzero"`
	PromptCacheOptions   *breakpoint   `json:"prompt_cache_options,omitzero"`
	// These two are never sent to an endpoint, which may refuse cache_salt, and may bill by service_tier.
	CacheSalt   string `json:"cache_salt,omitzero"`
	ServiceTier string `json:"service_tier,omitzero"`
}

type message struct {
	Role         string          `json:"role"`
	Content      json.RawMessage `json:"content"`
	Name         string          `json:"name,omitzero"`
	ToolCalls    []toolCall      `json:"tool_calls,omitzero"`
	ToolCallID   string          `json:"tool_call_id,omitzero"`
	CacheControl *cacheControl   `json:"cache_control,omitzero"`
	reasoningFields
	Unreadable
}

// reasoningFields has both field names that servers use for a model's reasoning. Baton reads either, and writes reasoning_content.
type reasoningFields struct {
	ReasoningContent string `json:"reasoning_content,omitzero"`
	Reasoning        string `json:"reasoning,omitzero"`
}

// part is an item of a message's content, when that is a list.
type part struct {
	Type         string        `json:"type"`
	Text         string        `json:"text"`
	Refusal      string        `json:"refusal,omitzero"`
	Breakpoint   *breakpoint   `json:"prompt_cache_breakpoint,omitzero"`
	CacheControl *cacheControl `json:"cache_control,omitzero"`
}

type cacheControl struct {
	Type string `json:"type"`
	TTL  string `json:"ttl,omitzero"`
}

func (c *cacheControl) proto() *batonv1.CacheControl {
	if c == nil {
		return nil
	}
	return &batonv1.CacheControl{Ttl: c.TTL}
}

// breakpoint is OpenAI's counterpart of cacheControl. A request's prompt_cache_options has the same fields.
type breakpoint struct {
	// Mode is "explicit" on a part. On a request, it is "implicit" if the whole prompt is to be kept, which is the default.
	Mode string `json:"mode,omitzero"`
	TTL  string `json:"ttl,omitzero"`
}

// proto converts a breakpoint, which takes the ttl of the request's options unless it has its own.
func (b *breakpoint) proto(options *breakpoint) *batonv1.CacheControl {
	if b == nil {
		return nil
	}
	const defaultTTL = "30m"
	return &batonv1.CacheControl{Ttl: cmp.Or(b.TTL, cmp.Or(options, b).TTL, defaultTTL), OpenaiForm: true}
}

// function is the only type of tool that Baton supports.
const function = "function"

type tool struct {
	Type         string        `json:"type"`
	Function     toolFunction  `json:"function"`
	CacheControl *cacheControl `json:"cache_control,omitzero"`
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
