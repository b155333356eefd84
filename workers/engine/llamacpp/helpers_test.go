package llamacpp

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

var check = testkit.Check

func TestMain(m *testing.M) {
	testkit.InstallEngine()
	m.Run()
}

// tryOpen opens an engine that lasts until the test ends. It uses only the CPU unless c names GPUs.
func tryOpen(t testing.TB, c Config) (*Engine, error) {
	t.Helper()
	c.Library = testkit.Library(t)
	c.CacheDir = cmp.Or(c.CacheDir, t.TempDir())
	if c.GPUs == nil {
		c.GPUs = []int{}
	}
	e, err := Open(t.Context(), c)
	if err == nil {
		t.Cleanup(e.Close)
	}
	return e, err
}

func open(t testing.TB, c Config) *Engine {
	t.Helper()
	e, err := tryOpen(t, c)
	check(t, err)
	return e
}

// prefill appends tokens to a slot, one batch at a time.
func prefill(t testing.TB, e *Engine, slot int, tokens []int32) {
	t.Helper()
	for chunk := range slices.Chunk(tokens, int(e.Info().Capacity.GetBatchTokens())) {
		_, err := e.Compute(t.Context(), []engine.Span{{Slot: slot, Start: e.lengths[slot], Tokens: chunk}})
		check(t, err)
	}
}

// step appends one token to a slot, and returns a copy of its logits.
func step(t testing.TB, e *Engine, slot int, token int32) []float32 {
	t.Helper()
	logits, err := e.Compute(t.Context(), []engine.Span{{Slot: slot, Start: e.lengths[slot], Tokens: []int32{token}, Logits: true}})
	check(t, err)
	return slices.Clone(logits[0])
}

// blocksOf divides a slot's tokens into the blocks that a hand-off sends.
func blocksOf(e *Engine, slot int) []kvtransfer.Extent {
	length := e.lengths[slot]
	return kvtransfer.NewChain(e.Info().Fingerprint, "", make([]int32, length)).HandOff(0)
}

// handOff copies a slot's KV to another engine, block by block as workers do. change, if set, alters each block on the
// way.
func handOff(t testing.TB, from *Engine, fromSlot int, to *Engine, toSlot int, change func(kvtransfer.Extent, []byte)) {
	t.Helper()
	for _, block := range blocksOf(from, fromSlot) {
		state, err := engine.ExportBlock(from, fromSlot, block)
		check(t, err)
		bound := to.Info().BlockBytes
		if block.IsCheckpoint() {
			bound = int(to.Info().CheckpointSize.At(block.End))
		}
		if len(state) > bound || cap(state) != len(state) {
			t.Fatalf("positions %d to %d take %d bytes, and a puller allows %d", block.Start, block.End, cap(state), bound)
		}
		if change != nil {
			change(block, state)
		}
		check(t, engine.ImportBlock(to, toSlot, block, state))
	}
}

// distance is the largest difference between two rows of logits.
func distance(a, b []float32) (largest float64) {
	for i := range a {
		largest = max(largest, math.Abs(float64(a[i]-b[i])))
	}
	return largest
}

func wantClose(t testing.TB, what string, got, want []float32, within float64) {
	t.Helper()
	if d := distance(got, want); math.IsNaN(d) || d > within {
		t.Errorf("%s: the logits are off by %g, more than %g", what, d, within)
	}
}

// roundingTolerance allows for the rounding of a different batch size or cell order. A tiny model's logits span about 25.
const roundingTolerance = 0.5
