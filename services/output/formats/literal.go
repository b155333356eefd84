package formats

import (
	"cmp"
	"strings"
	"unicode/utf8"

	"github.com/baton/baton/services/output/jsontree"
)

// literalReader emits one value as JSON. The value is JSON already, which passes unchanged, or a Python literal,
// or in the notation of a CallForm's string_quote.
type literalReader struct {
	*scanner
	stringQuote string
	then        state
	// open has the opening bracket of each container that has not ended.
	open []byte
	// atKey is set where an object's key is due.
	atKey bool
}

// readLiteral returns a state that reads one value, and then switches to then.
func readLiteral(s *scanner, stringQuote string, then state) state {
	r := &literalReader{scanner: s, stringQuote: stringQuote, then: then}
	return r.betweenTokens
}

func (r *literalReader) betweenTokens() bool {
	if r.stringQuote == "" {
		return r.token()
	}
	return r.choose(r.token, branch{r.stringQuote, r.rawString(r.stringQuote, r.afterValue)})
}

var jsonWords = map[string]string{"True": "true", "False": "false", "None": "null"}

// scalarCharacters are those of numbers, booleans and null.
const scalarCharacters = "abcdefghijklmnopqrstuvwxyzEFNT0123456789+-."

func (r *literalReader) token() bool {
	if r.pending == "" {
		return false
	}
	first, size := utf8.DecodeRuneInString(r.pending)
	afterScalar := strings.TrimLeft(r.pending, scalarCharacters)
	switch {
	case r.atKey && r.stringQuote != "" && !strings.ContainsRune("}"+whitespace, first):
		return r.bareKey()
	case first == '"' || first == '\'':
		r.emit(Arguments, `"`)
		return r.switchTo(r.inString(byte(first)), r.pending[size:])
	case len(afterScalar) == len(r.pending):
		return r.punctuation(r.pending[:size])
	case afterScalar == "" && !r.last:
		return false
	default:
		scalar := r.pending[:len(r.pending)-len(afterScalar)]
		r.emit(Arguments, cmp.Or(jsonWords[scalar], scalar))
		return r.switchTo(r.afterValue, afterScalar)
	}
}

func (r *literalReader) bareKey() bool {
	key, _, found := strings.Cut(r.pending, ":")
	if !found {
		return false
	}
	r.emit(Arguments, jsontree.Quote(strings.TrimRight(key, whitespace)))
	return r.switchTo(r.afterValue, r.pending[len(key):])
}

// punctuation emits a bracket, a comma, a colon or white space.
func (r *literalReader) punctuation(character string) bool {
	r.emit(Arguments, character)
	rest := r.pending[len(character):]
	switch character {
	case "{", "[":
		r.open = append(r.open, character[0])
		r.atKey = character == "{"
	case ",":
		r.atKey = len(r.open) > 0 && r.open[len(r.open)-1] == '{'
	case "}", "]":
		r.open = r.open[:max(0, len(r.open)-1)]
		return r.switchTo(r.afterValue, rest)
	}
	return r.switchTo(r.betweenTokens, rest)
}

// inString returns the state for a string in double or single quotes. The two differ only in which quote needs an escape.
func (r *literalReader) inString(quote byte) state {
	return func() bool {
		plain := strings.IndexAny(r.pending, `"'\`)
		if plain < 0 {
			plain = len(r.pending)
		}
		r.emit(Arguments, r.pending[:plain])
		r.pending = r.pending[plain:]
		if r.pending == "" || r.pending == `\` {
			return false
		}
		if r.pending[0] == quote {
			r.emit(Arguments, `"`)
			return r.switchTo(r.afterValue, r.pending[1:])
		}

		special := r.pending[:1]
		if special == `\` {
			_, size := utf8.DecodeRuneInString(r.pending[1:])
			special = r.pending[:1+size]
		}
		r.emit(Arguments, cmp.Or(inDoubleQuotes[special], special))
		r.pending = r.pending[len(special):]
		return true
	}
}

// inDoubleQuotes has what a string in single quotes spells differently from JSON.
var inDoubleQuotes = map[string]string{`"`: `\"`, `\'`: `'`}

// afterValue follows a key or a value.
func (r *literalReader) afterValue() bool {
	r.atKey = false
	if len(r.open) == 0 {
		return r.switchTo(r.then, r.pending)
	}
	return r.switchTo(r.betweenTokens, r.pending)
}
