package chat

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/baton/baton/workers/engine"
)

const (
	// mark is a noncharacter, which Unicode leaves to programs for their own use.
	mark = '\ufdd0'
	// mostCuts bounds the calls to the tokenizer.
	mostCuts = 16 << 10
)

// fence keeps a client's text from being read as the tokens that frame a turn.
//
// On its way into the template, each character that could begin such a token gets a mark. Marking only
// whole tokens would not do: a template may join two strings, or take something out of one.
type fence struct {
	spellings engine.SpecialIndex
	openers   map[rune]bool
}

func newFence(specials []engine.Special, template string) *fence {
	// The others are ordinary text to the model, such as HTML tags and runs of spaces.
	framing := slices.DeleteFunc(slices.Clone(specials), func(s engine.Special) bool {
		tag := strings.HasPrefix(s.Text, "<") || strings.HasPrefix(s.Text, "[")
		return !s.Control && (!tag || !strings.Contains(template, s.Text) && !strings.ContainsAny(s.Text, "|｜"))
	})
	f := &fence{spellings: engine.NewSpecialIndex(framing), openers: map[rune]bool{}}
	for _, special := range framing {
		// Marking every letter would spoil the words that a template compares.
		if r, _ := utf8.DecodeRuneInString(special.Text); unicode.IsPunct(r) || unicode.IsSymbol(r) {
			f.openers[r] = true
		}
	}
	return f
}

func (f *fence) mark(text string) string {
	var marked strings.Builder
	for i, r := range text {
		// A token of one character could not be cut.
		spelled := f.spellings.PrefixLen(text[i:])
		if r == mark || spelled == utf8.RuneLen(r) {
			r = unicode.ReplacementChar
		}
		marked.WriteRune(r)
		if f.openers[r] || spelled > 0 {
			marked.WriteRune(mark)
		}
	}
	return marked.String()
}

// cut takes the marks out of a rendered prompt, and cuts it at each one that lies within a token's spelling.
func (f *fence) cut(rendered string) (parts []string, err error) {
	text := strings.ReplaceAll(rendered, string(mark), "")
	start, at := 0, 0
	for run := range strings.SplitSeq(rendered, string(mark)) {
		at += len(run)
		if _, size := utf8.DecodeLastRuneInString(run); at < len(text) && f.spellings.PrefixLen(text[at-size:]) > size && size > 0 {
			parts, start = append(parts, text[start:at]), at
		}
		if len(parts) > mostCuts {
			return nil, fmt.Errorf("they spell more than %d control tokens", mostCuts)
		}
	}
	return append(parts, text[start:]), nil
}
