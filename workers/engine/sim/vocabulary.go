package sim

import (
	"slices"
	"strconv"
	"strings"

	"github.com/baton/baton/workers/engine"
)

// The vocabulary has the 256 bytes and then three control tokens. If a profile asks for more tokens, they are made-up words
// that Tokenize never produces.
const (
	endOfText = 256 + iota
	startToken
	endToken
	minVocabulary
)

const chatML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

var specials = []engine.Special{
	{ID: endOfText, Text: "<|endoftext|>", Control: true},
	{ID: startToken, Text: "<|im_start|>", Control: true},
	{ID: endToken, Text: "<|im_end|>", Control: true},
}

// vocabulary is a byte-level tokenizer with the ChatML template. It implements engine.Vocabulary.
type vocabulary struct{ pieces [][]byte }

func newVocabulary(size int) *vocabulary {
	v := &vocabulary{pieces: make([][]byte, size)}
	for token := range v.pieces {
		if token < endOfText {
			v.pieces[token] = []byte{byte(token)}
		} else if token >= minVocabulary {
			v.pieces[token] = []byte(" " + strconv.FormatInt(int64(token), 36))
		}
	}
	return v
}

func (v *vocabulary) Size() int                  { return len(v.pieces) }
func (v *vocabulary) Piece(token int32) []byte   { return v.pieces[token] }
func (v *vocabulary) IsEnd(token int32) bool     { return token == endToken || token == endOfText }
func (v *vocabulary) Specials() []engine.Special { return specials }

func (v *vocabulary) ChatFormat() engine.ChatFormat {
	return engine.ChatFormat{Template: chatML, BOS: specials[startToken-endOfText].Text, EOS: specials[endToken-endOfText].Text}
}

func (v *vocabulary) Tokenize(parts ...string) (tokens []int32) {
	for _, rest := range parts {
		tokens = slices.Grow(tokens, len(rest))
		for rest != "" {
			token := int32(rest[0])
			length := 1
			for _, special := range specials {
				if rest[0] == special.Text[0] && strings.HasPrefix(rest, special.Text) {
					token = special.ID
					length = len(special.Text)
				}
			}
			tokens = append(tokens, token)
			rest = rest[length:]
		}
	}
	return tokens
}
