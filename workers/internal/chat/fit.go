package chat

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// fitter is the repairs that one template needs, in their order.
type fitter []repair

func (f fitter) fit(h history) history {
	for _, r := range f {
		h = r.apply(h)
	}
	return h
}

// newFitter tries each repair's probes on a template. rendersWhole reports whether the template renders all the texts of a history.
// Without withCalls, the template is never given calls or results, and so the probes that have them are left out.
func newFitter(withCalls bool, rendersWhole func(h history, texts []string) bool) (f fitter) {
	// A probe is fitted by the later repairs, as a real history would be, so that it tests only what its own repair is for.
	for _, r := range slices.Backward(repairs) {
		fails := func(letters string) bool {
			if !withCalls && strings.ContainsAny(letters, "cCplxt") {
				return false
			}
			h, texts := probeHistory(letters)
			return !rendersWhole(f.fit(h), texts)
		}
		if slices.ContainsFunc(r.probes, fails) {
			f = slices.Insert(f, 0, r)
		}
	}
	return f
}

// probeHistory returns a history with a message for each letter, and the texts that its prompt must have.
//
//	s u a  the system, the user, the assistant     E e  the user and the assistant, without content
//	c      a call                                  C    a call after content
//	p      two parallel calls                      l    a call with an id as long as OpenAI's
//	x      a call that was cut short               t    the result of the next call, or of none
func probeHistory(letters string) (h history, texts []string) {
	newText := func() string {
		texts = append(texts, fmt.Sprintf("PROBE%dTEXT", len(texts)))
		return texts[len(texts)-1]
	}
	var unanswered []*batonv1.ToolCall
	addCall := func(m *batonv1.ChatMessage) *batonv1.ToolCall {
		call := &batonv1.ToolCall{Id: fmt.Sprintf("call%05d", len(texts)), Name: firstTool, Arguments: `{"PROBEKEY": "` + newText() + `"}`}
		m.ToolCalls = append(m.ToolCalls, call)
		unanswered = m.GetToolCalls()
		return call
	}
	for _, letter := range letters {
		m := &batonv1.ChatMessage{Role: "assistant"}
		switch letter {
		case 's':
			m = &batonv1.ChatMessage{Role: "system", Content: newText()}
		case 'u':
			m = userMessage(newText())
		case 'E':
			m = userMessage("")
		case 'a':
			m.Content = newText()
		case 'c':
			addCall(m)
		case 'C':
			m.Content = newText()
			addCall(m)
		case 'p':
			addCall(m)
			addCall(m)
		case 'l':
			addCall(m).Id += "_0123456789abcdefghijklmn"
		case 'x':
			call := addCall(m)
			call.Arguments = strings.TrimSuffix(call.GetArguments(), `"}`)
		case 't':
			m = &batonv1.ChatMessage{Role: "tool", ToolCallId: "callstray", Content: newText()}
			if len(unanswered) > 0 {
				m.ToolCallId = unanswered[0].GetId()
				m.Name = firstTool
				unanswered = unanswered[1:]
			}
		}
		h = append(h, m)
	}
	return h, texts
}

func containsAll(text string, parts []string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

// firstWord matches the start of a text's first word, which no template's trimming or escaping changes.
var firstWord = regexp.MustCompile(`[a-zA-Z0-9]{3,32}`)

// firstWords returns the start of the first word in each message's content. It is empty if the content has none near its start.
func firstWords(h history) []string {
	const searched = 256
	words := make([]string, len(h))
	for i, m := range h {
		content := m.GetContent()
		words[i] = firstWord.FindString(content[:min(len(content), searched)])
	}
	return words
}

// firstMissing returns the index of the first word that a prompt lacks, or -1. It catches what no repair knows of.
func firstMissing(prompt string, words []string) int {
	// The words nearly always come in order, so each search starts where the last one ended.
	// A word that is out of order costs a pass over the prompt, so only a few of those are looked for.
	offset, passesLeft := 0, 8
	for i, word := range words {
		if at := strings.Index(prompt[offset:], word); at >= 0 {
			offset += at
			continue
		}
		offset = strings.Index(prompt, word)
		if offset < 0 {
			return i
		}
		passesLeft--
		if passesLeft == 0 {
			break
		}
	}
	return -1
}
