package chat

import (
	"slices"
	"strings"
	"unicode"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// reasoningForms are looked for in a template's source, by either marker.
var reasoningForms = []*batonv1.ReasoningForm{
	{Open: "<seed:think>", Close: "</seed:think>"},
	{Open: "<mm:think>", Close: "</mm:think>"},
	{Open: "[THINK]", Close: "[/THINK]"},
	{Open: "<|START_THINKING|>", Close: "<|END_THINKING|>"},
	{Open: "<|channel>thought", Close: "<channel|>"},
	{Open: "<|channel|>analysis<|message|>", Close: "<|end|><|start|>assistant<|channel|>final<|message|>"},
	{Open: "<think>", Close: "</think>"},
}

func learnReasoning(source string) *batonv1.ReasoningForm {
	for _, form := range reasoningForms {
		if strings.Contains(source, form.GetOpen()) || strings.Contains(source, form.GetClose()) {
			return form
		}
	}
	return nil
}

// What a template is given, so that what it puts around them can be seen. Some want ids of nine characters.
const (
	probeQuestion, probeAnswer, probeResult = "PROBEQUESTION", "PROBEANSWER", "PROBERESULT"
	probeDescription, probeArguments        = "PROBEDESCRIPTION", `{"PROBEKEY": "PROBEVALUE"}`
)

var (
	probeUser  = &batonv1.ChatMessage{Role: "user", Content: probeQuestion}
	probeCalls = []*batonv1.ToolCall{
		{Id: "call00001", Name: "PROBEFIRST", Arguments: probeArguments},
		{Id: "call00002", Name: "PROBESECOND", Arguments: probeArguments},
	}
)

// takesSystem reports whether the template shows a system message.
func (t *template) takesSystem() bool {
	text, err := t.render(conversation{messages: []*batonv1.ChatMessage{{Role: "system", Content: probeAnswer}, probeUser}})
	return err == nil && strings.Contains(text, probeAnswer)
}

// probe renders a question and the turns after it, with tools.
func (t *template) probe(after ...*batonv1.ChatMessage) string {
	c := conversation{messages: append([]*batonv1.ChatMessage{probeUser}, after...), closed: len(after) > 0}
	for _, call := range probeCalls {
		c.tools = append(c.tools, &batonv1.Tool{Name: call.GetName(), Description: probeDescription, Parameters: `{"type": "object",
			"properties": {"PROBEKEY": {"type": "string", "description": "text"}}, "required": ["PROBEKEY"]}`})
	}
	// A template that refuses the probe shows nothing.
	text, _ := t.render(c)
	return strings.ReplaceAll(text, string(mark), "")
}

// learnCalls finds how the template writes tool calls, which is how its model was taught to.
// It returns nil if the template has no tools, or writes arguments other than as JSON.
func (t *template) learnCalls(reasoning *batonv1.ReasoningForm, ends []string) *batonv1.CallForm {
	calling := func(count int) *batonv1.ChatMessage {
		return &batonv1.ChatMessage{Role: "assistant", ToolCalls: probeCalls[:count]}
	}
	result := &batonv1.ChatMessage{Role: "tool", Name: probeCalls[0].GetName(), ToolCallId: probeCalls[0].GetId(), Content: probeResult}
	if !strings.Contains(t.probe(), probeDescription) || !strings.Contains(t.probe(calling(1), result), probeResult) {
		return nil
	}
	turn := func(messages ...*batonv1.ChatMessage) string {
		_, after, _ := strings.Cut(t.probe(messages...), probeQuestion)
		return after
	}
	beforeText, afterText, _ := strings.Cut(turn(&batonv1.ChatMessage{Role: "assistant", Content: probeAnswer}), probeAnswer)
	before, middle, after, ok := cutCall(turn(calling(1)), probeCalls[0].GetName())
	open, follows := strings.CutPrefix(before, strings.TrimRightFunc(beforeText, unicode.IsSpace))
	if !follows {
		open, follows = strings.CutPrefix(before, strings.TrimRightFunc(turn(), unicode.IsSpace))
	}
	if !follows && reasoning != nil {
		_, open, follows = strings.Cut(before, reasoning.GetClose())
	}
	hasEnd := func(text string) bool {
		return slices.ContainsFunc(ends, func(end string) bool { return strings.Contains(text, end) })
	}
	if !ok || !follows || middle == "" || hasEnd(open+middle) {
		return nil
	}

	form := &batonv1.CallForm{Middle: middle, Close: strings.TrimSuffix(after, afterText)}
	for _, end := range ends {
		form.Close, _, _ = strings.Cut(form.GetClose(), end)
	}
	form.Close = strings.TrimRightFunc(form.GetClose(), unicode.IsSpace)
	if _, _, rest, ok := cutCall(turn(calling(2)), probeCalls[0].GetName()); ok {
		if between, _, _, ok := cutCall(rest, probeCalls[1].GetName()); ok && !hasEnd(between) {
			form.Between = between
		}
	}
	if !setTrigger(form, strings.TrimLeftFunc(open, unicode.IsSpace)) {
		return nil
	}
	return form
}

// cutCall returns what stands before a call's name, between that and its arguments, and after them.
func cutCall(text, name string) (before, middle, after string, ok bool) {
	before, rest, _ := strings.Cut(text, name)
	for _, arguments := range []string{probeArguments, strings.ReplaceAll(probeArguments, " ", "")} {
		middle, after, ok = strings.Cut(rest, arguments)
		if ok {
			break
		}
	}
	return before, middle, after, ok && !strings.Contains(middle, name)
}

// setTrigger divides what opens the calls. A tag is a sure sign anywhere; bare JSON only at the start.
func setTrigger(form *batonv1.CallForm, open string) bool {
	switch {
	case strings.HasPrefix(open, "{") || strings.HasPrefix(open, "[{"):
		form.Trigger = open
	case strings.HasPrefix(open, "<") || strings.HasPrefix(open, "["):
		form.Trigger, form.AfterText = open, true
		if end := strings.IndexAny(open, ">]"); end >= 0 {
			form.Trigger, form.Open = open[:end+1], open[end+1:]
		}
	}
	return form.GetTrigger() != ""
}
