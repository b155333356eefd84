package convert

import (
	"fmt"
	"slices"
	"strings"
)

// stage is one step of the pipeline in tokenizer.json: a normalizer, a pre-tokenizer or a post-processor.
type stage struct {
	Type             string                             `json:"type"`
	Pattern          struct{ Regex string }             `json:"pattern"`
	IndividualDigits bool                               `json:"individual_digits"`
	AddPrefixSpace   bool                               `json:"add_prefix_space"`
	UseRegex         *bool                              `json:"use_regex"`
	Single           []struct{ SpecialToken *struct{} } `json:"single"`
	Normalizers      []stage                            `json:"normalizers"`
	PreTokenizers    []stage                            `json:"pretokenizers"`
	Processors       []stage                            `json:"processors"`
}

func (s stage) addsStartToken() bool {
	return len(s.Single) > 0 && s.Single[0].SpecialToken != nil || slices.ContainsFunc(s.Processors, stage.addsStartToken)
}

// summary describes what a stage does as a string, which can be compared with those of the known tokenizers.
func (s stage) summary() string {
	switch {
	case s.Type == "Sequence":
		var parts []string
		for _, inner := range slices.Concat(s.Normalizers, s.PreTokenizers) {
			parts = append(parts, inner.summary())
		}
		return strings.Join(parts, ", ")
	case s.Type == "Split":
		return s.Pattern.Regex
	case s.Type == "Digits" && s.IndividualDigits:
		return "single digits"
	case s.Type == "ByteLevel" && s.AddPrefixSpace:
		return "bytes after a space"
	case s.Type == "ByteLevel" && (s.UseRegex == nil || *s.UseRegex):
		return "GPT-2 words"
	default:
		return s.Type
	}
}

// preTokenizerName returns llama.cpp's name for the way in which the tokenizer cuts text into words.
func preTokenizerName(f tokenizerFile) (string, error) {
	if f.Model.Type != "BPE" || f.Model.ByteFallback {
		return "", unsupported("a tokenizer that is not byte-level BPE")
	}
	// llama.cpp has no normalizer. NFC is accepted all the same, because it changes very little text.
	if normalizer := f.Normalizer.summary(); normalizer != "" && normalizer != "NFC" {
		return "", unsupported(fmt.Sprintf("the normalizer %q", normalizer))
	}
	const (
		words = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|`
		rest  = `| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+, ByteLevel`
	)
	switch summary := f.PreTokenizer.summary(); summary {
	case "GPT-2 words":
		return "gpt-2", nil
	case "single digits, GPT-2 words":
		return "smollm", nil
	case words + `\p{N}{1,3}` + rest:
		return "llama-bpe", nil
	case words + `\p{N}` + rest:
		return "qwen2", nil
	default:
		return "", unsupported(fmt.Sprintf("the pre-tokenizer %q", summary))
	}
}
