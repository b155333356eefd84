package chat

import (
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/jsontree"
)

// harmony is the reasoning of gpt-oss, whose output is a series of messages that each name a channel.
var harmony = &batonv1.ReasoningForm{Open: "<|channel|>analysis<|message|>", Close: "<|end|>"}

// harmonyMarkers are the parts of its messages' headers. The model writes more of them than its template shows.
// The analysis channel is not among them, since markers must not be able to spell the start of reasoning.
var harmonyMarkers = []string{
	"<|start|>assistant", "<|channel|>final", "<|channel|>commentary", "<|message|>", "<|end|>",
	"<|constrain|>json", "<|constrain|> json", "<|constrain|>JSON", "<|constrain|>",
}

// pairedReasoning are the known markers of reasoning of which either one identifies the format, in the order in which they are tried.
var pairedReasoning = []*batonv1.ReasoningForm{
	{Open: "<seed:think>", Close: "</seed:think>"},
	{Open: "<mm:think>", Close: "</mm:think>"},
	{Open: "<ifm|think>", Close: "</ifm|think>"},
	{Open: "<think:opensource>", Close: "</think:opensource>"},
	{Open: "[THINK]", Close: "[/THINK]"},
	{Open: "<|START_THINKING|>", Close: "<|END_THINKING|>"},
	{Open: "<|channel>thought", Close: "<channel|>"},
	{Open: "<|open|>think<|sep|>", Close: "<|close|>think<|sep|>"},
	{Open: "<think>", Close: "</think>"},
}

// messageReasoning are the known formats in which reasoning is a message of its own, and ends as any message does.
var messageReasoning = []*batonv1.ReasoningForm{
	harmony,
	{Open: "to=self<|message|>", Close: "<|eom|>"},
	{Open: "<|content_thinking|>", Close: "<|end_message|>"},
	{Open: "<|begin|>assistant<|think|>", Close: "<|end|>"},
}

var probeThinker = &batonv1.ChatMessage{Role: "assistant", Content: probeAnswer, Reasoning: probeReasoning}

// detectReasoning returns the first known format whose marker occurs in a template's source or in what it renders, or nil.
func (p *prober) detectReasoning(source string) *batonv1.ReasoningForm {
	text := source + p.afterQuestion() + p.afterQuestion(probeThinker)
	for _, format := range messageReasoning {
		if strings.Contains(text, format.GetOpen()) {
			// Solar is recognized by a marker with the turn's opening, which the generation prompt has and the model does not repeat.
			return &batonv1.ReasoningForm{Open: strings.TrimPrefix(format.GetOpen(), "<|begin|>assistant"), Close: format.GetClose()}
		}
	}
	for _, format := range pairedReasoning {
		if strings.Contains(text, format.GetOpen()) || strings.Contains(text, format.GetClose()) {
			return format
		}
	}
	return nil
}

// endsAnyMessage reports whether a format's closing marker also ends messages that are not reasoning.
func endsAnyMessage(format *batonv1.ReasoningForm) bool {
	return slices.ContainsFunc(messageReasoning, func(known *batonv1.ReasoningForm) bool { return known.GetClose() == format.GetClose() })
}

// markerPattern matches a tag with the words that are attached to it, such as "<|start|>assistant".
var markerPattern = regexp.MustCompile(`[^<\s]*<[^<>]+>[^<\s]*`)

// detectMarkers returns the markers that a template puts around an answer's content. Most templates have none.
func (p *prober) detectMarkers() (markers []string) {
	if proto.Equal(p.reasoning, harmony) {
		return harmonyMarkers
	}
	for _, reply := range []*batonv1.ChatMessage{probeAssistant, probeThinker} {
		before, after, found := strings.Cut(p.generated(reply), probeAnswer)
		opening := markerPattern.FindAllString(before, -1)
		if found && opening != nil && !strings.Contains(before, probeReasoning) {
			markers = slices.Concat(markers, opening, markerPattern.FindAllString(after, -1))
		}
	}
	slices.Sort(markers)
	return slices.Compact(markers)
}

// reasoningKeys are the fields of a message from which templates read its reasoning, the most common first.
var reasoningKeys = []string{"reasoning_content", "thinking", "reasoning", "tool_plan"}

// detectReasoningKey sets how a template is given an assistant's reasoning.
func detectReasoningKey(t *template) {
	p := &prober{template: t}
	caller := probeCalls(probeArguments)
	caller.Reasoning = probeReasoning
	result := probeResultOf(caller.GetToolCalls()[0])
	found := reasoningKeys[0]
	for _, key := range reasoningKeys {
		t.reasoningKey = key
		if strings.Contains(p.render(caller, result)+p.render(probeThinker), probeReasoning) {
			found = key
			break
		}
	}
	t.reasoningKey = found
	t.needsReasoning = p.render(probeAssistant) == "" && p.render(probeThinker) != ""
}

// reasoningSwitches are the variables by which templates turn reasoning on and off.
var reasoningSwitches = []string{"enable_thinking", "thinking"}

// detectReasoningSwitch returns the variable that changes a template's prompt, or "" if none does.
func (p *prober) detectReasoningSwitch() string {
	for _, name := range reasoningSwitches {
		render := func(value string) string {
			variables, _ := jsontree.Parse(`{"` + name + `": ` + value + "}")
			text, _ := p.template.render(conversation{messages: []*batonv1.ChatMessage{probeUser}, variables: variables})
			return text
		}
		on, off := render("true"), render("false")
		if on != off && on != "" && off != "" {
			return name
		}
	}
	return ""
}
