package convert

import (
	"context"
	"fmt"

	"github.com/baton/baton/services/models/gguf"
)

// mapping relates a tensor's name in transformers to its name in GGUF, and gives the shape that it must have.
type mapping struct {
	from, to string
	shape    []int
	optional bool
	rotary   bool // a query or key projection
}

func tensorMappings(c config) []mapping {
	embedding := []int{c.Vocabulary, c.Hidden}
	all := []mapping{
		{from: "model.embed_tokens.weight", to: "token_embd.weight", shape: embedding},
		{from: "model.norm.weight", to: "output_norm.weight", shape: []int{c.Hidden}},
	}
	if !c.TiedEmbeddings {
		all = append(all, mapping{from: "lm_head.weight", to: "output.weight", shape: embedding})
	}
	queries := c.Heads * c.HeadSize
	keys := c.KVHeads * c.HeadSize
	layer := []mapping{
		{from: "input_layernorm", to: "attn_norm", shape: []int{c.Hidden}},
		{from: "self_attn.q_proj", to: "attn_q", shape: []int{queries, c.Hidden}, rotary: true},
		{from: "self_attn.k_proj", to: "attn_k", shape: []int{keys, c.Hidden}, rotary: true},
		{from: "self_attn.v_proj", to: "attn_v", shape: []int{keys, c.Hidden}},
		{from: "self_attn.o_proj", to: "attn_output", shape: []int{c.Hidden, queries}},
		{from: "post_attention_layernorm", to: "ffn_norm", shape: []int{c.Hidden}},
		{from: "mlp.gate_proj", to: "ffn_gate", shape: []int{c.Intermediate, c.Hidden}},
		{from: "mlp.up_proj", to: "ffn_up", shape: []int{c.Intermediate, c.Hidden}},
		{from: "mlp.down_proj", to: "ffn_down", shape: []int{c.Hidden, c.Intermediate}},
	}
	for i := range c.Layers {
		for _, m := range layer {
			from := fmt.Sprintf("model.layers.%d.%s", i, m.from)
			to := fmt.Sprintf("blk.%d.%s", i, m.to)
			all = append(all, mapping{from: from + ".weight", to: to + ".weight", shape: m.shape, rotary: m.rotary})
			if len(m.shape) == 2 {
				all = append(all, mapping{from: from + ".bias", to: to + ".bias", shape: m.shape[:1], rotary: m.rotary, optional: true})
			}
		}
	}
	return all
}

// convertTensor returns a tensor that reads its rows from source on demand. Matrices get matrixType, and vectors stay in F32.
func convertTensor(ctx context.Context, c config, matrixType gguf.Type, m mapping, source storedTensor) gguf.Tensor {
	// RoPE in transformers pairs feature i of a head with feature i+size/2, while llama.cpp's Llama pairs neighbouring
	// features. So the query and key projections are permuted within each head.
	sourceIndex := func(i int) int { return i }
	if m.rotary && c.ModelType == "llama" {
		size := c.HeadSize
		sourceIndex = func(i int) int { return i - i%size + i%size/2 + i%2*size/2 }
	}
	if len(m.shape) == 2 {
		return gguf.Tensor{Name: m.to, Shape: m.shape, Type: matrixType, Row: func(row int, values []float32) error {
			if err := ctx.Err(); err != nil {
				return err
			}
			return source.readRow(sourceIndex(row), values)
		}}
	}
	return gguf.Tensor{Name: m.to, Shape: m.shape, Type: gguf.F32, Row: func(_ int, values []float32) error {
		original := make([]float32, len(values))
		err := source.readRow(0, original)
		for i := range values {
			values[i] = original[sourceIndex(i)]
		}
		return err
	}}
}
