package testkit

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"

	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/models/gguf"
)

// Kind is a family of architectures. llama.cpp keeps a sequence's state differently for each.
type Kind string

// The kinds of tiny model.
const (
	Dense         Kind = "dense"
	Experts       Kind = "experts"
	SlidingWindow Kind = "sliding-window"
	Recurrent     Kind = "recurrent"
	Hybrid        Kind = "hybrid"
	// Convolutional is a hybrid whose recurrent state llama.cpp can roll back. Only tests of that use it, so Kinds leaves it out.
	Convolutional Kind = "convolutional"
)

// Kinds lists the kinds that keep their state in different ways.
func Kinds() []Kind { return []Kind{Dense, Experts, SlidingWindow, Recurrent, Hybrid} }

// Window is the attention window, in tokens, of the first layer of a SlidingWindow model.
const Window = 96

// A tiny model's token ids are the 256 bytes, the one merged token "th", and two control tokens.
const (
	byteTokens     = 256
	StartToken     = 257
	EndToken       = 258
	VocabularySize = 259
)

// SentencePiece is the value of Tiny.Splitter that selects a SentencePiece vocabulary in place of byte-level BPE.
const SentencePiece = "sentencepiece"

// ChatML is a tiny model's default chat template.
const ChatML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

const (
	layers, width, hidden = 2, 128, 128
	heads                 = 2
	experts               = 4
	ssmWidth, ssmState    = 2 * width, 16
	ssmRank, ssmKernel    = 8, 4
)

// Tiny describes a tiny GGUF model with random weights, which generates nonsense that depends on its whole prompt.
// The zero value is a dense model with a context of 1,024 tokens.
type Tiny struct {
	Kind     Kind
	Seed     uint64
	Context  int
	KVHeads  int
	HeadSize int // 64 by default
	RoPEBase float64
	Splitter string // llama.cpp's name of a pre-tokenizer
	Template string // a chat template in place of ChatML
	// ToolTemplate is a second template, for chats with tools. Temperature, if set, is the one that the file recommends.
	ToolTemplate string
	Temperature  *float64
	// MultiAxisRoPE gives a dense model multi-axis positions (M-RoPE), as in Qwen2-VL and Qwen 3.5.
	MultiAxisRoPE bool
	AddsStart     bool // the tokenizer puts the start token before a text
	AddsSpace     bool // the tokenizer puts a space before a text, as some SentencePiece models do
	Infill        bool // the bytes 1 to 3 give way to the tokens for fill-in-the-middle
}

// Write returns the path of a new file called tiny.gguf.
func (m Tiny) Write(t testing.TB) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "tiny.gguf")
	Check(t, cache.Write(path, m.build(0)[0].Encode))
	return path
}

// WriteShards writes the model into dir as llama-gguf-split would: a first shard with only metadata, then tensorsEach tensors in each.
func (m Tiny) WriteShards(t testing.TB, dir string, tensorsEach int) {
	t.Helper()
	shards := m.build(tensorsEach)
	for i, shard := range shards {
		Check(t, cache.Write(filepath.Join(dir, fmt.Sprintf("part-%05d-of-%05d.gguf", i+1, len(shards))), shard.Encode))
	}
}

// build returns the model's shards, or a single file if tensorsEach is 0.
func (m Tiny) build(tensorsEach int) []*gguf.Writer {
	m.Kind = cmp.Or(m.Kind, Dense)
	m.KVHeads = cmp.Or(m.KVHeads, 1)
	m.HeadSize = cmp.Or(m.HeadSize, width/heads)
	b := &builder{Tiny: m, random: rand.New(rand.NewPCG(m.Seed, 1))}
	b.writeMetadata()
	b.writeTokenizer()
	b.matrix("token_embd", 1, VocabularySize, width)
	if m.Kind == Convolutional {
		b.norm("token_embd_norm", width)
	} else {
		b.norm("output_norm", width)
	}
	if m.Kind != SlidingWindow {
		b.matrix("output", 4, VocabularySize, width)
	}
	for i := range layers {
		b.prefix = fmt.Sprintf("blk.%d.", i)
		b.norm("attn_norm", width)
		switch {
		case m.Kind == Recurrent || m.Kind == Hybrid && i == 0:
			b.stateSpace()
		case m.Kind == Convolutional && i == 0:
			b.convolution()
		default:
			b.attention()
		}
		if m.Kind != Recurrent {
			b.feedForward()
		}
	}
	files := []*gguf.Writer{&b.out}
	for i, tensor := range b.tensors {
		if tensorsEach > 0 && i%tensorsEach == 0 {
			files = append(files, new(gguf.Writer))
		}
		files[len(files)-1].Add(tensor)
	}
	if tensorsEach > 0 {
		for i, file := range files {
			file.MarkShard(i, len(files), len(b.tensors))
		}
	}
	return files
}

