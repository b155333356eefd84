package llamacpp

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

var checkpointKinds = []testkit.Kind{testkit.SlidingWindow, testkit.Recurrent, testkit.Hybrid, testkit.Convolutional}

// wantNoCompute checks that slot 0 lacks its checkpoint, and that the engine therefore refuses to go on.
func wantNoCompute(t *testing.T, e *Engine) {
	t.Helper()
	_, err := e.Compute(t.Context(), []engine.Span{{Start: e.lengths[0], Tokens: []int32{1}}})
	testkit.WantError(t, err, "lacks its checkpoint")
	_, err = e.ExportCheckpoint(0)
	testkit.WantError(t, err, "has no checkpoint")
}

func TestWhichModelsHaveCheckpoints(t *testing.T) {
	for _, kind := range append(testkit.Kinds(), testkit.Convolutional) {
		f := open(t, Config{Model: testkit.Tiny{Kind: kind}.Write(t)}).Info().Fingerprint
		if f.GetCheckpoints() != slices.Contains(checkpointKinds, kind) || f.GetWholeState() {
			t.Errorf("%s has the fingerprint %v", kind, f)
		}
	}
}

func TestOnlyTheCheckpointHasTheSlidingWindow(t *testing.T) {
	// At 1,000 tokens, the window's cache has wrapped around.
	for _, length := range []int{1, testkit.Window, testkit.Window + 1, 1000} {
		e := open(t, Config{Model: testkit.Tiny{Kind: testkit.SlidingWindow}.Write(t), Slots: 4, Batch: 64})
		prefill(t, e, 0, testkit.Prompt(1, length))
		for _, block := range blocksOf(e, 0) {
			want := block.Tokens()
			if block.IsCheckpoint() {
				want = min(length, testkit.Window)
			}
			caches := cachesOf(t, e, block, testkit.Must(engine.ExportBlock(e, 0, block)), plainF16)
			if len(caches) != 1 || caches[0].cellCount != want {
				t.Errorf("positions %d to %d have %d caches, or not %d cells", block.Start, block.End, len(caches), want)
			}
		}
	}
}

func TestAMissingOrMisplacedCheckpointIsRefused(t *testing.T) {
	for _, kind := range checkpointKinds {
		e := open(t, Config{Model: testkit.Tiny{Kind: kind}.Write(t), Context: 1024, Slots: 2})
		prefill(t, e, 1, testkit.Prompt(1, 50))
		early := testkit.Must(e.ExportCheckpoint(1))
		prefill(t, e, 1, testkit.Prompt(2, 14))
		block, checkpoint := testkit.Must(e.Export(1, 0, 64)), testkit.Must(e.ExportCheckpoint(1))
		for name, state := range map[string][]byte{
			"an earlier one":               early,
			"an earlier one, relabelled":   slices.Concat(checkpoint[:labelBytes], early[labelBytes:]),
			"a block":                      block,
			"one cut short":                checkpoint[:len(checkpoint)/2],
			"the state of an empty window": slices.Concat(checkpoint[:labelBytes], e.emptyPartial),
			"nothing":                      nil,
		} {
			e.Clear(0)
			check(t, e.Import(0, 0, 64, block))
			wantNoCompute(t, e)
			if e.ImportCheckpoint(0, 64, state) == nil {
				t.Errorf("%s: %s was accepted", kind, name)
			}
			wantNoCompute(t, e)
		}
		e.Clear(0)
		if e.ImportCheckpoint(0, 64, checkpoint) == nil {
			t.Errorf("%s: a checkpoint without its blocks was accepted", kind)
		}
	}
}

// A slot goes on from a checkpoint inside the blocks that it has imported, or inside the tokens that it has computed.
func TestASlotGoesBackToAnyCheckpoint(t *testing.T) {
	for _, kind := range checkpointKinds {
		c := Config{Model: testkit.Tiny{Kind: kind}.Write(t), Context: 1024, Slots: 2, Batch: 128}
		from, to := open(t, c), open(t, c)
		testkit.SlowProperty(t, 50, func(r *rapid.T) {
			tokens := testkit.Prompt(1, rapid.IntRange(1, 300).Draw(r, "tokens"))
			position := rapid.IntRange(1, len(tokens)).Draw(r, "position")
			from.Clear(0)
			prefill(t, from, 0, tokens[:position])
			checkpoint := testkit.Must(from.ExportCheckpoint(0))
			from.Clear(1)
			handOff(t, from, 0, from, 1, nil)
			prefill(t, from, 1, tokens[position:])
			to.Clear(0)
			handOff(t, from, 1, to, 0, nil)
			if rapid.Bool().Draw(r, "computes") {
				step(t, to, 0, 3)
			}
			check(t, to.Truncate(0, position))
			check(t, to.ImportCheckpoint(0, position, checkpoint))
			wantClose(t, fmt.Sprint(kind, " at ", position), step(t, to, 0, 5), step(t, from, 0, 5), roundingTolerance)
		})
	}
}

func TestAModelThatFailsTheRoundTripMovesWhole(t *testing.T) {
	for name, c := range map[string]struct {
		kind   testkit.Kind
		damage func(*Engine)
		want   string
	}{
		"an import fails":                   {testkit.Hybrid, func(e *Engine) { e.emptyPartial = nil }, "refused the KV"},
		"the blocks lack part of the state": {testkit.Hybrid, func(e *Engine) { e.layout = blocksOnly }, "positions"},
		"ranges cannot be copied":           {testkit.SlidingWindow, func(e *Engine) { e.layout = wholeCheckpoint }, "cannot copy a range"},
	} {
		config := Config{Model: testkit.Tiny{Kind: c.kind}.Write(t), Context: 1024, Slots: 2}
		e := open(t, config)
		c.damage(e)
		sample, why, err := settleLayout(t.Context(), e)
		check(t, err)
		testkit.WantError(t, why, c.want)
		e.info.CheckpointSize = sample.checkpointSize(e.slots)
		prefill(t, e, 1, testkit.Prompt(1, 300))
		handOff(t, e, 1, e, 0, func(block kvtransfer.Extent, state []byte) {
			testkit.Must(e.Convert(state, plainF16, rotatedQ8))
			if !block.IsCheckpoint() && len(state) != labelBytes {
				t.Errorf("%s: a block has %d bytes", name, len(state))
			}
		})
		wantClose(t, name, step(t, e, 0, 1), step(t, e, 1, 1), roundingTolerance)
		check(t, e.Truncate(0, 300))
		wantNoCompute(t, e)
	}
}

func TestTheRoundTripNoticesWrongLogits(t *testing.T) {
	e := open(t, Config{Model: testkit.Tiny{}.Write(t), Slots: 2})
	prefill(t, e, 0, testkit.Prompt(1, 64))
	prefill(t, e, 1, testkit.Prompt(2, 64))
	right, wrong := step(t, e, 0, 1), step(t, e, 1, 1)
	check(t, compareLogits(right, right))
	testkit.WantError(t, compareLogits(wrong, right), "logits are off")
}
