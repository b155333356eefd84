// Package random writes models that have the architecture and size of published models, but seeded random weights.
// They take the same time and memory as the real model in Q8_0, need no download, and generate nonsense.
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

// Version is part of the path of cached files. Raise it when the bytes of any shape change, so that they are written again.
const Version = 1

// These gains keep activations in the range of a trained model's, and make the logits depend on the whole prompt.
const (
	// A small embedding keeps a tied output layer from repeating the last token.
	embeddingSpread = 0.05
	attentionGain   = 1.25
	residualGain    = 0.5
	logitSpread     = 2
)

// Model is the GGUF file of a shape, ready to be written.
type Model struct {
	Shape
	out    gguf.Writer
	random *rand.ChaCha8
}

// New lays out a shape's file. The same shape always gives the same bytes, so that workers on different machines can exchange KV.
func New(shape Shape) *Model {
	m := &Model{Shape: shape, random: rand.NewChaCha8([32]byte{Version})}
	m.writeMetadata()
	writeTokenizer(&m.out, m.vocabulary)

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

// Write generates the weights and writes the file. It may be called only once, because it consumes the random source.
func (m *Model) Write(ctx context.Context, to io.Writer, display progress.Display) error {
	task := display.Start("Writing random weights in the shape of "+m.name, 0, m.Size())
	defer task.End()
	return m.out.Encode(io.MultiWriter(cancellableWriter{ctx}, to, task))
}

// cancellableWriter discards its input, and fails once its context is done.
type cancellableWriter struct{ ctx context.Context }

func (w cancellableWriter) Write(p []byte) (int, error) { return len(p), w.ctx.Err() }

func (m *Model) writeMetadata() {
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
	if m.headSize != m.width/m.heads {
		count("attention.key_length", m.headSize)
		count("attention.value_length", m.headSize)
	}
	if m.window > 0 {
		count("attention.sliding_window", m.window)
	}
	m.out.Float(m.architecture+".attention.layer_norm_rms_epsilon", 1e-5)
	m.out.Float(m.architecture+".rope.freq_base", m.ropeBase)
}

func (m *Model) layer(prefix string) {
	// scaling adds a matrix that multiplies the length of a vector by about gain.
	scaling := func(name string, gain float64, rows, columns int) {
		m.matrix(prefix+name, gain/math.Sqrt(float64(columns)), rows, columns)
	}
	queryWidth, kvWidth := m.headSize*m.heads, m.headSize*m.kvHeads
	m.vector(prefix+"attn_norm.weight", 1, m.width)
	scaling("attn_q", attentionGain, queryWidth, m.width)
	scaling("attn_k", attentionGain, kvWidth, m.width)
	scaling("attn_v", 1, kvWidth, m.width)
	scaling("attn_output", residualGain, m.width, queryWidth)
	if m.architecture == "qwen2" {
		m.vector(prefix+"attn_q.bias", 0, m.width)
		m.vector(prefix+"attn_k.bias", 0, kvWidth)
		m.vector(prefix+"attn_v.bias", 0, kvWidth)
	}
	if m.architecture == "gemma3" {
		m.vector(prefix+"attn_q_norm.weight", attentionGain, m.headSize)
		m.vector(prefix+"attn_k_norm.weight", attentionGain, m.headSize)
		// Gemma multiplies its embedding by the root of its width, so the layers' outputs have to be as much larger.
		outputGain := residualGain * math.Sqrt(float64(m.width))
		m.vector(prefix+"post_attention_norm.weight", outputGain, m.width)
		m.vector(prefix+"post_ffw_norm.weight", outputGain, m.width)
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

// matrix adds a matrix whose values have the standard deviation spread. Random bytes serve directly as the
// quantized values, which is several times as fast as drawing floats and quantizing them.
func (m *Model) matrix(name string, spread float64, rows, columns int) {
	byteSpread := 256 / math.Sqrt(12)
	m.out.Add(gguf.Tensor{Name: name + ".weight", Shape: []int{rows, columns}, Type: gguf.Q8, Quantized: func(values []byte) float32 {
		_, _ = m.random.Read(values)
		// -128 is replaced so that the values have a mean of zero, and so that llama.cpp's kernels can negate any of them.
		for i, value := range values {
			if value == 0x80 {
				values[i] = 0
			}
		}
		return float32(spread / byteSpread)
	}})
}
