package engine

import (
	"slices"
	"strings"
)

// Vocabulary is safe for concurrent use.
type Vocabulary interface {
	Size() int
	// Tokenize reads the parts as one text, special tokens too, except that no token spans
	// two parts. It puts the start token first if the model wants one.
	Tokenize(parts ...string) []int32
	// Piece is empty for a control token.
	Piece(token int32) []byte
	IsEnd(token int32) bool
	// Specials are in the order of their ids.
	Specials() []Special
	ChatFormat() ChatFormat
}

// Special is a token that is read wherever a text spells it.
type Special struct {
	ID      int32
	Text    string
	Control bool
}

// ChatFormat is a model's Jinja template and the tokens that it may name.
type ChatFormat struct {
	Template, BOS, EOS string
}

// Spellings finds special tokens in text.
type Spellings struct {
	// None of these begins with another, so a binary search finds the only one that can match.
	sorted []string
	first  [256]bool
}

// SpellingsOf indexes the tokens' texts.
func SpellingsOf(specials []Special) (s Spellings) {
	texts := make([]string, len(specials))
	for i, special := range specials {
		texts[i] = special.Text
	}
	slices.Sort(texts)
	for _, text := range texts {
		if text != "" && s.At(text) == 0 {
			s.sorted, s.first[text[0]] = append(s.sorted, text), true
		}
	}
	return s
}

// At returns the length of the shortest spelling that text begins with, or 0.
func (s *Spellings) At(text string) int {
	if text == "" || !s.first[text[0]] {
		return 0
	}
	i, found := slices.BinarySearch(s.sorted, text)
	switch {
	case found:
		return len(text)
	case i > 0 && strings.HasPrefix(text, s.sorted[i-1]):
		return len(s.sorted[i-1])
	default:
		return 0
	}
}
