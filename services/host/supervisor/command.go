package supervisor

import (
	"errors"
	"strings"
)

// SplitCommand splits a command line into words by a shell's rules of quoting, but expands nothing.
// Single quotes keep all that they enclose. Elsewhere, also within double quotes, a backslash keeps the next character.
// A # at the start of a word begins a comment, which lasts to the end of the line.
func SplitCommand(line string) ([]string, error) {
	var words []string
	var word strings.Builder
	var quote rune // the quote that is open, or 0
	var inWord, escaped, inComment bool
	for _, c := range line {
		switch {
		case inComment:
			inComment = c != '\n'
		case escaped:
			word.WriteRune(c)
			escaped = false
		case c == '\\' && quote != '\'':
			inWord = true
			escaped = true
		case quote != 0 && c == quote:
			quote = 0
		case quote != 0:
			word.WriteRune(c)
		case c == '\'' || c == '"':
			inWord = true
			quote = c
		case c == '#' && !inWord:
			inComment = true
		case !strings.ContainsRune(" \t\r\n", c):
			inWord = true
			word.WriteRune(c)
		case inWord:
			words = append(words, word.String())
			word.Reset()
			inWord = false
		}
	}
	if quote != 0 || escaped {
		return nil, errors.New("the command ends within quotes or with a backslash")
	}
	if inWord {
		words = append(words, word.String())
	}
	return words, nil
}
