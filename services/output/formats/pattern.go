package formats

import (
	"strings"

	g "github.com/baton/baton/services/output/grammar"
)

// AnyWord stands, in the texts of a format, for a word that the model chooses, such as a call's id. It is a Unicode noncharacter.
const AnyWord = "\ufdd1"

// wordCharacters are those of AnyWord and of a tool's name.
const wordCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.:-"

const maxWordLength = 128

var anyWord = g.Repeat(g.Texts(strings.Split(wordCharacters, "")...), 1, maxWordLength)

// patternRule matches a text of a format, with a word in place of each AnyWord.
func patternRule(pattern string) *g.Rule {
	var items []*g.Rule
	for i, literal := range strings.Split(pattern, AnyWord) {
		if i > 0 {
			items = append(items, anyWord)
		}
		items = append(items, g.Text(literal))
	}
	return g.Seq(items...)
}

// patternsRule matches any one of the patterns.
func patternsRule(patterns ...string) *g.Rule {
	options := make([]*g.Rule, len(patterns))
	for i, pattern := range patterns {
		options[i] = patternRule(pattern)
	}
	return g.Alt(options...)
}

// verdict says whether a text that may still grow begins with a pattern.
type verdict int

const (
	mismatch verdict = iota
	tooEarly
	match
)

// matchStart compares the start of a text with a pattern. With a match, it also returns the text that follows.
func matchStart(text, pattern string) (rest string, v verdict) {
	for {
		literal, after, hasWord := strings.Cut(pattern, AnyWord)
		rest, found := strings.CutPrefix(text, literal)
		switch {
		case !found && strings.HasPrefix(literal, text):
			return "", tooEarly
		case !found:
			return "", mismatch
		case !hasWord:
			return rest, match
		}
		text = strings.TrimLeft(rest, wordCharacters)
		pattern = after
		if text == "" {
			return "", tooEarly
		}
	}
}

// firstLiteral returns a pattern's text before its first AnyWord.
func firstLiteral(pattern string) string {
	literal, _, _ := strings.Cut(pattern, AnyWord)
	return literal
}

// lastLiteral returns a pattern's text after its last AnyWord.
func lastLiteral(pattern string) string {
	literals := strings.Split(pattern, AnyWord)
	return literals[len(literals)-1]
}

// CommonPrefix returns the whole characters with which both texts begin.
func CommonPrefix(a, b string) string {
	for i, r := range a {
		if !strings.HasPrefix(b[i:], string(r)) {
			return a[:i]
		}
	}
	return a
}
