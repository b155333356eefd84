package random

import (
	"slices"

	"github.com/baton/baton/services/models/gguf"
)

const chatTemplate = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

// writeTokenizer adds a byte-level BPE tokenizer with size tokens: the 256 bytes, then ever longer runs of letters
// with and without a leading space, then two control tokens.
func writeTokenizer(out *gguf.Writer, size int) {
	const letters = "etaoinshrdlcumwfgypbvkjxqz"
	const normal, control = 1, 3 // llama.cpp's token types
	controls := []string{"<|im_start|>", "<|im_end|>"}
	plain := size - len(controls)

	tokens := gguf.ByteAlphabet()
	prefixes := []string{tokens[' ']}
	for _, letter := range letters {
		prefixes = append(prefixes, string(letter))
	}
	var merges []string
	for next := 0; len(tokens) < plain; next++ {
		for _, letter := range letters[:min(len(letters), plain-len(tokens))] {
			token := prefixes[next] + string(letter)
			merges = append(merges, prefixes[next]+" "+string(letter))
			tokens = append(tokens, token)
			prefixes = append(prefixes, token)
		}
	}

	out.String("tokenizer.ggml.model", "gpt2")
	out.String("tokenizer.ggml.pre", "gpt-2")
	out.Strings("tokenizer.ggml.tokens", append(tokens, controls...))
	out.Strings("tokenizer.ggml.merges", merges)
	out.Ints("tokenizer.ggml.token_type", append(slices.Repeat([]int32{normal}, plain), control, control))
	out.Uint("tokenizer.ggml.bos_token_id", plain)
	out.Uint("tokenizer.ggml.eos_token_id", plain+1)
	out.Bool("tokenizer.ggml.add_bos_token", false)
	out.String("tokenizer.chat_template", chatTemplate)
}
