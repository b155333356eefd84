package chat

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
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

// chatTemplate renders conversations: a *template in this process, or a *serverTemplate in an external engine.
type chatTemplate interface {
	// render returns the prompt, which may have an escaper's sentinels in it.
	render(conversation) (string, error)
}

// renderer turns chat requests into prompts, with a template and the features that were detected in it.
type renderer struct {
	template chatTemplate
	// escaper is nil for an external engine.
	escaper *escaper
	fitter  fitter
	// reasoning is nil if the model does not reason. reasoningSwitch is the template's variable that turns it on or off, if any.
	reasoning       *batonv1.ReasoningForm
	reasoningSwitch string
	markers         []string
	// calls is nil if the template has no tool-call format that Baton can enforce.
	calls *batonv1.CallForm
	// exampleCall is set if the template writes calls but not the tools' definitions, so that the prompt has to show both.
	exampleCall string
	// callsNeedTools is set if the template renders earlier calls only in a chat that has tools.
	callsNeedTools bool
	// rewritesReplies is set if the template may render an earlier reply otherwise than the model generated it.
	rewritesReplies bool
}

func newRenderer(vocabulary engine.Vocabulary, source string) (*renderer, error) {
	compiled, err := compile(source)
	if err != nil {
		return nil, err
	}
	t := &template{compiled: compiled, format: vocabulary.ChatFormat(), escaper: newEscaper(vocabulary.Specials(), source)}
	detectReasoningKey(t)
	var endTokens []string
	for _, special := range vocabulary.Specials() {
		if vocabulary.IsEnd(special.ID) && special.Text != "" {
			endTokens = append(endTokens, special.Text)
		}
	}
	r := probeRenderer(t, source, endTokens)
	r.escaper = t.escaper
	return r, nil
}

// probeRenderer detects a template's features. source is as much as is known of its text, and endTokens end generation.
func probeRenderer(t chatTemplate, source string, endTokens []string) *renderer {
	p := &prober{template: t, endTokens: endTokens}
	p.reasoning = p.detectReasoning(source)
	p.markers = p.detectMarkers()
	r := &renderer{template: t, reasoning: p.reasoning, reasoningSwitch: p.detectReasoningSwitch(), markers: p.markers, calls: p.detectCalls()}
	if r.calls != nil && !strings.Contains(p.render(), probeDescription) {
		placeholders := strings.NewReplacer(firstTool, exampleName, probeKey, exampleKey, probeValue, exampleValue)
		r.exampleCall = placeholders.Replace(strings.TrimSpace(p.generated(probeCalls(probeArguments))))
	}

	_, asHistory, _ := strings.Cut(p.render(probeAssistant, userMessage("Go on.")), probeQuestion)
	r.rewritesReplies = r.reasoning != nil || r.markers != nil || !strings.HasPrefix(asHistory, p.afterQuestion()+probeAnswer)

	rendersWhole := func(c conversation, texts []string) bool {
		text, err := t.render(c)
		return err == nil && containsAll(text, texts)
	}
	oneCall, texts := probeHistory("uct")
	r.callsNeedTools = !rendersWhole(conversation{messages: oneCall}, texts)
	r.fitter = newFitter(r.calls != nil, func(h history, texts []string) bool {
		withTools := r.calls == nil || rendersWhole(conversation{messages: h, tools: probeTools}, texts)
		return withTools && (r.callsNeedTools && usesTools(h) || rendersWhole(conversation{messages: h}, texts))
	})
	return r
}

// rendering is a chat's prompt.
type rendering struct {
	// parts is what Vocabulary.Tokenize takes.
	parts    []string
	format   *batonv1.AnswerForm
	warnings []string
}

// renderOptions are what a TokenizeRequest says beside its chat.
type renderOptions struct {
	// version is the latest version of output formats that may be used.
	version            int32
	noGenerationPrompt bool
}

func optionsOf(request *batonv1.TokenizeRequest) renderOptions {
	return renderOptions{version: max(1, request.GetFormatVersion()), noGenerationPrompt: request.GetOmitGenerationPrompt()}
}

// prompt renders a request, and modifies it.
func (r *renderer) prompt(request *batonv1.ChatRequest, options renderOptions) (rendering, error) {
	if len(request.GetMessages()) == 0 {
		return rendering{}, errors.New("there are none")
	}
	input := newConversation(request, r.reasoning)
	input.noGenerationPrompt = options.noGenerationPrompt
	words := firstWords(input.messages)
	// These placeholders pass through the template, to mark where the output continues and where the example call goes.
	// They are random, so that no client's text can pass for them.
	continueHere, exampleHere := rand.Text(), rand.Text()
	final := input.messages[len(input.messages)-1]
	finalContent := final.GetContent()
	if request.GetContinueFinalMessage() {
		final.Content += continueHere
		input.noGenerationPrompt = true
	}

	calls := r.callFormatFor(request, options.version)
	result := rendering{format: new(batonv1.AnswerForm)}
	if len(input.tools) > 0 {
		result.format.Calls = allowedCalls(calls, request)
	}
	switch {
	case calls == genericCalls:
		input.inlineTools(request.GetToolChoice() == formats.None && !wantsJSON(request))
	case r.exampleCall != "" && len(input.tools) > 0:
		input.addInstructions(toolInstructions(input.tools, exampleHere))
	}
	input.messages = r.fitter.fit(input.messages)

	text, err := r.render(input, request, &result)
	if err != nil {
		return rendering{}, err
	}
	if r.exampleCall != "" {
		text = strings.Replace(text, exampleHere, r.exampleCall, 1)
	}
	if request.GetContinueFinalMessage() {
		var found bool
		text, _, found = strings.Cut(text, continueHere)
		if !found {
			return rendering{}, errors.New("it leaves out the final message, which is to be continued")
		}
		result.format.Reasoning = r.reasoningAround(text, finalContent)
	} else {
		result.format.Reasoning = r.reasoningAfter(text)
	}
	r.setMarkers(result.format, request, options.version)
	if i := firstMissing(removeSentinels(text), words); i >= 0 {
		result.warnings = append(result.warnings, fmt.Sprintf("the model's chat template leaves messages[%d] out of the prompt", i))
	}
	result.parts = []string{text}
	if r.escaper != nil {
		result.parts, err = r.escaper.split(text)
	}
	return result, err
}

