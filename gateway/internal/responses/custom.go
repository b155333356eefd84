package responses

import (
	"encoding/json"
	"regexp"
	"strings"
)

// inputDecoder takes a custom tool's input out of the arguments of the function that stands for the tool, as those stream.
// The arguments are {"input": "..."}.
type inputDecoder struct {
	// pending has the arguments that are not decoded yet.
	pending string
	begun   bool
}

// character matches one character of a JSON string, or its escape.
const character = `(?:[^"\\]|\\[^u]|\\u\w{4})`

var (
	inputStart = regexp.MustCompile(`"input"\s*:\s*"`)
	// wholeCharacters matches the start of a JSON string's content, up to its closing quote or an incomplete escape.
	wholeCharacters = regexp.MustCompile(`^` + character + `*`)
	// endsInHalfPair matches such content if it ends with a high surrogate. Its group has what comes before that.
	endsInHalfPair = regexp.MustCompile(`^(` + character + `*)\\u[dD][89abAB]\w\w$`)
)

// add returns the text that a piece of the arguments completes.
func (d *inputDecoder) add(piece string) (text string) {
	d.pending += piece
	if !d.begun {
		start := inputStart.FindStringIndex(d.pending)
		if start == nil {
			return ""
		}
		d.begun = true
		d.pending = d.pending[start[1]:]
	}
	escaped := wholeCharacters.FindString(d.pending)
	// The first half of a surrogate pair waits for the second.
	if last := endsInHalfPair.FindStringSubmatch(escaped); last != nil && !strings.HasPrefix(d.pending[len(escaped):], `"`) {
		escaped = last[1]
	}
	d.pending = d.pending[len(escaped):]
	if err := json.Unmarshal([]byte(`"`+escaped+`"`), &text); err != nil {
		// Only a fallback endpoint can send text that is not JSON, and the client then gets it as it came.
		return escaped
	}
	return text
}
