package chat

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/jsontree"
	"github.com/baton/baton/workers/engine"
)

// chat is a template and what has been learned of it.
type chat struct {
	template
	hasSystem bool
	reasoning *batonv1.ReasoningForm // nil if the model does not think aloud
	calls     *batonv1.CallForm      // nil if the template has no usable form
}

func newChat(vocabulary engine.Vocabulary, source string) (*chat, error) {
	compiled, err := compile(source)
	if err != nil {
		return nil, err
	}
	c := &chat{template: template{compiled: compiled, format: vocabulary.ChatFormat(), fence: newFence(vocabulary.Specials(), source)}}
	var ends []string
	for _, special := range vocabulary.Specials() {
		if vocabulary.IsEnd(special.ID) && special.Text != "" {
			ends = append(ends, special.Text)
		}
	}
	c.hasSystem, c.reasoning = c.takesSystem(), learnReasoning(source)
	c.calls = c.learnCalls(c.reasoning, ends)
	return c, nil
}

// prompt returns the parts to tokenize and the form of the answer. It changes the request.
func (c *chat) prompt(request *batonv1.ChatRequest) ([]string, *batonv1.AnswerForm, error) {
	input := conversation{messages: c.tidy(request.GetMessages())}
	if request.GetToolChoice() != formats.None {
		input.tools = request.GetTools()
	}
	var err error
	input.variables, err = variablesOf(request)
	if err != nil {
		return nil, nil, err
	}
	calls, json := c.calls, formats.IsJSON(request.GetParameters().GetResponseFormat())
	// A call in bare JSON could not be told from a JSON answer, or found after reasoning.
	if calls == nil || !calls.GetAfterText() && (json || c.reasoning != nil) {
		calls = genericCalls
	}
	form := new(batonv1.AnswerForm)
	if len(input.tools) > 0 {
		form.Calls = narrow(calls, request)
		form.Calls.AfterText = calls.GetAfterText() && !json
	}
	if calls == genericCalls {
		input.spellOutTools()
	}
	if !c.hasSystem {
		input.foldSystem()
	}
	rendered, err := c.render(input)
	if err != nil {
		return nil, nil, err
	}
	// A template turns reasoning off by closing it in the prompt.
	if end := strings.TrimSpace(rendered); c.reasoning != nil && !strings.HasSuffix(end, c.reasoning.GetClose()) {
		form.Reasoning = proto.CloneOf(c.reasoning)
		form.Reasoning.Begun = strings.HasSuffix(end, c.reasoning.GetOpen())
	}
	parts, err := c.fence.cut(rendered)
	return parts, form, err
}

// tidy puts messages in the shape that templates expect.
func (c *chat) tidy(messages []*batonv1.ChatMessage) []*batonv1.ChatMessage {
	called := map[string]string{}
	for _, m := range messages {
		for _, call := range m.GetToolCalls() {
			called[call.GetId()] = call.GetName()
		}
		switch m.GetRole() {
		case "developer":
			// OpenAI's newer name for the system role, which most templates do not know.
			m.Role = "system"
		case "tool":
			m.Name = cmp.Or(m.GetName(), called[m.GetToolCallId()])
		case "assistant":
			// The template would do this itself, but the fence hides the markers from it.
			if thought, said, found := strings.Cut(m.GetContent(), c.reasoning.GetClose()); found && c.reasoning != nil && m.GetReasoning() == "" {
				m.Reasoning = strings.TrimSpace(strings.TrimPrefix(strings.TrimSpace(thought), c.reasoning.GetOpen()))
				m.Content = strings.TrimLeft(said, "\n")
			}
		}
	}
	return messages
}

func variablesOf(request *batonv1.ChatRequest) (*jsontree.Value, error) {
	variables := &structpb.Struct{Fields: request.GetChatTemplateKwargs().GetFields()}
	if effort := request.GetReasoningEffort(); effort != "" {
		if variables.Fields == nil {
			variables.Fields = map[string]*structpb.Value{}
		}
		variables.Fields["reasoning_effort"] = structpb.NewStringValue(effort)
	}
	text, err := protojson.Marshal(variables)
	if err != nil {
		return nil, err
	}
	return jsontree.Parse(string(text))
}

// narrow returns the form of the calls that a request allows.
func narrow(calls *batonv1.CallForm, request *batonv1.ChatRequest) *batonv1.CallForm {
	form := proto.CloneOf(calls)
	form.Required = request.GetToolChoice() == formats.Required
	if request.ParallelToolCalls != nil && !request.GetParallelToolCalls() {
		form.Between = ""
	}
	for _, tool := range request.GetTools() {
		if allowed := request.GetAllowedTools(); len(allowed) == 0 || slices.Contains(allowed, tool.GetName()) {
			form.Tools = append(form.Tools, &batonv1.Tool{Name: tool.GetName(), Parameters: tool.GetParameters(), Strict: tool.GetStrict()})
		}
	}
	return form
}
