package engine

import (
	"slices"
	"strings"
)

// Vocabulary is a model's tokenizer. It is safe for concurrent use.
type Vocabulary interface {
	Size() int
	// Tokenize tokenizes the parts as one text, except that no token spans two parts. Special tokens in the text are read as
	// such, so a caller escapes one by splitting it across two parts. BOS comes first if the model wants it.
	Tokenize(parts ...string) []int32
	// Piece returns a token's text, which need not be whole UTF-8 characters. It is empty for a control token.
	Piece(token int32) []byte
	// IsEnd reports whether a token ends generation, as EOS and end-of-turn tokens do.
	IsEnd(token int32) bool
	// Specials returns the special tokens in the order of their ids.
	Specials() []Special
	ChatFormat() ChatFormat
}

// Special is a token that the tokenizer produces wherever its text occurs, before it splits the rest.
type Special struct {
	ID   int32
	Text string
	// Control is set for a token that is left out of generated text, such as <|im_end|>. Other special tokens were added to
	// the vocabulary as ordinary text.
	Control bool
}

// ChatFormat is a model's Jinja chat template, and the values of the template's variables bos_token and eos_token.
type ChatFormat struct {
	Template, BOS, EOS string
	// ToolTemplate is set if the model has another template for chats with tools.
	ToolTemplate string
	// Infill is empty unless the model can fill in the middle.
	Infill Infill
}

// Infill has the texts of the special tokens for fill-in-the-middle. Each comes before the part of the text that it is named for.
type Infill struct{ Prefix, Suffix, Middle string }

// SpecialIndex finds the texts of special tokens in a string.
type SpecialIndex struct {
	// sorted has no text that is a prefix of another, so a binary search finds the only one that can match.
	sorted []string
	// isFirstByte lets most positions skip the search.
	isFirstByte [256]bool
}

// NewSpecialIndex indexes the tokens' texts.
func NewSpecialIndex(specials []Special) SpecialIndex {
	texts := make([]string, len(specials))
	for i, special := range specials {
		texts[i] = special.Text
	}
	slices.Sort(texts)
	var index SpecialIndex
	for _, text := range texts {
		if text != "" && index.PrefixLen(text) == 0 {
			index.sorted = append(index.sorted, text)
			index.isFirstByte[text[0]] = true
		}
	}
	return index
}

// PrefixLen returns the length in bytes of the shortest special token that text begins with, or 0 if there is none.
func (x *SpecialIndex) PrefixLen(text string) int {
	if text == "" || !x.isFirstByte[text[0]] {
		return 0
	}
	i, found := slices.BinarySearch(x.sorted, text)
	switch {
	case found:
		return len(text)
	case i > 0 && strings.HasPrefix(text, x.sorted[i-1]):
		return len(x.sorted[i-1])
	default:
		return 0
	}
}
