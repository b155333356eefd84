package chat

import (
	"cmp"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// genericCalls is for templates with no usable form of their own. The calls make one JSON list,
// which even a small model knows how to end; given a tag for each call, it repeats itself.
var genericCalls = &batonv1.CallForm{
	Trigger: "<tool_call>", Open: `[{"name": "`, Middle: `", "arguments": `, Between: `}, {"name": "`, Close: "}]</tool_call>", AfterText: true,
}

// afterResults keeps a model that was not trained on results from making its call again.
const afterResults = "Do not repeat a call. If you have what you need, tell me the answer in plain words."

func spellCalls(calls ...*batonv1.ToolCall) string {
	if len(calls) == 0 {
		return ""
	}
	spelled := make([]string, len(calls))
	for i, call := range calls {
		spelled[i] = call.GetName() + genericCalls.GetMiddle() + argumentsOf(call)
	}
	return genericCalls.GetTrigger() + genericCalls.GetOpen() + strings.Join(spelled, genericCalls.GetBetween()) + genericCalls.GetClose()
}

func genericInstructions(tools []*batonv1.Tool) string {
	lines := []string{"You can call these functions:", "<tools>"}
	for _, tool := range tools {
		lines = append(lines, describe(tool))
	}
	return strings.Join(append(lines, "</tools>", "If none is needed, answer in plain text. To call functions, list the calls in this form:",
		spellCalls(&batonv1.ToolCall{Name: "function_name", Arguments: `{"argument_name": "value"}`})), "\n")
}

func joinText(separator string, texts ...string) string {
	return strings.Join(slices.DeleteFunc(texts, func(text string) bool { return text == "" }), separator)
}

// spellOutTools moves tools, calls and results into the text of system, assistant and user turns.
func (c *conversation) spellOutTools() {
	var messages []*batonv1.ChatMessage
	for i := 0; i < len(c.messages); i++ {
		m := c.messages[i]
		texts := []string{m.GetContent(), spellCalls(m.GetToolCalls()...)}
		if len(c.tools) == 0 {
			// A model that is shown the form copies it, though now it would be read as text.
			texts = texts[:1]
			for _, call := range m.GetToolCalls() {
				texts = append(texts, "I will ask "+call.GetName()+" about "+argumentsOf(call)+".")
			}
		}
		if m.GetRole() == "tool" {
			// Results make one turn, since many templates want the roles to alternate.
			for texts = nil; i < len(c.messages) && c.messages[i].GetRole() == "tool"; i++ {
				texts = append(texts, "The call to "+cmp.Or(c.messages[i].GetName(), "the function")+" has been made, and returned:\n"+c.messages[i].GetContent()+"\n")
			}
			texts = append(texts, afterResults)
			m, i = &batonv1.ChatMessage{Role: "user"}, i-1
		}
		m.Content, m.ToolCalls = joinText("\n", texts...), nil
		messages = append(messages, m)
	}
	if len(c.tools) > 0 {
		if len(messages) == 0 || messages[0].GetRole() != "system" {
			messages = slices.Insert(messages, 0, &batonv1.ChatMessage{Role: "system"})
		}
		messages[0].Content = joinText("\n\n", messages[0].GetContent(), genericInstructions(c.tools))
	}
	c.messages, c.tools = messages, nil
}

// foldSystem makes system messages the start of the next user turn.
func (c *conversation) foldSystem() {
	var messages []*batonv1.ChatMessage
	var pending []string
	for _, m := range c.messages {
		switch m.GetRole() {
		case "system":
			pending = append(pending, m.GetContent())
			continue
		case "user":
			m.Content, pending = joinText("\n\n", append(pending, m.GetContent())...), nil
		}
		messages = append(messages, m)
	}
	if pending != nil {
		messages = append(messages, &batonv1.ChatMessage{Role: "user", Content: joinText("\n\n", pending...)})
	}
	c.messages = messages
}
