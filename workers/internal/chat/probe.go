package chat

import (
	"slices"
	"strings"
	"unicode"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// A template's features are detected by rendering probe conversations. Their strings occur in no template, so the
// text that the template puts around them can be cut out of the result.
const (
	probeQuestion    = "PROBEQUESTION"
	probeAnswer      = "PROBEANSWER"
	probeReasoning   = "PROBEREASONING"
	probeResult      = "PROBERESULT"
	probeDescription = "PROBEDESCRIPTION"
	firstTool        = "PROBEFIRST"
	secondTool       = "PROBESECOND"
	probeKey         = "PROBEKEY"
	probeValue       = "PROBEVALUE"
	probeArguments   = `{"PROBEKEY": "PROBEVALUE"}`
	probeSchema      = `{"type": "object", "properties": {"PROBEKEY": {"type": "string", "description": "text"}}, "required": ["PROBEKEY"]}`
)

var (
	probeUser      = &batonv1.ChatMessage{Role: "user", Content: probeQuestion}
	probeAssistant = &batonv1.ChatMessage{Role: "assistant", Content: probeAnswer}
	probeTools     = []*batonv1.Tool{
		{Name: firstTool, Description: probeDescription, Parameters: probeSchema},
		{Name: secondTool, Description: probeDescription, Parameters: probeSchema},
	}
	// Some templates insist on call ids of nine characters.
	probeIDs = []string{"callfirst", "callother"}
)

// probeCalls returns an assistant's message that calls the first probe tool, and with a second argument also the second.
func probeCalls(arguments ...string) *batonv1.ChatMessage {
	m := &batonv1.ChatMessage{Role: "assistant"}
	for i, text := range arguments {
		m.ToolCalls = append(m.ToolCalls, &batonv1.ToolCall{Id: probeIDs[i], Name: probeTools[i].GetName(), Arguments: text})
	}
	return m
}

func probeResultOf(call *batonv1.ToolCall) *batonv1.ChatMessage {
	return &batonv1.ChatMessage{Role: "tool", Name: call.GetName(), ToolCallId: call.GetId(), Content: probeResult}
}

// prober finds out what a template's model was trained to generate, from how the template writes an assistant's turn.
type prober struct {
	template chatTemplate
	// endTokens are the texts of the tokens that end generation.
	endTokens []string
	// reasoning and markers are detected first, and then help to find the tool calls.
	reasoning *batonv1.ReasoningForm
	markers   []string
}

// render renders the probe's tools and question, and then the replies. Without replies it ends with the generation
// prompt. It returns "" if the template refuses the conversation.
func (p *prober) render(replies ...*batonv1.ChatMessage) string {
	messages := append([]*batonv1.ChatMessage{probeUser}, replies...)
	text, _ := p.template.render(conversation{messages: messages, tools: probeTools, noGenerationPrompt: len(replies) > 0})
	return removeSentinels(text)
}

// afterQuestion returns the part of render's result that follows the question.
func (p *prober) afterQuestion(replies ...*batonv1.ChatMessage) string {
	_, after, _ := strings.Cut(p.render(replies...), probeQuestion)
	return after
}

// generated returns the text that the model would generate for a reply, from the end of its reasoning to the token that ends it.
func (p *prober) generated(reply *batonv1.ChatMessage) string {
	turn := p.afterQuestion(reply)
	shared := formats.CommonPrefix(turn, p.afterQuestion())
	// The turn and the generation prompt can part in the middle of a tag, as with <think> and <tool_call>.
	if tagStart := strings.LastIndex(shared, "<"); tagStart > strings.LastIndex(shared, ">") {
		shared = shared[:tagStart]
	}
	turn = turn[len(shared):]
	if p.reasoning != nil {
		turn = p.withoutReasoning(turn)
	}
	for _, end := range p.endTokens {
		turn, _, _ = strings.Cut(turn, end)
	}
	// A template may write instructions after the last turn, and no end token between a call and those.
	return strings.TrimSuffix(turn, p.epilogue())
}

// epilogue returns the text that follows the end token of an assistant's last turn, if it is more than white space.
func (p *prober) epilogue() string {
	_, afterAnswer, _ := strings.Cut(p.render(probeAssistant), probeAnswer)
	for _, end := range p.endTokens {
		if rest, found := strings.CutPrefix(afterAnswer, end); found && strings.TrimSpace(rest) != "" {
			for _, end := range p.endTokens {
				rest, _, _ = strings.Cut(rest, end)
			}
			return rest
		}
	}
	return ""
}

// withoutReasoning removes the reasoning from the start of a turn. A template may write its markers even if there is none.
func (p *prober) withoutReasoning(turn string) string {
	before, after, found := strings.Cut(turn, p.reasoning.GetClose())
	// In some formats the same marker also ends a message that is not reasoning.
	endsOther := slices.ContainsFunc([]string{probeAnswer, firstTool}, func(text string) bool { return strings.Contains(before, text) })
	if found && !endsOther {
		return after
	}
	return turn
}

func trimTrailingSpace(text string) string { return strings.TrimRightFunc(text, unicode.IsSpace) }
