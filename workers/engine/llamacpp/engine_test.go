package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func TestBadSpansAreRefused(t *testing.T) {
	e := open(t, Config{Model: testkit.Tiny{Context: 256}.Write(t), Slots: 2, Batch: 64})
	prefill(t, e, 0, testkit.Prompt(1, 250))
	one := []int32{1}
	for want, spans := range map[string][]engine.Span{
		"not 0":                        nil,
		"no tokens":                    {{Slot: 1}},
		"id -1 is outside":             {{Slot: 1, Tokens: []int32{-1}}},
		"id 259 is outside":            {{Slot: 1, Tokens: []int32{testkit.VocabularySize}}},
		"no slot 2":                    {{Slot: 2, Tokens: one}},
		"no slot -1":                   {{Slot: -1, Tokens: one}},
		"251 to 252 do not continue":   {{Start: 251, Tokens: one}},
		"249 to 250 do not continue":   {{Start: 249, Tokens: one}},
		"past the context":             {{Start: 250, Tokens: testkit.Prompt(1, 7)}},
		"0 to 0 drafts, not 1":         {{Slot: 1, Tokens: one, Logits: true, Drafts: 1}},
		"0 to 0 drafts, not -1":        {{Slot: 1, Tokens: one, Logits: true, Drafts: -1}},
		"asks for no logits":           {{Slot: 1, Tokens: []int32{1, 2}, Drafts: 1}},
		"twice":                        {{Slot: 1, Tokens: one}, {Slot: 1, Tokens: one}},
		"holds 1 to 64 tokens, not 65": {{Slot: 1, Tokens: testkit.Prompt(1, 65)}},
	} {
		_, err := e.Compute(t.Context(), spans)
		testkit.WantError(t, err, want)
	}
	if len(step(t, e, 0, 1)) != testkit.VocabularySize {
		t.Error("the engine no longer gives logits")
	}
}

func TestBatchedSequencesDoNotAffectEachOther(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		alone, together := open(t, c), open(t, c)
		var prompts, steps []engine.Span
		for slot := range 4 {
			prompt := testkit.Prompt(slot, 5+slot*9)
			prompts = append(prompts, engine.Span{Slot: slot, Tokens: prompt})
			steps = append(steps, engine.Span{Slot: slot, Start: len(prompt), Tokens: []int32{9}, Logits: true})
		}
		testkit.Must(together.Compute(t.Context(), prompts))
		for slot, logits := range testkit.Must(together.Compute(t.Context(), steps)) {
			prefill(t, alone, 0, prompts[slot].Tokens)
			wantClose(t, fmt.Sprint("slot ", slot), logits, step(t, alone, 0, 9), roundingTolerance)
			alone.Clear(0)
		}
	})
}

func TestPaddingChangesNothing(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.Dense, testkit.SlidingWindow} {
		c := Config{Model: testkit.Tiny{Kind: kind}.Write(t), Context: 1024, Slots: 1}
		padded, plain := open(t, c), open(t, c)
		plain.padShortChunks = false
		// The last chunk ends one token short of a full cache.
		for i, length := range []int{63, 449, 63, 40, 39, 306, 63} {
			chunk := testkit.Prompt(i, length)
			prefill(t, padded, 0, chunk)
			prefill(t, plain, 0, chunk)
			// The first chunk has too little context for padding to pay, and the fifth is too short.
			if ran := int(padded.batch.NTokens); ran != []int{63, 449, 64, 64, 39, 306, 64}[i] {
				t.Errorf("%s: a chunk of %d ran as %d tokens", kind, length, ran)
			}
		}
		wantClose(t, string(kind), step(t, padded, 0, 1), step(t, plain, 0, 1), roundingTolerance)
	}
}

func TestACancelledChunkLeavesTheEngineUsable(t *testing.T) {
	forEachKind(t, func(t *testing.T, c Config) {
		e, untouched := open(t, c), open(t, c)
		prefill(t, e, 1, testkit.Prompt(2, 70))
		prefill(t, untouched, 1, testkit.Prompt(2, 70))
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := e.Compute(ctx, []engine.Span{{Tokens: testkit.Prompt(1, 128)}}); !errors.Is(err, context.Canceled) {
			t.Fatalf("a cancelled chunk gave %v", err)
		}
		e.Clear(0)
		prefill(t, e, 0, testkit.Prompt(3, 100))
		prefill(t, untouched, 0, testkit.Prompt(3, 100))
		for slot := range 2 {
			wantClose(t, fmt.Sprint("slot ", slot), step(t, e, slot, 1), step(t, untouched, slot, 1), roundingTolerance)
		}
	})
}

// BenchmarkShortChunk shows, on the default model, where padding a chunk to a tile pays.
func BenchmarkShortChunk(b *testing.B) {
	e := open(b, Config{Model: testkit.DefaultModel(b, "q8_0"), CacheDir: testkit.CacheDir(), Context: 2048, Slots: 1})
	for _, cached := range []int{0, 512, 1024} {
		e.Clear(0)
		prefill(b, e, 0, testkit.Prompt(1, cached))
		state, _ := e.Export(0, 0, cached)
		for _, length := range []int{8, 16, 32, 40, 48, 63, tileTokens} {
			b.Run(fmt.Sprintf("cached=%d/unpadded=%d", cached, length), func(b *testing.B) {
				e.padShortChunks = false
				for b.Loop() {
					e.Clear(0)
					if cached > 0 {
						check(b, e.Import(0, 0, cached, state))
					}
					prefill(b, e, 0, testkit.Prompt(2, length))
				}
			})
		}
	}
}
