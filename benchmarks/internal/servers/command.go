package servers

import "strings"

// SplitCommand splits a command line into words. Quotes keep spaces in a word, a backslash outside single quotes takes the next
// character literally, and a # at the start of a word begins a comment. Unlike a shell, it expands nothing.
// It reports false if the line has no words, or ends inside quotes or in a backslash.
func SplitCommand(line string) (words []string, ok bool) {
	var word strings.Builder
	var inWord, escaped, inComment bool
	var openQuote rune
	// The added line feed ends the last word.
	for _, r := range line + "\n" {
		switch {
		case inComment:
			inComment = r != '\n'
		case escaped:
			word.WriteRune(r)
			escaped = false
		case r == '\\' && openQuote != '\'':
			escaped = true
			inWord = true
		case openQuote != 0 && r == openQuote:
			openQuote = 0
		case openQuote != 0:
			word.WriteRune(r)
		case r == '"' || r == '\'':
			openQuote = r
			inWord = true
		case r == '#' && !inWord:
			inComment = true
		case !strings.ContainsRune(" \t\r\n", r):
			word.WriteRune(r)
			inWord = true
		case inWord:
			words = append(words, word.String())
			word.Reset()
			inWord = false
		}
	}
	return words, len(words) > 0 && !inWord
}
