// Package checkup exercises engines as workers would, for `baton doctor`. It checks that KV which one engine exports gives
// the right logits in another, and it times the engine calls of a decode worker.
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

// promptTokens is the length of the test prompt: two full blocks and a partial one.
const promptTokens = 2*kvtransfer.BlockTokens + 7

// The seeds of the token that continues a prompt, of the prompt that is handed off, and of a prompt to compare it with.
const (
	stepSeed = iota
	promptSeed
	unrelatedSeed
)

// Prefilled is the KV of the test prompt, as one engine exported it.
type Prefilled struct {
	Blocks []Block
}

// Block is the KV of the positions from Start up to, but not including, End. If the two are equal, it is the checkpoint there.
type Block struct {
	Start, End int
	State      []byte
}

// prompt returns pseudo-random tokens, which are the same on every engine of a model.
func prompt(e engine.Engine, seed uint64) []int32 {
	random := rand.New(rand.NewPCG(seed, 0))
	tokens := make([]int32, promptTokens)
	for i := range tokens {
		tokens[i] = random.Int32N(int32(e.Vocabulary().Size()))
	}
	return tokens
}

// prefillSlot replaces the contents of slot 0 with the KV of tokens.
func prefillSlot(ctx context.Context, e engine.Engine, tokens []int32) error {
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

// blocksOf divides a sequence of that many tokens into the blocks that a hand-off would send.
func blocksOf(model *batonv1.Fingerprint, tokens int) []kvtransfer.Extent {
	return kvtransfer.NewChain(model, "", make([]int32, tokens)).HandOff(0)
}

// Prefill computes the test prompt and exports its KV.
func Prefill(ctx context.Context, e engine.Engine) (p Prefilled, err error) {
	if err := prefillSlot(ctx, e, prompt(e, promptSeed)); err != nil {
		return p, err
	}
	for _, extent := range blocksOf(e.Info().Fingerprint, promptTokens) {
		state, err := engine.ExportBlock(e, 0, extent)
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
		if err := engine.ImportBlock(e, slot, kvtransfer.Extent{Start: block.Start, End: block.End}, block.State); err != nil {
			return fmt.Errorf("import: %w", err)
		}
	}
	return nil
}

// Receiver checks hand-offs to one engine.
type Receiver struct {
	engine engine.Engine
	// reference is the logits of a step after the engine has prefilled the prompt itself.
	reference []float32
	// unrelatedDistance is how far the logits after an unrelated prompt lie from reference.
	unrelatedDistance float64
}

// NewReceiver computes the logits that a correct hand-off to e should give, and those that the wrong KV would give.
func NewReceiver(ctx context.Context, e engine.Engine) (*Receiver, error) {
	reference, err := logitsAfter(ctx, e, promptSeed)
	if err != nil {
		return nil, err
	}
	unrelated, err := logitsAfter(ctx, e, unrelatedSeed)
	if err != nil {
		return nil, err
	}
	d := distance(reference, unrelated)
	if d == 0 || !isFinite(d) {
		return nil, fmt.Errorf("the logits after two unrelated prompts differ by %g, so the device computes wrongly", d)
	}
	return &Receiver{engine: e, reference: reference, unrelatedDistance: d}, nil
}

// logitsAfter prefills the prompt of a seed, and returns the logits of one step after it.
func logitsAfter(ctx context.Context, e engine.Engine, seed uint64) ([]float32, error) {
	if err := prefillSlot(ctx, e, prompt(e, seed)); err != nil {
		return nil, err
	}
	return step(ctx, e)
}

// step continues slot 0, which must hold a prompt, with a fixed token and returns a copy of the logits.
func step(ctx context.Context, e engine.Engine) ([]float32, error) {
	logits, err := e.Compute(ctx, []engine.Span{{Start: promptTokens, Tokens: prompt(e, stepSeed)[:1], Logits: true}})
	if err != nil {
		return nil, fmt.Errorf("step: %w", err)
	}
	return slices.Clone(logits[0]), nil
}

// Deviation imports the KV, runs one step, and returns how far the logits lie from those after the engine's own prefill.
// The scale does not depend on the model: 0 is identical, and 1 is as far off as after an unrelated prompt.
func (r *Receiver) Deviation(ctx context.Context, p Prefilled) (float64, error) {
	if err := p.importInto(r.engine, 0); err != nil {
		return 0, err
	}
	logits, err := step(ctx, r.engine)
	if err != nil {
		return 0, err
	}
	deviation := distance(logits, r.reference) / r.unrelatedDistance
	if !isFinite(deviation) {
		return 0, errors.New("the logits are not numbers")
	}
	return deviation, nil
}

// distance returns the root mean square of the differences.
func distance(a, b []float32) float64 {
	sum := 0.0
	for i := range a {
		difference := float64(a[i] - b[i])
		sum += difference * difference
	}
	return math.Sqrt(sum / float64(len(a)))
}

func isFinite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }
