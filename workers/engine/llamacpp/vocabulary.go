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

type vocabulary struct {
	handle  llama.Vocab
	pieces  [][]byte
	ends    []bool
	start   []int32 // the start token, if prompts take one
	cutRuns bool
	format  engine.ChatFormat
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

func (v *vocabulary) Tokenize(text string) []int32 {
	// llama.cpp aborts on some bytes that are not UTF-8.
	text = strings.ToValidUTF8(text, string(unicode.ReplacementChar))
	var tokens []int32
	for text != "" {
		end := len(text)
		if v.cutRuns {
			end = safeLength(text)
		}
		tokens = append(tokens, v.tokenize(text[:end])...)
		text = text[end:]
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

// safeLength returns where the first run of more than longestRun characters must be cut.
// Each class below is one that some splitter repeats without a limit.
func safeLength(text string) int {
	var letters, digits, spaces, symbols, breaks int
	count := func(run *int, continues bool) int {
		if *run++; !continues {
			*run = 0
		}
		return *run
	}
	for i, r := range text {
		letter, digit, space := unicode.IsLetter(r), unicode.IsNumber(r), unicode.IsSpace(r)
		if longestRun < max(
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
