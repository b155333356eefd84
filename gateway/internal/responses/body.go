package responses

import (
	"encoding/json"

	"github.com/baton/baton/gateway/internal/jsonbody"
)

// body is a request as clients send it. A field that can have several JSON types, or that the response repeats, is a json.RawMessage.
type body struct {
	Model        string          `json:"model"`
	Instructions *string         `json:"instructions"`
	Input        json.RawMessage `json:"input"`
	Stream       bool            `json:"stream"`
	Include      []string        `json:"include"`
	Metadata     json.RawMessage `json:"metadata"`
	ServiceTier  string          `json:"service_tier"`

	jsonbody.Sampling
	jsonbody.Caching
	MaxOutputTokens *int32           `json:"max_output_tokens"`
	TopLogprobs     int32            `json:"top_logprobs"`
	Stop            json.RawMessage  `json:"stop"`
	Text            textOptions      `json:"text"`
	Reasoning       reasoningOptions `json:"reasoning"`

	Tools             json.RawMessage `json:"tools"`
	ToolChoice        json.RawMessage `json:"tool_choice"`
	ParallelToolCalls *bool           `json:"parallel_tool_calls"`
}

type textOptions struct {
	Format struct {
		Type        string          `json:"type"`
		Name        string          `json:"name,omitzero"`
		Description string          `json:"description,omitzero"`
		Schema      json.RawMessage `json:"schema,omitzero"`
		Strict      bool            `json:"strict,omitzero"`
	} `json:"format"`
}

type reasoningOptions struct {
	Effort  string `json:"effort,omitzero"`
	Summary string `json:"summary,omitzero"`
}

// The types of the items that Baton both reads and writes.
const (
	messageItem      = "message"
	reasoningItem    = "reasoning"
	functionCallItem = "function_call"
	customCallItem   = "custom_tool_call"
)

// inputItem has the fields of every type of item in a request's input.
type inputItem struct {
	Type    string          `json:"type"`
	ID      string          `json:"id"`
	Role    string          `json:"role"`
	Content json.RawMessage `json:"content"`

	Summary          json.RawMessage `json:"summary"`
	EncryptedContent string          `json:"encrypted_content"`

	toolName
	CallID string `json:"call_id"`
	// Arguments is a string in a function's call, and an object in the calls of some hosted tools.
	Arguments json.RawMessage `json:"arguments"`
	Input     string          `json:"input"`
	Output    json.RawMessage `json:"output"`

	Tools json.RawMessage `json:"tools"`
}

// inputPart is an item of a message's content, or of a call's output.
type inputPart struct {
	Type       string               `json:"type"`
	Text       string               `json:"text"`
	Refusal    string               `json:"refusal"`
	Breakpoint *jsonbody.Breakpoint `json:"prompt_cache_breakpoint"`
}

// The types of tool that a client runs itself.
const (
	functionTool  = "function"
	customTool    = "custom"
	toolNamespace = "namespace"
)

type tool struct {
	Type        string          `json:"type"`
	Name        string          `json:"name"`
	Description string          `json:"description"`
	Parameters  json.RawMessage `json:"parameters"`
	Strict      bool            `json:"strict"`
	// Format is a custom tool's.
	Format struct {
		Syntax     string `json:"syntax"`
		Definition string `json:"definition"`
	} `json:"format"`
	// Tools are a namespace's.
	Tools json.RawMessage `json:"tools"`
}

// toolName is how a call or a tool_choice names a tool.
type toolName struct {
	Namespace string `json:"namespace,omitzero"`
	Name      string `json:"name,omitzero"`
}

// toolChoice is tool_choice when it is an object: one tool, or a list of allowed tools.
type toolChoice struct {
	Type string `json:"type"`
	toolName
	Mode  string     `json:"mode"`
	Tools []toolName `json:"tools"`
}