// render renders a conversation with a request's variables. Templates differ in the values of reasoning_effort
// that they know, so one that the template refuses is left out, with a warning.
func (r *renderer) render(input conversation, request *batonv1.ChatRequest, result *rendering) (text string, err error) {
	input.variables, err = templateVariables(request, r.reasoningSwitch, true)
	if err != nil {
		return "", err
	}
	text, err = r.template.render(input)
	if err == nil || request.GetReasoningEffort() == "" {
		return text, err
	}
	result.warnings = append(result.warnings,
		fmt.Sprintf("the model's chat template does not know the reasoning_effort %.40q", request.GetReasoningEffort()))
	input.variables, err = templateVariables(request, r.reasoningSwitch, false)
	if err != nil {
		return "", err
	}
	return r.template.render(input)
}

// callFormatFor returns the template's own tool-call format if the request can use it, and otherwise genericCalls.
func (r *renderer) callFormatFor(request *batonv1.ChatRequest, version int32) *batonv1.CallForm {
	if r.calls == nil || r.callsNeedTools && len(request.GetTools()) == 0 {
		return genericCalls
	}
	if formats.VersionOf(&batonv1.AnswerForm{Calls: r.calls, Markers: r.markers}) > version {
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
	if r.reasoning == nil || strings.HasSuffix(prompt, r.reasoning.GetClose()) && !endsAnyMessage(r.reasoning) {
		return nil
	}
	reasoning := proto.CloneOf(r.reasoning)
	reasoning.Begun = strings.HasSuffix(prompt, reasoning.GetOpen())
	return reasoning
}

// reasoningAround returns the format of the reasoning inside which a continued prompt ends, or nil if it ends in content.
// A template may open reasoning before any reply, and the final message is then the start of that reasoning.
func (r *renderer) reasoningAround(rendered, finalContent string) *batonv1.ReasoningForm {
	prompt := trimTrailingSpace(removeSentinels(rendered))
	reasoning := r.reasoningAfter(strings.TrimSuffix(prompt, strings.TrimSpace(finalContent)))
	if !reasoning.GetBegun() {
		return nil
	}
	return reasoning
}

// setMarkers adds the markers of content to a format. Version 1 has no such field. To hide gpt-oss's markers at that
// version, they are made part of the marker that closes its reasoning.
func (r *renderer) setMarkers(format *batonv1.AnswerForm, request *batonv1.ChatRequest, version int32) {
	switch {
	case version > 1:
		format.Markers = r.markers
		format.JsonContent = r.markers != nil && wantsJSON(request)
	case proto.Equal(format.GetReasoning(), harmony):
		format.Reasoning.Close += "<|start|>assistant<|channel|>final<|message|>"
	}
}

func wantsJSON(request *batonv1.ChatRequest) bool {
	return formats.IsJSON(request.GetParameters().GetResponseFormat())
}

// templateVariables returns the request's chat_template_kwargs as one JSON object. Its reasoning_effort sets the variable
// reasoningSwitch, unless that is empty or the client has set it, and with withEffort it is a variable too.
func templateVariables(request *batonv1.ChatRequest, reasoningSwitch string, withEffort bool) (*jsontree.Value, error) {
	variables := map[string]*structpb.Value{}
	effort := request.GetReasoningEffort()
	if effort != "" && reasoningSwitch != "" {
		variables[reasoningSwitch] = structpb.NewBoolValue(effort != "none")
	}
	maps.Copy(variables, request.GetChatTemplateKwargs().GetFields())
	if effort != "" && withEffort {
		variables["reasoning_effort"] = structpb.NewStringValue(effort)
	}
	text, err := protojson.Marshal(&structpb.Struct{Fields: variables})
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
	format.Headers = nil
	allowed := request.GetAllowedTools()
	for _, tool := range request.GetTools() {
		if request.GetToolChoice() == formats.None || len(allowed) > 0 && !slices.Contains(allowed, tool.GetName()) {
			continue
		}
		format.Tools = append(format.Tools, &batonv1.Tool{Name: tool.GetName(), Parameters: tool.GetParameters(), Strict: tool.GetStrict()})
		for _, header := range calls.GetHeaders() {
			format.Headers = append(format.Headers, strings.Replace(header, firstTool, tool.GetName(), 1))
		}
	}
	format.Headers = slices.Compact(format.GetHeaders())
	return format
}
