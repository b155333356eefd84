package llamacpp

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func openPair(t *testing.T, c Config) *Pair {
	t.Helper()
	c.Library = testkit.Library(t)
	c.CacheDir = t.TempDir()
	if c.GPUs == nil {
		c.GPUs = []int{}
	}
	pair, err := OpenPair(t.Context(), c, c)
	check(t, err)
	t.Cleanup(pair.Close)
	return pair
}

// wantPausesToChangeNothing steps a stream in every pause of a prefill, and compares both with runs that have no pause.
func wantPausesToChangeNothing(t *testing.T, c Config) {
	c.Context = 512
	c.Slots = 2
	c.Batch = 128
	pair := openPair(t, c)
	prompt, chat := testkit.Prompt(1, 300), testkit.Prompt(2, 20)
	prefill(t, pair.prefill, 0, prompt)
	want := step(t, pair.prefill, 0, 5)
	pair.prefill.Clear(0)

	prefill(t, pair.decode, 0, chat)
	var inPauses [][]float32
	pair.Prefill().OnPause(func() { inPauses = append(inPauses, step(t, pair.decode, 0, 7)) })
	prefill(t, pair.prefill, 0, prompt)
	pair.Prefill().OnPause(nil)
	wantClose(t, "the prefill", step(t, pair.prefill, 0, 5), want, 0)
	if len(inPauses) < 3 || pair.prefill.Info().Pauses == 0 {
		t.Fatalf("three chunks had %d pauses", len(inPauses))
	}

	pair.decode.Clear(0)
	prefill(t, pair.decode, 0, chat)
	for _, logits := range inPauses {
		wantClose(t, "a step", logits, step(t, pair.decode, 0, 7), 0)
	}
}

func TestStepsInsideAPrefillChangeNoLogit(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) { wantPausesToChangeNothing(t, Config{Model: testkit.Tiny{Kind: kind}.Write(t)}) })
	}
}

func TestAPrefillThatIsCancelledInAPauseSparesTheOtherEngine(t *testing.T) {
	pair := openPair(t, Config{Model: testkit.Tiny{}.Write(t), Context: 512, Batch: 128})
	want := step(t, pair.decode, 0, 7)
	pair.decode.Clear(0)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var got []float32
	pair.Prefill().OnPause(func() {
		if ctx.Err() == nil {
			cancel()
			got = step(t, pair.decode, 0, 7)
		}
	})
	// The abort flag is set by another goroutine, so a call this short may also run to its end.
	if _, err := pair.prefill.Compute(ctx, []engine.Span{{Tokens: testkit.Prompt(1, 128)}}); err != nil && !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	if !slices.Equal(got, want) {
		t.Error("the step in the pause gave other logits")
	}
	pair.prefill.Clear(0)
	prefill(t, pair.prefill, 0, testkit.Prompt(1, 128))
}
