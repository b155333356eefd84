package chat

import (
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

// renderer turns chat requests into prompts, with a template and the features that were detected in it.
type renderer struct {
	template *template
	// supportsSystem is set if the template renders system messages.
	supportsSystem bool
	// reasoning is nil if the model does not reason.
	reasoning *batonv1.ReasoningForm
	// calls is nil if the template has no tool-call format that Baton can enforce.
	calls *batonv1.CallForm
}

func newRenderer(vocabulary engine.Vocabulary, source string) (*renderer, error) {
	compiled, err := compile(source)
	if err != nil {
		return nil, err
	}
	var endTokens []string
	for _, special := range vocabulary.Specials() {
		if vocabulary.IsEnd(special.ID) && special.Text != "" {
			endTokens = append(endTokens, special.Text)
		}
	}
	t := &template{compiled: compiled, format: vocabulary.ChatFormat(), escaper: newEscaper(vocabulary.Specials(), source)}
	reasoning := detectReasoning(source)
	return &renderer{
		template:       t,
		supportsSystem: detectSystemRole(t),
		reasoning:      reasoning,
		calls:          detectCalls(t, reasoning, endTokens),
	}, nil
}

// prompt renders a request. It returns the prompt as the parts that Vocabulary.Tokenize takes, and the output format.
// It modifies the request.
func (r *renderer) prompt(request *batonv1.ChatRequest) ([]string, *batonv1.AnswerForm, error) {
	input := newConversation(request, r.reasoning)
	var err error
	input.variables, err = templateVariables(request)
	if err != nil {
		return nil, nil, err
	}
	calls := r.callFormatFor(request)
	format := new(batonv1.AnswerForm)
	if len(input.tools) > 0 {
		format.Calls = allowedCalls(calls, request)
	}
	if calls == genericCalls {
		input.inlineTools()
	}
	if !r.supportsSystem {
		input.inlineSystem()
	}
	rendered, err := r.template.render(input)
	if err != nil {
		return nil, nil, err
	}
	format.Reasoning = r.reasoningAfter(rendered)
	parts, err := r.template.escaper.split(rendered)
	return parts, format, err
}

// callFormatFor returns the template's own tool-call format if the request can use it, and otherwise genericCalls.
func (r *renderer) callFormatFor(request *batonv1.ChatRequest) *batonv1.CallForm {
	if r.calls == nil {
		return genericCalls
	}
	// A call in bare JSON, without a tag, could not be told from JSON output, and could not be found after reasoning.
	isBareJSON := !r.calls.GetAfterText()
	if isBareJSON && (wantsJSON(request) || r.reasoning != nil) {
		return genericCalls
	}
	return r.calls
}

// reasoningAfter returns the format of the reasoning that will follow a rendered prompt, or nil if none will.
func (r *renderer) reasoningAfter(rendered string) *batonv1.ReasoningForm {
	prompt := strings.TrimSpace(rendered)
	// A template turns reasoning off by ending the prompt with the closing marker.
	if r.reasoning == nil || strings.HasSuffix(prompt, r.reasoning.GetClose()) {
		return nil
	}
	reasoning := proto.CloneOf(r.reasoning)
	reasoning.Begun = strings.HasSuffix(prompt, reasoning.GetOpen())
	return reasoning
}

func wantsJSON(request *batonv1.ChatRequest) bool {
	return formats.IsJSON(request.GetParameters().GetResponseFormat())
}

// templateVariables returns the request's chat_template_kwargs and its reasoning_effort as one JSON object.
func templateVariables(request *batonv1.ChatRequest) (*jsontree.Value, error) {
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

// allowedCalls returns a copy of a tool-call format that is restricted to the calls that a request allows.
func allowedCalls(calls *batonv1.CallForm, request *batonv1.ChatRequest) *batonv1.CallForm {
	format := proto.CloneOf(calls)
	format.Required = request.GetToolChoice() == formats.Required
	// Structured output leaves no room for free text before a call.
	format.AfterText = calls.GetAfterText() && !wantsJSON(request)
	if request.ParallelToolCalls != nil && !request.GetParallelToolCalls() {
		format.Between = ""
	}
	allowed := request.GetAllowedTools()
	for _, tool := range request.GetTools() {
		if len(allowed) == 0 || slices.Contains(allowed, tool.GetName()) {
			format.Tools = append(format.Tools, &batonv1.Tool{Name: tool.GetName(), Parameters: tool.GetParameters(), Strict: tool.GetStrict()})
		}
	}
	return format
}
