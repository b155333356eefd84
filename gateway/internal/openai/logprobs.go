package openai

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// logprobs has Content in a chat, and the four parallel lists in a text completion.
type logprobs struct {
	Content []TokenLogprob `json:"content,omitzero"`

	Tokens        []string             `json:"tokens,omitzero"`
	TokenLogprobs []float64            `json:"token_logprobs,omitzero"`
	TopLogprobs   []map[string]float64 `json:"top_logprobs,omitzero"`
	TextOffset    []int                `json:"text_offset,omitzero"`
}

// TokenLogprob is a token of a chat, with its log probability. The Responses API has the same form.
type TokenLogprob struct {
	Token   string         `json:"token"`
	Logprob float64        `json:"logprob"`
	Bytes   []uint16       `json:"bytes"` // a []byte would be written in base 64
	Top     []TokenLogprob `json:"top_logprobs,omitzero"`
}

// tokenText returns a token's text. A token that is only part of a character is written as OpenAI does it: bytes:\xe5\xad.
func tokenText(piece []byte) string {
	if utf8.Valid(piece) {
		return string(piece)
	}
	var escaped strings.Builder
	escaped.WriteString("bytes:")
	for _, b := range piece {
		fmt.Fprintf(&escaped, `\x%02x`, b)
	}
	return escaped.String()
}

// ChatLogprobs converts tokens, and never returns nil.
func ChatLogprobs(tokens []*batonv1.TokenLogprob) []TokenLogprob {
	convert := func(t *batonv1.TokenLogprob) TokenLogprob {
		converted := TokenLogprob{Token: tokenText(t.GetPiece()), Logprob: t.GetLogprob(), Bytes: []uint16{}}
		for _, b := range t.GetPiece() {
			converted.Bytes = append(converted.Bytes, uint16(b))
		}
		return converted
	}
	all := []TokenLogprob{}
	for _, t := range tokens {
		chosen := convert(t)
		chosen.Top = []TokenLogprob{}
		for _, other := range t.GetTop() {
			chosen.Top = append(chosen.Top, convert(other))
		}
		all = append(all, chosen)
	}
	return all
}

// textLogprobs advances offset by the number of characters in the tokens.
func textLogprobs(tokens []*batonv1.TokenLogprob, offset *int) *logprobs {
	l := &logprobs{Tokens: []string{}, TokenLogprobs: []float64{}, TopLogprobs: []map[string]float64{}, TextOffset: []int{}}
	for _, t := range tokens {
		top := map[string]float64{}
		// Two tokens can have the same text. Going backwards lets the likelier token overwrite the other.
		for _, other := range slices.Backward(t.GetTop()) {
			top[tokenText(other.GetPiece())] = other.GetLogprob()
		}
		top[tokenText(t.GetPiece())] = t.GetLogprob()
		l.Tokens = append(l.Tokens, tokenText(t.GetPiece()))
		l.TokenLogprobs = append(l.TokenLogprobs, t.GetLogprob())
		l.TopLogprobs = append(l.TopLogprobs, top)
		l.TextOffset = append(l.TextOffset, *offset)
		for _, b := range t.GetPiece() {
			if utf8.RuneStart(b) {
				*offset++
			}
		}
	}
	return l
}

// unknownToken is the id of a token that an endpoint named only by its text.
const unknownToken = -1

func (t TokenLogprob) proto() *batonv1.TokenLogprob {
	converted := &batonv1.TokenLogprob{TokenId: unknownToken, Logprob: t.Logprob}
	for _, b := range t.Bytes {
		converted.Piece = append(converted.Piece, byte(b))
	}
	if t.Bytes == nil {
		converted.Piece = []byte(t.Token)
	}
	for _, other := range t.Top {
		converted.Top = append(converted.Top, other.proto())
	}
	return converted
}

func (l *logprobs) proto() (tokens []*batonv1.TokenLogprob) {
	if l == nil {
		return nil
	}
	all := l.Content
	for i := range min(len(l.Tokens), len(l.TokenLogprobs)) {
		t := TokenLogprob{Token: l.Tokens[i], Logprob: l.TokenLogprobs[i]}
		if i < len(l.TopLogprobs) {
			for _, token := range slices.Sorted(maps.Keys(l.TopLogprobs[i])) {
				t.Top = append(t.Top, TokenLogprob{Token: token, Logprob: l.TopLogprobs[i][token]})
			}
			slices.SortStableFunc(t.Top, func(a, b TokenLogprob) int { return cmp.Compare(b.Logprob, a.Logprob) })
		}
		all = append(all, t)
	}
	for _, t := range all {
		tokens = append(tokens, t.proto())
	}
	return tokens
}
