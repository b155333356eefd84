// Package checkup exercises an engine as a worker would, for `baton doctor`: it hands KV from
// one engine to another, and times the calls of a decode worker.
package checkup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

// promptTokens makes two full blocks and a short one.
const promptTokens = 2*kvtransfer.BlockTokens + 7

// Prefilled is the KV of the checkup's prompt, as one engine exported it.
type Prefilled struct {
	Blocks []Block
}

// Block is the KV of positions Start to End, without End.
type Block struct {
	Start, End int
	State      []byte
}

// prompt returns seeded tokens, which are the same on every engine of a model.
func prompt(e engine.Engine, seed uint64) []int32 {
	random := rand.New(rand.NewPCG(seed, 0))
	tokens := make([]int32, promptTokens)
	for i := range tokens {
		tokens[i] = random.Int32N(int32(e.Vocabulary().Size()))
	}
	return tokens
}

// compute replaces the first slot with the KV of tokens.
func compute(ctx context.Context, e engine.Engine, tokens []int32) error {
	e.Clear(0)
	start := 0
	for chunk := range slices.Chunk(tokens, int(e.Info().Capacity.GetBatchTokens())) {
		if _, err := e.Compute(ctx, []engine.Span{{Start: start, Tokens: chunk}}); err != nil {
			return fmt.Errorf("prefill: %w", err)
		}
		start += len(chunk)
	}
	return nil
}

// extents cuts a slot's first so many tokens as a hand-off does.
func extents(model *batonv1.Fingerprint, tokens int) []kvtransfer.Extent {
	return kvtransfer.NewChain(model, "", make([]int32, tokens)).Blocks(0, tokens)
}

// Prefill computes the prompt and exports it.
func Prefill(ctx context.Context, e engine.Engine) (p Prefilled, err error) {
	if err := compute(ctx, e, prompt(e, 1)); err != nil {
		return p, err
	}
	for _, extent := range extents(e.Info().Fingerprint, promptTokens) {
		state, err := e.Export(0, extent.Start, extent.End)
		if err != nil {
			return p, fmt.Errorf("export: %w", err)
		}
		p.Blocks = append(p.Blocks, Block{extent.Start, extent.End, state})
	}
	return p, nil
}

func (p Prefilled) importInto(e engine.Engine, slot int) error {
	e.Clear(slot)
	for _, block := range p.Blocks {
		if err := e.Import(slot, block.Start, block.End, block.State); err != nil {
			return fmt.Errorf("import: %w", err)
		}
	}
	return nil
}

// Receiver judges hand-offs to one engine.
type Receiver struct {
	engine engine.Engine
	// own is the logits after the engine's own prefill, and unrelated how far another prompt's lie from them.
	own       []float32
	unrelated float64
}

// NewReceiver computes what a hand-off should give, and what a useless one would.
func NewReceiver(ctx context.Context, e engine.Engine) (*Receiver, error) {
	r := &Receiver{engine: e}
	var logits [2][]float32
	for i := range logits {
		err := compute(ctx, e, prompt(e, uint64(i+1)))
		if err == nil {
			logits[i], err = r.step(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
	r.own, r.unrelated = logits[0], distance(logits[0], logits[1])
	if !(r.unrelated > 0) || math.IsInf(r.unrelated, 0) {
		return nil, fmt.Errorf("the logits after two unrelated prompts differ by %g, so the device computes wrongly", r.unrelated)
	}
	return r, nil
}

func (r *Receiver) step(ctx context.Context) ([]float32, error) {
	logits, err := r.engine.Compute(ctx, []engine.Span{{Start: promptTokens, Tokens: prompt(r.engine, 0)[:1], Logits: true}})
	if err != nil {
		return nil, fmt.Errorf("step: %w", err)
	}
	return slices.Clone(logits[0]), nil
}

// Deviation imports the KV and makes a step. It returns how far the logits lie from those after the engine's own prefill,
// on a scale where 1 is as far as after an unrelated prompt. That scale does not depend on the model.
func (r *Receiver) Deviation(ctx context.Context, p Prefilled) (float64, error) {
	if err := p.importInto(r.engine, 0); err != nil {
		return 0, err
	}
	logits, err := r.step(ctx)
	if err != nil {
		return 0, err
	}
	deviation := distance(logits, r.own) / r.unrelated
	if math.IsNaN(deviation) || math.IsInf(deviation, 0) {
		return 0, errors.New("the logits are not numbers")
	}
	return deviation, nil
}

// distance is the root of the mean squared difference.
func distance(a, b []float32) float64 {
	sum := 0.0
	for i := range a {
		difference := float64(a[i] - b[i])
		sum += difference * difference
	}
	return math.Sqrt(sum / float64(len(a)))
}
