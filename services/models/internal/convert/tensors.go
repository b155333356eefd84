package convert

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/baton/baton/services/models/gguf"
)

// mapping says what one tensor of the source becomes.
type mapping struct {
	from, to string
	shape    []int
	optional bool
	rotary   bool // a query or key projection
}

func (c config) mappings() []mapping {
	embedding := []int{c.Vocabulary, c.Hidden}
	all := []mapping{
		{from: "model.embed_tokens.weight", to: "token_embd.weight", shape: embedding},
		{from: "model.norm.weight", to: "output_norm.weight", shape: []int{c.Hidden}},
	}
	if !c.TiedEmbeddings {
		all = append(all, mapping{from: "lm_head.weight", to: "output.weight", shape: embedding})
	}
	queries, keys := c.Heads*c.HeadSize, c.KVHeads*c.HeadSize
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
			from, to := fmt.Sprintf("model.layers.%d.%s", i, m.from), fmt.Sprintf("blk.%d.%s", i, m.to)
			all = append(all, mapping{from: from + ".weight", to: to + ".weight", shape: m.shape, rotary: m.rotary})
			if len(m.shape) == 2 {
				all = append(all, mapping{from: from + ".bias", to: to + ".bias", shape: m.shape[:1], rotary: m.rotary, optional: true})
			}
		}
	}
	return all
}

func (c *Conversion) addTensors(ctx context.Context, stored map[string]storedTensor) error {
	for _, m := range c.config.mappings() {
		source, ok := stored[m.from]
		delete(stored, m.from)
		switch {
		case !ok && m.optional:
			continue
		case !ok:
			return fmt.Errorf("the weights lack %s; is a shard missing?", m.from)
		case elementBytes[source.DType] == 0:
			return unsupported("weights of type " + source.DType)
		case !slices.Equal(source.Shape, m.shape):
			return fmt.Errorf("%s has the shape %d, but config.json implies %d", m.from, source.Shape, m.shape)
		case !source.fitsShape():
			return fmt.Errorf("the data of %s does not match its shape and type; download it again", m.from)
		}
		c.out.Add(c.tensor(ctx, m, source))
	}
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		if name != "lm_head.weight" && !strings.HasSuffix(name, ".rotary_emb.inv_freq") {
			return unsupported("the tensor " + name)
		}
	}
	return nil
}

func (c *Conversion) tensor(ctx context.Context, m mapping, source storedTensor) gguf.Tensor {
	// transformers rotates feature i of a head with feature i+half; llama.cpp's Llama rotates neighbours.
	sourceIndex := func(i int) int { return i }
	if size := c.config.HeadSize; m.rotary && c.config.ModelType == "llama" {
		sourceIndex = func(i int) int { return i - i%size + i%size/2 + i%2*size/2 }
	}
	if len(m.shape) == 2 {
		return gguf.Tensor{Name: m.to, Shape: m.shape, Type: c.matrix, Row: func(row int, values []float32) error {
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
