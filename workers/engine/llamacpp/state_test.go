package llamacpp

import (
	"fmt"
	"slices"
	"testing"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
)

func forEachKind(t *testing.T, test func(t *testing.T, c Config)) {
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			test(t, Config{Model: testkit.Tiny{Kind: kind}.Write(t), Context: 1024, Slots: 4, Batch: 128})
		})
	}
}

func TestImportedKVGivesTheSameLogits(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		for _, kvType := range []string{"f16", "q8_0"} {
			c.KVType = kvType
			from, to := open(t, c), open(t, c)
			for _, boundary := range []int{2, 64, testkit.Window, 128, 256, 512} {
				for length := boundary - 1; length <= boundary+1; length++ {
					prefill(t, from, 1, testkit.Prompt(length, length))
					handOff(t, from, 1, to, 2, nil)
					// Importing reorders a sliding window's cells, so attention sums them in another order.
					within := 0.0
					if from.model.traits.window > 0 && length > testkit.Window {
						within = roundingTolerance
					}
					for token := range int32(3) {
						wantClose(t, fmt.Sprintf("%s, %d tokens", c.KVType, length), step(t, to, 2, token), step(t, from, 1, token), within)
					}
					from.Clear(1)
					to.Clear(2)
				}
			}
		}
	})
}

// Without this control, equal logits could mean that the model ignores its KV.
func TestDamagedKVGivesOtherLogits(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		from, to := open(t, c), open(t, c)
		prefill(t, from, 0, testkit.Prompt(1, 128))
		handOff(t, from, 0, to, 0, func(block kvtransfer.Extent, state []byte) {
			if block.IsCheckpoint() || block.Start == 0 && from.layout == blocksOnly {
				clear(state[len(state)-8000:])
			}
		})
		if d := distance(step(t, to, 0, 7), step(t, from, 0, 7)); d <= roundingTolerance {
			t.Errorf("damage moved the logits by only %g", d)
		}
	})
}

func TestImportIntoAFragmentedNearlyFullCache(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		from, to := open(t, c), open(t, c)
		// Interleaving leaves the free cells scattered once two of the slots are cleared.
		for round := range 25 {
			for slot := range 4 {
				prefill(t, to, slot, testkit.Prompt(round*4+slot, 10))
			}
		}
		to.Clear(0)
		to.Clear(2)
		for round := range 25 {
			prefill(t, from, 1, testkit.Prompt(round*4+1, 10))
		}
		prefill(t, from, 0, testkit.Prompt(9, 520))
		handOff(t, from, 0, to, 0, nil)
		wantClose(t, "the imported sequence", step(t, to, 0, 5), step(t, from, 0, 5), roundingTolerance)
		wantClose(t, "a sequence that was already there", step(t, to, 1, 5), step(t, from, 1, 5), roundingTolerance)
	})
}

func TestARefusedImportLeavesTheEngineUsable(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		from, to := open(t, c), open(t, c)
		prefill(t, from, 0, testkit.Prompt(1, 64))
		prefill(t, from, 1, testkit.Prompt(2, 30))
		prefill(t, to, 1, testkit.Prompt(2, 30))
		state := testkit.Must(from.Export(0, 0, 64))
		for name, err := range map[string]error{
			"empty":            to.Import(0, 0, 64, nil),
			"cut short":        to.Import(0, 0, 64, state[:len(state)/2]),
			"too long":         to.Import(0, 0, 64, slices.Concat(state, []byte{0})),
			"other positions":  to.Import(0, 0, 60, state),
			"after a gap":      to.Import(0, 64, 128, state),
			"a doubled block":  to.Import(1, 30, 94, state),
			"past the context": to.Import(0, 0, 5000, state),
			"no such slot":     to.Import(4, 0, 64, state),
		} {
			if err == nil {
				t.Errorf("%s: the import was accepted", name)
			}
		}
		handOff(t, from, 0, to, 0, nil)
		wantClose(t, "the next import", step(t, to, 0, 3), step(t, from, 0, 3), roundingTolerance)
		wantClose(t, "a sequence that was already there", step(t, to, 1, 3), step(t, from, 1, 3), roundingTolerance)
	})
}

func TestDefaultModelHandOffIsBitExact(t *testing.T) {
	c := Config{Model: testkit.DefaultModel(t, "q8_0"), CacheDir: testkit.CacheDir(), Context: 256, Slots: 1}
	from, to := open(t, c), open(t, c)
	tokens := from.Vocabulary().Tokenize(string(slices.Repeat([]byte("The keeper lit the lamp at dusk and wound the clock. "), 12)))
	prefill(t, from, 0, tokens[:129])
	handOff(t, from, 0, to, 0, nil)
	wantClose(t, "the default model", step(t, to, 0, tokens[129]), step(t, from, 0, tokens[129]), 0)
}

// Prefill and decode workers have different numbers of slots and batch sizes, which set the size of a sliding window's cache.
func TestLongPromptsFillEverySlotOfASmallerEngine(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			model := testkit.Tiny{Kind: kind}.Write(t)
			from := open(t, Config{Model: model, Context: 4096, Slots: 16, Batch: 1024})
			to := open(t, Config{Model: model, Context: 4096, Slots: 4, Batch: 64})
			for slot := range 4 {
				prefill(t, from, 0, testkit.Prompt(slot, 1000))
				handOff(t, from, 0, to, slot, nil)
				wantClose(t, fmt.Sprint("slot ", slot), step(t, to, slot, 1), step(t, from, 0, 1), roundingTolerance)
				from.Clear(0)
			}
		})
	}
}

func TestPreparedBuffersAreBoundedAndNeverShared(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		e := open(t, c)
		prepared := 0
		prefill(t, e, 0, testkit.Prompt(1, 64))
		want := testkit.Must(e.Export(0, 0, 64))
		for e.Prepare() {
			prepared++
		}
		first, second := testkit.Must(e.Export(0, 0, 64)), testkit.Must(e.Export(0, 0, 64))
		clear(first)
		if !slices.Equal(second, want) || prepared > maxReadyBlocks || !e.Prepare() {
			t.Errorf("after %d buffers, an export differs or none was used", prepared)
		}
	})
}
