package chat

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/baton/baton/workers/engine"
)

const (
	// sentinel follows each character of a client's text that could begin a special token. It is a Unicode noncharacter,
	// which the standard reserves for a program's internal use.
	sentinel = '\ufdd0'
	// maxSplits bounds the calls to the tokenizer for one prompt.
	maxSplits = 16 << 10
)

// escaper keeps a client's text from being tokenized as the special tokens that structure a chat, such as <|im_end|>.
// Otherwise a user could end their own turn and forge a system message.
//
// It works in two steps around the template. escape puts a sentinel after each character of the client's text that could
// begin such a token. split then removes the sentinels from the rendered prompt, and splits the prompt wherever one lay
// inside a token's text. No token spans two parts, so the model sees the client's exact text as ordinary tokens.
//
// Escaping only whole tokens would not be enough, because a template can assemble one by joining two strings or by removing
// something from the middle of a string.
type escaper struct {
	structural engine.SpecialIndex
	// firstRunes are the punctuation and symbols with which structural tokens begin.
	firstRunes map[rune]bool
}

func newEscaper(specials []engine.Special, templateSource string) *escaper {
	var structural []engine.Special
	firstRunes := map[rune]bool{}
	for _, special := range specials {
		if !isStructural(special, templateSource) {
			continue
		}
		structural = append(structural, special)
		// Letters are left out: a sentinel after each would break the template's comparisons, such as role == "user".
		first, _ := utf8.DecodeRuneInString(special.Text)
		if unicode.IsPunct(first) || unicode.IsSymbol(first) {
			firstRunes[first] = true
		}
	}
	return &escaper{structural: engine.NewSpecialIndex(structural), firstRunes: firstRunes}
}

// isStructural reports whether a special token can structure a chat. The other special tokens, such as HTML tags and runs
// of spaces, are ordinary text to the model.
func isStructural(special engine.Special, templateSource string) bool {
	if special.Control {
		return true
	}
	isTag := strings.HasPrefix(special.Text, "<") || strings.HasPrefix(special.Text, "[")
	return isTag && (strings.Contains(templateSource, special.Text) || hasBar(special.Text))
}

// hasBar reports whether a tag has a vertical bar, as <|user|> and DeepSeek's <｜User｜> do and HTML tags do not.
func hasBar(tag string) bool { return strings.ContainsAny(tag, "|｜") }

// escape prepares a client's text for the template.
func (e *escaper) escape(text string) string {
	var escaped strings.Builder
	for i, r := range text {
		tokenLen := e.structural.PrefixLen(text[i:])
		// A token of one character cannot be split, so it is replaced, as is a sentinel that the client sent.
		if r == sentinel || tokenLen == utf8.RuneLen(r) {
			r = unicode.ReplacementChar
		}
		escaped.WriteRune(r)
		if e.firstRunes[r] || tokenLen > 0 {
			escaped.WriteRune(sentinel)
		}
	}
	return escaped.String()
}

// split removes the sentinels from a rendered prompt, and splits it at each one that lay inside a structural token's text.
func (e *escaper) split(rendered string) (parts []string, err error) {
	text := removeSentinels(rendered)
	partStart, offset := 0, 0
	for run := range strings.SplitSeq(rendered, string(sentinel)) {
		// offset is where in text the sentinel after this run was.
		offset += len(run)
		_, runeLen := utf8.DecodeLastRuneInString(run)
		insideToken := runeLen > 0 && offset < len(text) && e.structural.PrefixLen(text[offset-runeLen:]) > runeLen
		if insideToken {
			parts = append(parts, text[partStart:offset])
			partStart = offset
		}
		if len(parts) > maxSplits {
			return nil, fmt.Errorf("they spell more than %d control tokens", maxSplits)
		}
	}
	return append(parts, text[partStart:]), nil
}

func removeSentinels(text string) string { return strings.ReplaceAll(text, string(sentinel), "") }
