package testkit

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/baton/baton/services/models/gguf"
)

// A tiny model's token ids are the 256 bytes, the one merged token "th", and two control tokens.
const (
	byteTokens     = 256
	StartToken     = 257
	EndToken       = 258
	VocabularySize = 259
)

// SentencePiece is the Splitter that asks for that kind of vocabulary in place of byte-level BPE.
const SentencePiece = "sentencepiece"

// ChatML is a tiny model's usual template.
const ChatML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

func (b *builder) describeTokenizer() {
	const normal, control, rawByte = 1, 3, 6
	letters, kind := gguf.ByteAlphabet(), int32(normal)
	if b.Splitter == SentencePiece {
		for i := range letters {
			letters[i], kind = fmt.Sprintf("<0x%02X>", i), rawByte
		}
		b.out.String("tokenizer.ggml.model", "llama")
		b.out.Bool("tokenizer.ggml.add_space_prefix", b.AddsSpace)
	} else {
		b.out.String("tokenizer.ggml.model", "gpt2")
		b.out.String("tokenizer.ggml.pre", cmp.Or(b.Splitter, "gpt-2"))
		b.out.Strings("tokenizer.ggml.merges", []string{"t h"})
	}
	b.out.Strings("tokenizer.ggml.tokens", append(letters, "th", "<|im_start|>", "<|im_end|>"))
	b.out.Ints("tokenizer.ggml.token_type", append(slices.Repeat([]int32{kind}, byteTokens), normal, control, control))
	b.out.Uint("tokenizer.ggml.bos_token_id", StartToken)
	b.out.Uint("tokenizer.ggml.eos_token_id", EndToken)
	b.out.Bool("tokenizer.ggml.add_bos_token", b.AddsStart)
	b.out.String("tokenizer.chat_template", cmp.Or(b.Template, ChatML))
}
