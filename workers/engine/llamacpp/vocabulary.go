package llamacpp

import (
	"slices"
	"strings"
	"unicode"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/workers/engine"
)

// longestRun is the most characters of one kind in a row that llama.cpp sees at once.
// Its BPE splitters use std::regex, which recurses for each character and overflows the stack.
const longestRun = 2048

// mostSpecials is the most special tokens that it sees at once. Its time grows with their square.
const mostSpecials = 1024

type vocabulary struct {
	handle  llama.Vocab
	pieces  [][]byte
	ends    []bool
	start   []int32 // the start token, if prompts take one
	cutRuns bool
	format  engine.ChatFormat

	specials  []engine.Special
	spellings engine.Spellings
	// lineStart is the tokens of a line break, if the tokenizer puts a space before a text.
	lineStart []int32
}

func newVocabulary(model llama.Model) *vocabulary {
	handle := llama.ModelGetVocab(model)
	size := llama.VocabNTokens(handle)
	v := &vocabulary{
		handle:  handle,
		pieces:  make([][]byte, size),
		ends:    make([]bool, size),
		cutRuns: llama.GetVocabType(handle) == llama.VocabTypeBPE,
	}
	buffer := make([]byte, 256)
	for token := range llama.Token(size) {
		length := llama.TokenToPiece(handle, token, buffer, 0, false)
		if length < 0 {
			buffer = make([]byte, -length)
			length = llama.TokenToPiece(handle, token, buffer, 0, false)
		}
		v.pieces[token] = slices.Clone(buffer[:length])
		v.ends[token] = llama.VocabIsEOG(handle, token)
		attributes := llama.VocabGetAttr(handle, token)
		if control := attributes&(llama.TokenAttrControl|llama.TokenAttrUnknown) != 0; control || attributes&llama.TokenAttrUserDef != 0 {
			v.specials = append(v.specials, engine.Special{ID: int32(token), Text: llama.VocabGetText(handle, token), Control: control})
		}
	}
	v.spellings = engine.SpellingsOf(v.specials)
	if tokens := v.tokenize("\n"); len(tokens) > 1 {
		v.lineStart = tokens
	}
	text := func(token llama.Token) string {
		if token < 0 || int32(token) >= size {
			return ""
		}
		return llama.VocabGetText(handle, token)
	}
	bos := llama.VocabBOS(handle)
	v.format = engine.ChatFormat{Template: llama.ModelChatTemplate(model, ""), BOS: text(bos), EOS: text(llama.VocabEOS(handle))}
	if llama.VocabGetAddBOS(handle) && v.format.BOS != "" {
		v.start = []int32{int32(bos)}
	}
	return v
}

func (v *vocabulary) Size() int                     { return len(v.pieces) }
func (v *vocabulary) Piece(token int32) []byte      { return v.pieces[token] }
func (v *vocabulary) IsEnd(token int32) bool        { return v.ends[token] }
func (v *vocabulary) ChatFormat() engine.ChatFormat { return v.format }

func (v *vocabulary) Specials() []engine.Special { return v.specials }

func (v *vocabulary) Tokenize(parts ...string) []int32 {
	var tokens []int32
	for i, text := range parts {
		// llama.cpp aborts on some bytes that are not UTF-8.
		text = strings.ToValidUTF8(text, string(unicode.ReplacementChar))
		continues := i > 0 && v.lineStart != nil
		if continues {
			text = "\n" + text
		}
		start := len(tokens)
		for text != "" {
			end := v.safeLength(text)
			tokens = append(tokens, v.tokenize(text[:end])...)
			text = text[end:]
		}
		if end := min(start+len(v.lineStart), len(tokens)); continues && slices.Equal(tokens[start:end], v.lineStart) {
			tokens = slices.Delete(tokens, start, end)
		}
	}
	// A chat template may have written the start token itself.
	if len(v.start) > 0 && (len(tokens) == 0 || tokens[0] != v.start[0]) {
		return slices.Concat(v.start, tokens)
	}
	return tokens
}

func (v *vocabulary) tokenize(text string) []int32 {
	into := func(tokens []int32) int32 {
		return native.tokenize(v.handle, unsafe.StringData(text), int32(len(text)), &tokens[0], int32(len(tokens)), false, true)
	}
	tokens := make([]int32, len(text)+1)
	count := into(tokens)
	if count < 0 {
		tokens = make([]int32, -count)
		count = into(tokens)
	}
	return tokens[:count]
}

// safeLength returns where text must first be cut: before one special token too many, or within
// a run of more than longestRun characters. Each class below is one that some splitter repeats without a limit.
func (v *vocabulary) safeLength(text string) int {
	var letters, digits, spaces, symbols, breaks, specials, specialEnd int
	count := func(run *int, continues bool) int {
		*run++
		if !continues {
			*run = 0
		}
		return *run
	}
	for i, r := range text {
		if i >= specialEnd {
			specialEnd = i + v.spellings.At(text[i:])
			if specialEnd > i {
				specials++
				if specials > mostSpecials {
					return i
				}
			}
		}
		letter, digit, space := unicode.IsLetter(r), unicode.IsNumber(r), unicode.IsSpace(r)
		if v.cutRuns && longestRun < max(
			count(&letters, letter || unicode.IsMark(r)),
			count(&digits, digit),
			count(&spaces, space),
			count(&symbols, !letter && !digit && !space),
			count(&breaks, r == '\r' || r == '\n' || r == '/'),
		) {
			return i
		}
	}
	return len(text)
}
