package llamacpp

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

// draftSpan returns a span that continues slot 0, in which all tokens but the first are drafts.
func draftSpan(e *Engine, tokens []int32) engine.Span {
	return engine.Span{Start: e.lengths[0], Tokens: tokens, Logits: true, Drafts: len(tokens) - 1}
}

// steps appends tokens to slot 0 one at a time, and returns all their logits.
func steps(t testing.TB, e *Engine, tokens []int32) (logits []float32) {
	t.Helper()
	for _, token := range tokens {
		logits = append(logits, step(t, e, 0, token)...)
	}
	return logits
}

func TestDraftsGiveTheLogitsOfSingleSteps(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		together, alone := open(t, c), open(t, c)
		// The spans are out of slot order and of unequal lengths, so llama.cpp sorts and splits them. Together they fill the
		// batch.
		spans := []engine.Span{{Slot: 2, Drafts: 4}, {Slot: 0, Drafts: 0}, {Slot: 3, Drafts: 2}, {Slot: 1, Drafts: 101}}
		for i, length := range []int{5, 1, 20, 102} {
			spans[i].Tokens = testkit.Prompt(i, length)
			spans[i].Logits = true
		}
		for i, logits := range testkit.Must(together.Compute(t.Context(), spans)) {
			span := spans[i]
			if len(logits) != (span.Drafts+1)*testkit.VocabularySize {
				t.Fatalf("%d drafts gave %d logits", span.Drafts, len(logits))
			}
			want := steps(t, alone, span.Tokens)
			wantClose(t, fmt.Sprint("slot ", span.Slot), logits, want[len(want)-len(logits):], roundingTolerance)
			alone.Clear(0)
		}
	})
}

func TestOnlyChunksArePadded(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	for kvType, tile := range map[string]int{kvF16: tileTokens, kvQ8: 0} {
		e := open(t, Config{Model: model, KVType: kvType, Context: 1024})
		prefill(t, e, 0, testkit.Prompt(2, 512))
		if e.Info().ChunkTile != tile {
			t.Errorf("%s: the tile size is %d", kvType, e.Info().ChunkTile)
		}
		for drafts, want := range map[int]int{49: 50, 48: max(50, tile)} {
			span := draftSpan(e, testkit.Prompt(1, 50))
			span.Drafts = drafts
			testkit.Must(e.Compute(t.Context(), []engine.Span{span}))
			if ran := int(e.batch.NTokens); ran != want {
				t.Errorf("%s: 50 tokens with %d drafts ran as %d", kvType, drafts, ran)
			}
		}
	}
}

func TestTruncateForgetsRejectedDrafts(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		e, untouched := open(t, c), open(t, c)
		prompt := testkit.Prompt(1, 70)
		prefill(t, e, 0, prompt)
		if e.Info().Rollback == engine.NeverRollsBack {
			check(t, e.Truncate(0, 69))
			wantNoCompute(t, e)
			return
		}
		testkit.WantError(t, e.Truncate(4, 0), "no slot 4")
		testkit.WantError(t, e.Truncate(0, -1), "cut to -1")
		testkit.WantError(t, e.Truncate(0, 71), "cut to 71")
		check(t, e.Truncate(0, 70))

		testkit.Must(e.Compute(t.Context(), []engine.Span{draftSpan(e, testkit.Prompt(2, 30))}))
		check(t, e.Truncate(0, 72))
		prefill(t, untouched, 0, slices.Concat(prompt, testkit.Prompt(2, 2)))
		if got, want := testkit.Must(e.Export(0, 64, 72)), testkit.Must(untouched.Export(0, 64, 72)); len(got) != len(want) {
			t.Errorf("the last block takes %d bytes, not %d", len(got), len(want))
		}
		later := testkit.Prompt(3, 30)
		wantClose(t, "after the cut", steps(t, e, later), steps(t, untouched, later), roundingTolerance)

		check(t, e.Truncate(0, 0))
		wantClose(t, "after cutting all", step(t, e, 0, 1), step(t, untouched, 1, 1), roundingTolerance)
	})
}

// Other sequences keep the sliding window's cache full, so that its cells are overwritten as soon as they can be.
func TestEveryStepCanTakeItsDraftsBack(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.SlidingWindow, testkit.Convolutional} {
		c := Config{Model: testkit.Tiny{Kind: kind}.Write(t), Context: 2048, Slots: 3, Batch: 64, Speculate: true}
		e, untouched := open(t, c), open(t, c)
		if e.Info().Rollback == engine.NeverRollsBack {
			t.Fatalf("%s cannot speculate", kind)
		}
		for round := range 200 {
			tokens, accepted := testkit.Prompt(round, 1+cmp.Or(e.Info().MaxDrafts, 5)), round%3
			other := engine.Span{Slot: 1 + round%2, Start: e.lengths[1+round%2], Tokens: tokens[:1+round%3], Logits: true, Drafts: round % 3}
			got := slices.Clone(testkit.Must(e.Compute(t.Context(), []engine.Span{draftSpan(e, tokens), other}))[0])
			want := steps(t, untouched, tokens[:1+accepted])
			wantClose(t, fmt.Sprint(kind, ", round ", round), got[:len(want)], want, roundingTolerance)
			check(t, e.Truncate(0, untouched.lengths[0]))
			if round%10 == 0 {
				// What is exported right after a rollback must be the state that it went back to.
				untouched.Clear(0)
				handOff(t, e, 0, untouched, 0, nil)
			}
		}
		check(t, e.Truncate(0, 100))
		wantNoCompute(t, e)
	}
}

// BenchmarkDrafts compares, on the default model, one batch that checks drafts with as many single steps.
func BenchmarkDrafts(b *testing.B) {
	for _, threads := range []int{1, 2} {
		for _, kvType := range []string{kvF16, kvQ8} {
			b.Run(fmt.Sprintf("threads=%d/%s", threads, kvType), func(b *testing.B) {
				e := open(b, Config{
					Model: testkit.DefaultModel(b, "q8_0"), CacheDir: testkit.CacheDir(), Context: 2048, Slots: 1, Threads: threads, KVType: kvType,
				})
				text := prose(b, e, 1024)
				for _, cached := range []int{128, 1000} {
					prefill(b, e, 0, text[e.lengths[0]:cached])
					for length := 2; length <= 9; length++ {
						b.Run(fmt.Sprintf("cached=%d/tokens=%d", cached, length), func(b *testing.B) { benchmarkDrafts(b, e, text[cached:][:length]) })
					}
				}
			})
		}
	}
}

func benchmarkDrafts(b *testing.B, e *Engine, tokens []int32) {
	cached := e.lengths[0]
	want := steps(b, e, tokens)
	check(b, e.Truncate(0, cached))
	run := func(tokens []int32) ([]float32, time.Duration) {
		start := time.Now()
		logits := testkit.Must(e.Compute(b.Context(), []engine.Span{draftSpan(e, tokens)}))
		took := time.Since(start)
		check(b, e.Truncate(0, cached))
		return logits[0], took
	}
	var single, batch []time.Duration
	var off float64
	for b.Loop() {
		_, one := run(tokens[:1])
		got, all := run(tokens)
		single = append(single, one)
		batch = append(batch, all)
		off = distance(got, want)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(slices.Min(single).Seconds()*1000, "ms/step")
	b.ReportMetric(float64(slices.Min(batch))/float64(slices.Min(single)), "steps/batch")
	b.ReportMetric(off, "logit-error")
}
