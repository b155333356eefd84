package openai

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

func (b body) readMessages(request *batonv1.ChatRequest) error {
	for i, m := range b.Messages {
		field := fmt.Sprintf("messages[%d].", i)
		if err := m.Refusal(field); err != nil {
			return err
		}
		converted := &batonv1.ChatMessage{
			Role: m.Role, Name: m.Name, ToolCallId: m.ToolCallID, Reasoning: cmp.Or(m.ReasoningContent, m.Reasoning), CacheControl: m.CacheControl.proto(),
		}
		if err := readContent(m.Content, field+"content", converted); err != nil {
			return err
		}
		for _, call := range m.ToolCalls {
			if cmp.Or(call.Type, function) != function {
				return relay.Unsupported(field+"tool_calls", `each must have the type "function"`)
			}
			converted.ToolCalls = append(converted.ToolCalls, &batonv1.ToolCall{Id: call.ID, Name: call.Function.Name, Arguments: call.Function.Arguments})
		}
		request.Messages = append(request.Messages, converted)
	}
	return nil
}

func readContent(content json.RawMessage, field string, into *batonv1.ChatMessage) error {
	if absent(content) || json.Unmarshal(content, &into.Content) == nil {
		return nil
	}
	var parts []part
	if json.Unmarshal(content, &parts) != nil {
		return relay.Invalid(field, `must be a string, null, or a list of parts of type "text"`)
	}
	texts := make([]string, len(parts))
	for i, p := range parts {
		if p.Type != "text" && p.Type != "refusal" {
			return relay.Unsupported(field, fmt.Sprintf(`it has a part of type %.40q, and Baton reads only "text"`, p.Type))
		}
		texts[i], into.CacheControl = p.Text+p.Refusal, cmp.Or(p.CacheControl.proto(), into.GetCacheControl())
	}
	into.Content = strings.Join(texts, "\n")
	return nil
}

func (b body) readTools(request *batonv1.ChatRequest) error {
	for i, t := range b.Tools {
		if cmp.Or(t.Type, function) != function {
			return relay.Unsupported(fmt.Sprintf("tools[%d].type", i), fmt.Sprintf(`it is %.40q, and must be "function"`, t.Type))
		}
		request.Tools = append(request.Tools, &batonv1.Tool{
			Name: t.Function.Name, Description: t.Function.Description, Parameters: rawText(t.Function.Parameters),
			Strict: t.Function.Strict, CacheControl: t.CacheControl.proto(),
		})
	}
	return nil
}

func (b body) readToolChoice(request *batonv1.ChatRequest) error {
	if absent(b.ToolChoice) || json.Unmarshal(b.ToolChoice, &request.ToolChoice) == nil {
		return nil
	}
	var choice toolChoice
	switch err := json.Unmarshal(b.ToolChoice, &choice); {
	case err == nil && choice.Type == function:
		request.ToolChoice, request.AllowedTools, request.ParallelToolCalls = formats.Required, []string{choice.Function.Name}, new(false)
	case err == nil && choice.Type == "allowed_tools" && len(choice.AllowedTools.Tools) > 0:
		request.ToolChoice = choice.AllowedTools.Mode
		for _, t := range choice.AllowedTools.Tools {
			request.AllowedTools = append(request.AllowedTools, t.Function.Name)
		}
	default:
		return relay.Invalid("tool_choice", `must be "auto", "none", "required", a function, or a list of allowed_tools`)
	}
	return nil
}