// builder collects the metadata and tensors of a Tiny. prefix is put before the name of each tensor.
type builder struct {
	Tiny
	out     gguf.Writer
	tensors []gguf.Tensor
	random  *rand.Rand
	prefix  string
}

func (b *builder) writeMetadata() {
	arch := map[Kind]string{
		Dense: "llama", Experts: "llama", SlidingWindow: "gemma2", Recurrent: "mamba", Hybrid: "jamba", Convolutional: "lfm2",
	}[b.Kind]
	if b.MultiAxisRoPE {
		arch = "qwen2vl"
		b.out.Ints(arch+".rope.dimension_sections", []int32{8, 12, 12, 0})
	}
	count := func(key string, value int) { b.out.Uint(arch+"."+key, value) }
	b.out.String("general.architecture", arch)
	count("context_length", cmp.Or(b.Context, 1024))
	count("embedding_length", width)
	count("block_count", layers)
	b.out.Float(arch+".attention.layer_norm_rms_epsilon", 1e-5)
	if b.Kind == Recurrent || b.Kind == Hybrid {
		count("ssm.conv_kernel", ssmKernel)
		count("ssm.inner_size", ssmWidth)
		count("ssm.state_size", ssmState)
		count("ssm.time_step_rank", ssmRank)
	}
	if b.Kind == Recurrent {
		return
	}
	count("feed_forward_length", hidden)
	count("attention.head_count", heads)
	if b.HeadSize != width/heads {
		count("attention.key_length", b.HeadSize)
		count("attention.value_length", b.HeadSize)
	}
	b.out.Float(arch+".rope.freq_base", cmp.Or(b.RoPEBase, 10000))
	if b.Kind == Convolutional {
		count("shortconv.l_cache", ssmKernel)
	}
	if b.Kind == Hybrid || b.Kind == Convolutional {
		b.out.Ints(arch+".attention.head_count_kv", []int32{0, int32(b.KVHeads)})
		return
	}
	count("attention.head_count_kv", b.KVHeads)
	if b.Kind == SlidingWindow {
		count("attention.sliding_window", Window)
	}
	if b.Kind == Experts {
		count("expert_count", experts)
		count("expert_used_count", 2)
	}
}

func (b *builder) add(name string, value func() float64, shape ...int) {
	b.tensors = append(b.tensors, gguf.Tensor{Name: b.prefix + name, Shape: shape, Type: gguf.F32, Row: func(_ int, row []float32) error {
		for i := range row {
			row[i] = float32(value())
		}
		return nil
	}})
}

func constant(value float64) func() float64 { return func() float64 { return value } }

func (b *builder) norm(name string, size int) { b.add(name+".weight", constant(1), size) }

// matrix adds a matrix that multiplies the length of a vector by about gain.
func (b *builder) matrix(name string, gain float64, shape ...int) {
	spread := gain / math.Sqrt(float64(shape[len(shape)-1]))
	b.add(name+".weight", func() float64 { return b.random.NormFloat64() * spread }, shape...)
}

