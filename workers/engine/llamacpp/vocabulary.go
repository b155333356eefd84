package llamacpp

import (
	"slices"
	"strings"
	"unicode"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/workers/engine"
)

// maxRunLength is the most consecutive characters of one class that llama.cpp is given in one call. Its BPE pre-tokenizers
// use std::regex, which recurses for each character and overflows the stack on longer runs.
const maxRunLength = 2048

// maxSpecials is the most special tokens that llama.cpp is given in one call, because its time grows with their square.
const maxSpecials = 1024

// vocabulary is a model's tokenizer. It implements engine.Vocabulary. Everything that sampling needs is copied out of
// llama.cpp once, so that no generated token costs a call into C.
type vocabulary struct {
	handle llama.Vocab
	// pieces and ends are indexed by token id.
	pieces [][]byte
	ends   []bool
	format engine.ChatFormat
	// bos has the BOS token if prompts start with one, and is otherwise empty.
	bos []int32

	specials     []engine.Special
	specialIndex engine.SpecialIndex
	// limitRuns is set if the tokenizer needs runs to be cut at maxRunLength.
	limitRuns bool
	// newlineTokens is what "\n" tokenizes to if the tokenizer adds a space before every text, and is otherwise nil.
	newlineTokens []int32
}

func newVocabulary(model llama.Model) *vocabulary {
	handle := llama.ModelGetVocab(model)
	size := llama.VocabNTokens(handle)
	v := &vocabulary{
		handle:    handle,
		pieces:    make([][]byte, size),
		ends:      make([]bool, size),
		limitRuns: llama.GetVocabType(handle) == llama.VocabTypeBPE,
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
		control := attributes&(llama.TokenAttrControl|llama.TokenAttrUnknown) != 0
		if control || attributes&llama.TokenAttrUserDef != 0 {
			v.specials = append(v.specials, engine.Special{ID: int32(token), Text: llama.VocabGetText(handle, token), Control: control})
		}
	}
	v.specialIndex = engine.NewSpecialIndex(v.specials)
	if tokens := v.tokenize("\n"); len(tokens) > 1 {
		v.newlineTokens = tokens
	}
	text := func(token llama.Token) string {
		if token < 0 || int32(token) >= size {
			return ""
		}
		return llama.VocabGetText(handle, token)
	}
	bos := llama.VocabBOS(handle)
	v.format = engine.ChatFormat{
		Template: llama.ModelChatTemplate(model, ""), ToolTemplate: llama.ModelChatTemplate(model, "tool_use"),
		BOS: text(bos), EOS: text(llama.VocabEOS(handle)),
	}
	infill := engine.Infill{
		Prefix: text(llama.VocabFIMPre(handle)), Suffix: text(llama.VocabFIMSuf(handle)), Middle: text(llama.VocabFIMMid(handle)),
	}
	if infill.Prefix != "" && infill.Suffix != "" && infill.Middle != "" {
		v.format.Infill = infill
	}
	if llama.VocabGetAddBOS(handle) && v.format.BOS != "" {
		v.bos = []int32{int32(bos)}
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
		// Some tokenizers add a space before a text, which is wrong for a part that continues another. A newline takes that
		// space, and is then removed together with it.
		hidesSpace := i > 0 && v.newlineTokens != nil
		if hidesSpace {
			text = "\n" + text
		}
		start := len(tokens)
		for text != "" {
			end := v.safeLength(text)
			tokens = append(tokens, v.tokenize(text[:end])...)
			text = text[end:]
		}
		end := min(start+len(v.newlineTokens), len(tokens))
		if hidesSpace && slices.Equal(tokens[start:end], v.newlineTokens) {
			tokens = slices.Delete(tokens, start, end)
		}
	}
	// A chat template may have written BOS itself.
	if len(v.bos) > 0 && (len(tokens) == 0 || tokens[0] != v.bos[0]) {
		return slices.Concat(v.bos, tokens)
	}
	return tokens
}

// tokenize calls llama.cpp, which reads special tokens but adds no BOS.
func (v *vocabulary) tokenize(text string) []int32 {
	into := func(tokens []int32) int32 {
		return native.tokenize(v.handle, unsafe.StringData(text), int32(len(text)), &tokens[0], int32(len(tokens)), false, true)
	}
	tokens := make([]int32, len(text)+1)
	count := into(tokens)
	// A negative count is the room that the tokens need.
	if count < 0 {
		tokens = make([]int32, -count)
		count = into(tokens)
	}
	return tokens[:count]
}

// safeLength returns the length of the longest prefix of text that llama.cpp can safely tokenize in one call: one with at
// most maxSpecials special tokens, and no run longer than maxRunLength.
func (v *vocabulary) safeLength(text string) int {
	var runs runLengths
	specials, specialEnd := 0, 0
	for i, r := range text {
		if i >= specialEnd {
			specialEnd = i + v.specialIndex.PrefixLen(text[i:])
			if specialEnd > i {
				specials++
			}
		}
		if v.limitRuns {
			runs.add(r)
		}
		if specials > maxSpecials || runs.longest() > maxRunLength {
			return i
		}
	}
	return len(text)
}

// sampleText returns count tokens of ordinary text. Arbitrary ids would not do for checking KV, because the embedding of an
// unused token can be all zeros.
func (v *vocabulary) sampleText(count int) []int32 { return v.repeatText("Once upon a time", count) }

// repeatText repeats or cuts a text's tokens to make exactly count.
func (v *vocabulary) repeatText(text string, count int) []int32 {
	// Token 0 keeps the list from being empty.
	tokens := append(v.Tokenize(text), 0)
	return slices.Repeat(tokens, count/len(tokens)+1)[:count]
}

// runLengths has the length of the current run of each class of characters that some pre-tokenizer's regular expression
// matches without a limit.
type runLengths struct{ letters, digits, spaces, symbols, breaks int }

func (l *runLengths) add(r rune) {
	next := func(length int, inClass bool) int {
		if inClass {
			return length + 1
		}
		return 0
	}
	isLetter, isDigit, isSpace := unicode.IsLetter(r), unicode.IsNumber(r), unicode.IsSpace(r)
	l.letters = next(l.letters, isLetter || unicode.IsMark(r))
	l.digits = next(l.digits, isDigit)
	l.spaces = next(l.spaces, isSpace)
	l.symbols = next(l.symbols, !isLetter && !isDigit && !isSpace)
	l.breaks = next(l.breaks, r == '\r' || r == '\n' || r == '/')
}

func (l *runLengths) longest() int { return max(l.letters, l.digits, l.spaces, l.symbols, l.breaks) }
