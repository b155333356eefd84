package chat

import (
	"cmp"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/jsontree"
)

// conversation is a template's input. Its methods rewrite it for templates that lack a feature.
type conversation struct {
	messages  history
	tools     []*batonv1.Tool
	variables *jsontree.Value
	// noGenerationPrompt leaves out the opening of the assistant's next turn.
	noGenerationPrompt bool
}

// newConversation takes a request's messages and tools, and modifies the messages to be as templates expect them.
// reasoning is nil if the model does not reason.
func newConversation(request *batonv1.ChatRequest, reasoning *batonv1.ReasoningForm) conversation {
	c := conversation{messages: request.GetMessages(), tools: request.GetTools()}
	toolOfCall := map[string]string{}
	for _, m := range c.messages {
		for _, call := range m.GetToolCalls() {
			toolOfCall[call.GetId()] = call.GetName()
		}
		switch m.GetRole() {
		case "developer":
			// This is OpenAI's newer name for the system role, which most templates do not know.
			m.Role = "system"
		case "tool":
			m.Name = cmp.Or(m.GetName(), toolOfCall[m.GetToolCallId()])
		case "assistant":
			extractReasoning(m, reasoning)
		}
	}
	return c
}

// extractReasoning moves reasoning that a client sent inside a message's content to the message's reasoning field.
// Templates do that themselves, but they cannot find the markers once those are escaped.
func extractReasoning(m *batonv1.ChatMessage, format *batonv1.ReasoningForm) {
	if format == nil || m.GetReasoning() != "" {
		return
	}
	reasoning, content, found := strings.Cut(m.GetContent(), format.GetClose())
	if !found || endsAnyMessage(format) {
		return
	}
	m.Reasoning = strings.TrimSpace(strings.TrimPrefix(strings.TrimSpace(reasoning), format.GetOpen()))
	m.Content = strings.TrimLeft(content, "\n")
}

func usesTools(h history) bool {
	return slices.ContainsFunc(h, func(m *batonv1.ChatMessage) bool { return m.GetRole() == "tool" || len(m.GetToolCalls()) > 0 })
}

// inlineTools rewrites the conversation for the format genericCalls, so that the template sees no tools. The tool
// definitions become text in the system turn, calls become text in assistant turns, and results become user turns.
func (c *conversation) inlineTools(askForWords bool) {
	var messages history
	for rest := c.messages; len(rest) > 0; {
		// Consecutive results become a single turn, because many templates require the roles to alternate.
		results := countRole(rest, "tool")
		if results > 0 {
			messages = append(messages, userMessage(resultsAsText(rest[:results])))
			rest = rest[results:]
			continue
		}
		m := rest[0]
		rest = rest[1:]
		calls := callsInGenericFormat(m.GetToolCalls()...)
		if len(c.tools) == 0 {
			// A model copies a format that it is shown, and with no call allowed the copy would reach the client as text.
			calls = callsAsProse(m.GetToolCalls())
		}
		m.Content = joinNonEmpty("\n", m.GetContent(), calls)
		m.ToolCalls = nil
		messages = append(messages, m)
	}
	c.messages = messages
	if len(c.tools) == 0 {
		return
	}
	c.addInstructions(toolInstructions(c.tools, genericExample))
	c.tools = nil
	// This comes at the prompt's end, so that all before it is still cached.
	if last := c.messages[len(c.messages)-1]; askForWords && last.GetRole() == "user" {
		last.Content = joinNonEmpty("\n\n", last.GetContent(), noCallNow)
	}
}

// addInstructions adds a text to the system turn.
func (c *conversation) addInstructions(text string) {
	if roleAt(c.messages, 0) != "system" {
		c.messages = slices.Insert(c.messages, 0, &batonv1.ChatMessage{Role: "system"})
	}
	c.messages[0].Content = joinNonEmpty("\n\n", c.messages[0].GetContent(), text)
}

func joinNonEmpty(separator string, texts ...string) string {
	return strings.Join(slices.DeleteFunc(texts, func(text string) bool { return text == "" }), separator)
}
