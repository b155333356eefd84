package anthropic

import (
	"encoding/json"

	"github.com/baton/baton/gateway/internal/jsonbody"
)

// body is a request as clients send it. A field that can have several JSON types is a json.RawMessage.
type body struct {
	Model       string          `json:"model"`
	System      json.RawMessage `json:"system"`
	Messages    []inputMessage  `json:"messages"`
	Stream      bool            `json:"stream"`
	ServiceTier string          `json:"service_tier"`

	jsonbody.Sampling
	jsonbody.Caching
	MaxTokens     *int32   `json:"max_tokens"`
	StopSequences []string `json:"stop_sequences"`
	Thinking      struct {
		Type         string `json:"type"`
		BudgetTokens int32  `json:"budget_tokens"`
	} `json:"thinking"`
	OutputConfig struct {
		Effort string        `json:"effort"`
		Format *outputFormat `json:"format"`
	} `json:"output_config"`
	// OutputFormat is the earlier place of OutputConfig.Format.
	OutputFormat *outputFormat `json:"output_format"`

	Tools      []tool `json:"tools"`
	ToolChoice struct {
		Type                   string `json:"type"`
		Name                   string `json:"name"`
		DisableParallelToolUse bool   `json:"disable_parallel_tool_use"`
	} `json:"tool_choice"`
	MCPServers []struct{} `json:"mcp_servers"`
}

type outputFormat struct {
	Type   string          `json:"type"`
	Schema json.RawMessage `json:"schema"`
}

type inputMessage struct {
	Role    string          `json:"role"`
	Content json.RawMessage `json:"content"`
}

// The types of the blocks that Baton both reads and writes.
const (
	textBlock     = "text"
	thinkingBlock = "thinking"
	toolUseBlock  = "tool_use"
)

// inputBlock has the fields of every type of block in a request.
type inputBlock struct {
	Type         string                 `json:"type"`
	CacheControl *jsonbody.CacheControl `json:"cache_control"`
	Text         string                 `json:"text"`
	Thinking     string                 `json:"thinking"`

	// These are a tool_use's.
	ID    string          `json:"id"`
	Name  string          `json:"name"`
	Input json.RawMessage `json:"input"`

	// These are a tool_result's.
	ToolUseID string          `json:"tool_use_id"`
	Content   json.RawMessage `json:"content"`
	IsError   bool            `json:"is_error"`

	// Title is a document's or a search_result's. Source is an object in the first, and a string in the second.
	Title  string          `json:"title"`
	Source json.RawMessage `json:"source"`
	// ToolName is a tool_reference's.
	ToolName string `json:"tool_name"`
	// Tool is what a tool_addition or a tool_removal is about.
	Tool struct {
		Name       string `json:"name"`
		Definition *tool  `json:"definition"`
	} `json:"tool"`
}

type tool struct {
	// Type is empty or "custom", except for the tools that Anthropic itself defines.
	Type         string                 `json:"type"`
	Name         string                 `json:"name"`
	Description  string                 `json:"description"`
	InputSchema  json.RawMessage        `json:"input_schema"`
	Strict       bool                   `json:"strict"`
	CacheControl *jsonbody.CacheControl `json:"cache_control"`
}
