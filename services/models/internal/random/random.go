// Package random writes models with seeded random weights in the shapes of real ones.
// They take the time and memory of the real model in Q8_0, and their text means nothing.
package random

import (
	"context"
	"fmt"
	"io"
	"math"
	"math/rand/v2"

	"github.com/baton/baton/services/models/gguf"
	"github.com/baton/baton/services/term/progress"
)

// Version changes whenever a shape's file would, so that a cached one is written again.
const Version = 1

// These gains keep activations in the range of a trained model's, and make the logits depend on the whole prompt.
const (
	// A small embedding keeps a tied output layer from repeating the last token.
	embeddingSpread = 0.05
	attentionGain   = 1.25
	residualGain    = 0.5
	logitSpread     = 2
)

// Model is a shape's file, ready to be written.
type Model struct {
	Shape
	out    gguf.Writer
	random *rand.ChaCha8
}

// New describes the file. The same shape always gives the same bytes, so workers on different machines pair.
func New(shape Shape) *Model {
	m := &Model{Shape: shape, random: rand.NewChaCha8([32]byte{Version})}
	m.describe()
	m.describeTokenizer()

	m.matrix("token_embd", embeddingSpread, m.vocabulary, m.width)
	m.vector("output_norm.weight", logitSpread/(embeddingSpread*math.Sqrt(float64(m.width))), m.width)
	if !m.tiedEmbedding {
		m.matrix("output", embeddingSpread, m.vocabulary, m.width)
	}
	for layer := range m.layers {
		m.layer(fmt.Sprintf("blk.%d.", layer))
	}
	return m
}

// Size returns the length of the file.
func (m *Model) Size() int64 { return m.out.Size() }

// Write may be called once.
func (m *Model) Write(ctx context.Context, to io.Writer, display progress.Display) error {
	task := display.Start("Writing random weights in the shape of "+m.name, 0, m.Size())
	defer task.End()
	return m.out.Encode(io.MultiWriter(whileLasts{ctx}, to, task))
}

// whileLasts fails writes once its context is done.
type whileLasts struct{ ctx context.Context }

func (w whileLasts) Write(p []byte) (int, error) { return len(p), w.ctx.Err() }

func (m *Model) describe() {
	count := func(key string, value int) { m.out.Uint(m.architecture+"."+key, value) }
	m.out.String("general.architecture", m.architecture)
	m.out.String("general.name", "Random weights in the shape of "+m.name)
	m.out.MarkRandomWeights()
	count("context_length", m.context)
	count("embedding_length", m.width)
	count("block_count", m.layers)
	count("feed_forward_length", m.hidden)
	count("attention.head_count", m.heads)
	count("attention.head_count_kv", m.kvHeads)
	m.out.Float(m.architecture+".attention.layer_norm_rms_epsilon", 1e-5)
	m.out.Float(m.architecture+".rope.freq_base", m.ropeBase)
}

func (m *Model) layer(prefix string) {
	// A matrix with this spread scales a vector's length by about gain.
	scaling := func(name string, gain float64, rows, columns int) {
		m.matrix(prefix+name, gain/math.Sqrt(float64(columns)), rows, columns)
	}
	kvWidth := m.width / m.heads * m.kvHeads
	m.vector(prefix+"attn_norm.weight", 1, m.width)
	scaling("attn_q", attentionGain, m.width, m.width)
	scaling("attn_k", attentionGain, kvWidth, m.width)
	scaling("attn_v", 1, kvWidth, m.width)
	scaling("attn_output", residualGain, m.width, m.width)
	if m.architecture == "qwen2" {
		m.vector(prefix+"attn_q.bias", 0, m.width)
		m.vector(prefix+"attn_k.bias", 0, kvWidth)
		m.vector(prefix+"attn_v.bias", 0, kvWidth)
	}
	m.vector(prefix+"ffn_norm.weight", 1, m.width)
	scaling("ffn_gate", 1, m.hidden, m.width)
	scaling("ffn_up", 1, m.hidden, m.width)
	scaling("ffn_down", 1, m.width, m.hidden)
}

func (m *Model) vector(name string, value float64, length int) {
	m.out.Add(gguf.Tensor{Name: name, Shape: []int{length}, Type: gguf.F32, Row: func(_ int, values []float32) error {
		for i := range values {
			values[i] = float32(value)
		}
		return nil
	}})
}

// matrix has values with that standard deviation. Random bytes serve as its quantized values, which is
// several times as fast as drawing numbers and quantizing them.
func (m *Model) matrix(name string, spread float64, rows, columns int) {
	byteSpread := 256 / math.Sqrt(12)
	m.out.Add(gguf.Tensor{Name: name + ".weight", Shape: []int{rows, columns}, Type: gguf.Q8, Quantized: func(values []byte) float32 {
		_, _ = m.random.Read(values)
		// Without -128 the values have no bias, and llama.cpp's kernels can negate each.
		for i, value := range values {
			if value == 0x80 {
				values[i] = 0
			}
		}
		return float32(spread / byteSpread)
	}})
}
