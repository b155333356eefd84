package chat

import (
	"slices"
	"strings"
	"unicode"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// reasoningFormats are the known markers of reasoning, in the order in which they are tried.
var reasoningFormats = []*batonv1.ReasoningForm{
	{Open: "<seed:think>", Close: "</seed:think>"},
	{Open: "<mm:think>", Close: "</mm:think>"},
	{Open: "[THINK]", Close: "[/THINK]"},
	{Open: "<|START_THINKING|>", Close: "<|END_THINKING|>"},
	{Open: "<|channel>thought", Close: "<channel|>"},
	{Open: "<|channel|>analysis<|message|>", Close: "<|end|><|start|>assistant<|channel|>final<|message|>"},
	{Open: "<think>", Close: "</think>"},
}

// detectReasoning returns the first format of which either marker occurs in a template's source, or nil.
func detectReasoning(source string) *batonv1.ReasoningForm {
	for _, format := range reasoningFormats {
		if strings.Contains(source, format.GetOpen()) || strings.Contains(source, format.GetClose()) {
			return format
		}
	}
	return nil
}

// A template's other features are detected by rendering probe conversations. Their strings occur in no template, so the
// text that the template puts around them can be cut out of the result.
const (
	probeQuestion    = "PROBEQUESTION"
	probeAnswer      = "PROBEANSWER"
	probeResult      = "PROBERESULT"
	probeDescription = "PROBEDESCRIPTION"
	probeArguments   = `{"PROBEKEY": "PROBEVALUE"}`
	probeSchema      = `{"type": "object", "properties": {"PROBEKEY": {"type": "string", "description": "text"}}, "required": ["PROBEKEY"]}`
)

var (
	probeUser      = &batonv1.ChatMessage{Role: "user", Content: probeQuestion}
	probeAssistant = &batonv1.ChatMessage{Role: "assistant", Content: probeAnswer}
	// Some templates insist on call ids of nine characters.
	probeCalls = []*batonv1.ToolCall{
		{Id: "call00001", Name: "PROBEFIRST", Arguments: probeArguments},
		{Id: "call00002", Name: "PROBESECOND", Arguments: probeArguments},
	}
	probeOneCall  = &batonv1.ChatMessage{Role: "assistant", ToolCalls: probeCalls[:1]}
	probeTwoCalls = &batonv1.ChatMessage{Role: "assistant", ToolCalls: probeCalls}
)

// detectSystemRole reports whether a template renders system messages.
func detectSystemRole(t *template) bool {
	text, err := t.render(conversation{messages: []*batonv1.ChatMessage{{Role: "system", Content: probeAnswer}, probeUser}})
	return err == nil && strings.Contains(text, probeAnswer)
}

// renderProbe renders the probe's tools and question, and then the replies. Without replies it ends with the generation
// prompt. It returns "" if the template refuses the conversation.
func renderProbe(t *template, replies ...*batonv1.ChatMessage) string {
	c := conversation{messages: append([]*batonv1.ChatMessage{probeUser}, replies...), noGenerationPrompt: len(replies) > 0}
	for _, call := range probeCalls {
		c.tools = append(c.tools, &batonv1.Tool{Name: call.GetName(), Description: probeDescription, Parameters: probeSchema})
	}
	text, _ := t.render(c)
	return removeSentinels(text)
}

// renderAfterQuestion returns the part of renderProbe's result that follows the question.
func renderAfterQuestion(t *template, replies ...*batonv1.ChatMessage) string {
	_, after, _ := strings.Cut(renderProbe(t, replies...), probeQuestion)
	return after
}

// supportsTools reports whether a template renders both tool definitions and tool results.
func supportsTools(t *template) bool {
	call := probeCalls[0]
	result := &batonv1.ChatMessage{Role: "tool", Name: call.GetName(), ToolCallId: call.GetId(), Content: probeResult}
	return strings.Contains(renderProbe(t), probeDescription) && strings.Contains(renderProbe(t, probeOneCall, result), probeResult)
}

// detectCalls returns the format in which a template writes tool calls, which is the format that its model was trained to
// generate. endTokens are the texts of the tokens that end generation.
//
// It returns nil if the template does not support tools, or has a format that a CallForm cannot describe, such as one whose
// arguments are not JSON.
func detectCalls(t *template, reasoning *batonv1.ReasoningForm, endTokens []string) *batonv1.CallForm {
	if !supportsTools(t) {
		return nil
	}
	// The model could never generate text that has an end token in the middle.
	hasEndToken := func(text string) bool {
		return slices.ContainsFunc(endTokens, func(end string) bool { return strings.Contains(text, end) })
	}
	// A turn with a call is compared with a turn with plain text. What both have belongs to the turn, not to the call.
	turnStart, turnEnd, _ := strings.Cut(renderAfterQuestion(t, probeAssistant), probeAnswer)
	beforeName, middle, afterArguments, hasCall := cutCall(renderAfterQuestion(t, probeOneCall), probeCalls[0].GetName())
	opening, hasOpening := strings.CutPrefix(beforeName, trimTrailingSpace(turnStart))
	if !hasOpening {
		generationPrompt := renderAfterQuestion(t)
		opening, hasOpening = strings.CutPrefix(beforeName, trimTrailingSpace(generationPrompt))
	}
	if !hasOpening && reasoning != nil {
		_, opening, hasOpening = strings.Cut(beforeName, reasoning.GetClose())
	}
	if !hasCall || !hasOpening || middle == "" || hasEndToken(opening+middle) {
		return nil
	}

	format := splitOpening(strings.TrimLeftFunc(opening, unicode.IsSpace))
	if format == nil {
		return nil
	}
	format.Middle = middle
	closing := strings.TrimSuffix(afterArguments, turnEnd)
	for _, end := range endTokens {
		closing, _, _ = strings.Cut(closing, end)
	}
	format.Close = trimTrailingSpace(closing)
	if between := textBetweenCalls(t); !hasEndToken(between) {
		format.Between = between
	}
	return format
}

// textBetweenCalls returns what a template writes between one call's arguments and the next call's name.
// It returns "" if the template cannot write two calls.
func textBetweenCalls(t *template) string {
	_, _, afterFirst, hasFirst := cutCall(renderAfterQuestion(t, probeTwoCalls), probeCalls[0].GetName())
	between, _, _, hasSecond := cutCall(afterFirst, probeCalls[1].GetName())
	if !hasFirst || !hasSecond {
		return ""
	}
	return between
}

// cutCall finds the probe call with a name in text. It returns the text before the name, the text between the name and the
// arguments, and the text after the arguments. It fails if the arguments are not JSON, or if the name is written twice.
func cutCall(text, name string) (before, middle, after string, ok bool) {
	before, rest, _ := strings.Cut(text, name)
	middle, after, ok = strings.Cut(rest, probeArguments)
	if !ok {
		compactArguments := strings.ReplaceAll(probeArguments, " ", "")
		middle, after, ok = strings.Cut(rest, compactArguments)
	}
	return before, middle, after, ok && !strings.Contains(middle, name)
}

// splitOpening returns a format with the fields that follow from the text before the first tool's name: Trigger, Open and
// AfterText. It returns nil if that text has nothing by which a call could be recognized.
func splitOpening(opening string) *batonv1.CallForm {
	switch {
	case strings.HasPrefix(opening, "{") || strings.HasPrefix(opening, "[{"):
		// Bare JSON can also occur in ordinary text, so it counts as a call only at the start.
		return &batonv1.CallForm{Trigger: opening}
	case strings.HasPrefix(opening, "<") || strings.HasPrefix(opening, "["):
		// A tag is a sure sign of a call wherever it occurs.
		tagLen := len(opening)
		if end := strings.IndexAny(opening, ">]"); end >= 0 {
			tagLen = end + 1
		}
		return &batonv1.CallForm{Trigger: opening[:tagLen], Open: opening[tagLen:], AfterText: true}
	default:
		return nil
	}
}

func trimTrailingSpace(text string) string { return strings.TrimRightFunc(text, unicode.IsSpace) }