// attention adds weights with high gains, so that any change to the KV cache soon changes the generated tokens.
func (b *builder) attention() {
	b.matrix("attn_q", 2, heads*b.HeadSize, width)
	b.matrix("attn_k", 2, b.KVHeads*b.HeadSize, width)
	b.matrix("attn_v", 1, b.KVHeads*b.HeadSize, width)
	b.matrix("attn_output", 2, width, heads*b.HeadSize)
	if b.Kind == Convolutional {
		b.norm("attn_q_norm", b.HeadSize)
		b.norm("attn_k_norm", b.HeadSize)
	}
	if b.Kind == SlidingWindow {
		// This model's output layer is tied to its embedding, so without a large gain it would repeat the last token.
		b.add("post_attention_norm.weight", constant(8), width)
		b.norm("post_ffw_norm", width)
	}
}

func (b *builder) feedForward() {
	b.norm("ffn_norm", width)
	var suffix string
	var outer []int
	if b.Kind == Experts {
		suffix = "_exps"
		outer = []int{experts}
		b.add("ffn_gate_inp.weight", b.random.NormFloat64, experts, width)
	}
	b.matrix("ffn_gate"+suffix, 1, slices.Concat(outer, []int{hidden, width})...)
	b.matrix("ffn_up"+suffix, 1, slices.Concat(outer, []int{hidden, width})...)
	b.matrix("ffn_down"+suffix, 1, slices.Concat(outer, []int{width, hidden})...)
}

func (b *builder) stateSpace() {
	b.matrix("ssm_in", 1, 2*ssmWidth, width)
	b.add("ssm_conv1d.weight", func() float64 { return b.random.NormFloat64() / 2 }, ssmWidth, ssmKernel)
	b.add("ssm_conv1d.bias", constant(0), ssmWidth)
	b.matrix("ssm_x", 2, ssmRank+2*ssmState, ssmWidth)
	b.matrix("ssm_dt", 1, ssmWidth, ssmRank)
	b.add("ssm_dt.bias", constant(-2), ssmWidth)
	// The state decays slowly, so that early tokens still affect the output.
	b.add("ssm_a", constant(-0.01), ssmWidth, ssmState)
	b.add("ssm_d", constant(1), ssmWidth)
	b.matrix("ssm_out", 1, width, ssmWidth)
	if b.Kind == Hybrid {
		b.norm("ssm_dt_norm", ssmRank)
		b.norm("ssm_b_norm", ssmState)
		b.norm("ssm_c_norm", ssmState)
	}
}

func (b *builder) convolution() {
	b.matrix("shortconv.in_proj", 1, 3*width, width)
	b.matrix("shortconv.conv", 1, width, ssmKernel)
	b.matrix("shortconv.out_proj", 1, width, width)
}

func (b *builder) writeTokenizer() {
	const normal, control, rawByte = 1, 3, 6
	letters := gguf.ByteAlphabet()
	kind := int32(normal)
	if b.Splitter == SentencePiece {
		kind = rawByte
		for i := range letters {
			letters[i] = fmt.Sprintf("<0x%02X>", i)
		}
		b.out.String("tokenizer.ggml.model", "llama")
		b.out.Bool("tokenizer.ggml.add_space_prefix", b.AddsSpace)
	} else {
		b.out.String("tokenizer.ggml.model", "gpt2")
		b.out.String("tokenizer.ggml.pre", cmp.Or(b.Splitter, "gpt-2"))
		b.out.Strings("tokenizer.ggml.merges", []string{"t h"})
	}
	kinds := append(slices.Repeat([]int32{kind}, byteTokens), normal, control, control)
	if b.Infill {
		copy(letters[1:], []string{"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"})
		copy(kinds[1:], []int32{control, control, control})
	}
	b.out.Strings("tokenizer.ggml.tokens", append(letters, "th", "<|im_start|>", "<|im_end|>"))
	b.out.Ints("tokenizer.ggml.token_type", kinds)
	b.out.Uint("tokenizer.ggml.bos_token_id", StartToken)
	b.out.Uint("tokenizer.ggml.eos_token_id", EndToken)
	b.out.Bool("tokenizer.ggml.add_bos_token", b.AddsStart)
	b.out.String("tokenizer.chat_template", cmp.Or(b.Template, ChatML))
	if b.ToolTemplate != "" {
		b.out.String("tokenizer.chat_template.tool_use", b.ToolTemplate)
	}
	if b.Temperature != nil {
		b.out.Float("general.sampling.temp", *b.Temperature)
	}
}
