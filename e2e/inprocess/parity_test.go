package inprocess

import (
	"math"
	"slices"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine/llamacpp"
)

const answerTokens = 12

// aroundBoundaries covers the prompt, and the prompt without its last token, at one
// below, at and one above each block boundary. Chunks and the window end at some of them.
func aroundBoundaries() []int {
	lengths := []int{2, 3}
	for _, boundary := range []int{64, testkit.Window, 128, 192, 256, 320, 384} {
		lengths = append(lengths, boundary-1, boundary, boundary+1, boundary+2)
	}
	return lengths
}

// lengthsThatDiffer returns the prompt lengths at which a split and a colocated cluster give different greedy tokens.
func lengthsThatDiffer(t *testing.T, split pair, colocated *cluster, lengths []int, prompt func(length int) []int32) (differing []int) {
	for _, length := range lengths {
		request := greedy(prompt(length), answerTokens)
		before := split.decode.counts()
		got := split.generate(request)
		want := colocated.generate(request)
		wantSplit(t, got)
		if after := split.decode.counts(); after.computed-before.computed != answerTokens || after.imported-before.imported != length-1 {
			t.Errorf("for %d tokens, the decode engine's counts went from %+v to %+v", length, before, after)
		}
		if r := want.GetRecord(); r.GetRoute() != "local" || int(r.GetPromptTokensOnDecode()) != length || r.GetKvBytes() != 0 {
			t.Errorf("the control for %d tokens was not colocated: %v", length, r)
		}
		if !slices.Equal(tokensOf(got), tokensOf(want)) {
			differing = append(differing, length)
		}
	}
	return differing
}

func seeded(length int) []int32 { return testkit.Prompt(length, length) }

// damageFirstBlock zeroes the ends of the last layers' values, and spares the header before each layer.
func damageFirstBlock(layers, bytes int) hooks {
	const layerHeader = 12
	return hooks{imports: func(start int, state []byte) error {
		for layer := 0; start == 0 && layer < layers; layer++ {
			end := len(state) - layer*(bytes+layerHeader)
			clear(state[end-bytes : end])
		}
		return nil
	}}
}

func TestSplitEqualsColocatedUnlessABlockIsDamaged(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		for _, kvType := range []string{"f16", "q8_0"} {
			t.Run(string(kind)+"/"+kvType, func(t *testing.T) {
				c := llamacpp.Config{Model: testkit.Tiny{Kind: kind}.Write(t), Batch: 128, KVType: kvType}
				split := newPair(t, c)
				colocated := newColocated(t, c)
				if differing := lengthsThatDiffer(t, split, colocated, aroundBoundaries(), seeded); len(differing) > 0 {
					t.Errorf("the tokens differ for prompts of %d", differing)
				}
				// The damage comes after the checksum's check, as if the prefill engine had exported a wrong block.
				damage := damageFirstBlock(1, 4000)
				if split.decode.Info().Fingerprint.GetCheckpoints() {
					damage = hooks{checkpoints: func(state []byte) error { return damageFirstBlock(1, 4000).imports(0, state) }}
				}
				split.decode.set(damage)
				if len(lengthsThatDiffer(t, split, colocated, []int{65, 66, 97}, seeded)) == 0 {
					t.Error("the check passes with a damaged block")
				}
				split.awaitIdle(split.prefill, split.decode)
			})
		}
	}
}

const passage = "The harbour master kept two ledgers. In the first she wrote the name of every boat that left, " +
	"the hour, the wind and the number of people aboard. In the second she wrote what came back: herring, timber, " +
	"letters, and once a piano. Visitors thought the first ledger dull, but the fishermen's wives asked for it " +
	"whenever the weather turned. One November evening a gale came up from the south-west, and by midnight every " +
	"line had been crossed out but one. She lit the lamp, put on her coat, walked to the end of the pier and " +
	"waited there until she could make out a small green light between the waves, and then she ran."

func TestDefaultModelSplitEqualsColocatedUnlessABlockIsDamaged(t *testing.T) {
	c := llamacpp.Config{Model: testkit.DefaultModel(t, "q8_0"), Context: 256, Slots: 1, Batch: 64}
	split := newPair(t, c)
	colocated := newColocated(t, c)
	tokens := testkit.Must(split.Tokenize(t.Context(), &batonv1.TokenizeRequest{Prompt: passage})).GetTokenIds()
	natural := func(length int) []int32 { return tokens[:length] }
	if differing := lengthsThatDiffer(t, split, colocated, []int{64, 65, 66, 130}, natural); len(differing) > 0 {
		t.Errorf("the tokens differ for prompts of %d", differing)
	}
	const layerBytes = 64 * 384
	split.decode.set(damageFirstBlock(15, layerBytes))
	if len(lengthsThatDiffer(t, split, colocated, []int{66}, natural)) == 0 {
		t.Error("the check passes with a damaged block")
	}
}

func TestEdgesBehaveAsColocated(t *testing.T) {
	const context = 320
	c := llamacpp.Config{Model: testkit.Tiny{Context: context}.Write(t), Batch: 128}
	split := newPair(t, c)
	colocated := newColocated(t, c)
	const stop, length = batonv1.FinishReason_FINISH_REASON_STOP, batonv1.FinishReason_FINISH_REASON_LENGTH
	always := func(token int32) map[int32]float64 { return map[int32]float64{token: 100} }
	for name, edge := range map[string]struct {
		prompt     int
		parameters *batonv1.Parameters
		tokens     int
		reason     batonv1.FinishReason
		silent     bool
	}{
		"max_tokens 1":        {100, &batonv1.Parameters{MaxTokens: new(int32(1)), IgnoreEos: true}, 1, length, false},
		"max_tokens 2":        {100, &batonv1.Parameters{MaxTokens: new(int32(2)), IgnoreEos: true}, 2, length, false},
		"an end token first":  {100, &batonv1.Parameters{LogitBias: always(testkit.EndToken)}, 1, stop, true},
		"a stop string first": {100, &batonv1.Parameters{LogitBias: always('x'), Stop: []string{"x"}}, 1, stop, true},
		"ignored end tokens": {100, &batonv1.Parameters{LogitBias: always(testkit.EndToken), IgnoreEos: true, MaxTokens: new(int32(3))}, 3,
			length, true},
		"a one-token prompt":   {1, &batonv1.Parameters{MaxTokens: new(int32(5)), IgnoreEos: true}, 5, length, false},
		"a full context":       {context, &batonv1.Parameters{MaxTokens: new(int32(5)), IgnoreEos: true}, 1, length, false},
		"output that fills it": {context - 9, &batonv1.Parameters{MaxTokens: new(int32(math.MaxInt32)), IgnoreEos: true}, 10, length, false},
	} {
		t.Run(name, func(t *testing.T) {
			edge.parameters.Seed = new(int64(5))
			request := &batonv1.GenerateRequest{PromptTokenIds: seeded(edge.prompt), Parameters: edge.parameters}
			got := split.generate(request)
			wantSameAnswer(t, got, colocated.generate(request))
			answer := got.GetChoices()[0]
			if len(answer.GetTokenIds()) != edge.tokens || answer.GetFinishReason() != edge.reason || edge.silent != (answer.GetText() == "") {
				t.Errorf("got %v", answer)
			}
			if r := got.GetRecord(); edge.prompt > 1 {
				wantSplit(t, got)
			} else if r.GetRoute() != "local" || len(r.GetFallbacks()) > 0 {
				t.Errorf("one token has nothing to hand over, but got %v", r)
			}
			split.awaitIdle(split.prefill, split.decode)
		})
	}
}

func TestStagesAddUpToTTFT(t *testing.T) {
	for route, c := range map[string]*cluster{"split": newPair(t, tiny(t)).cluster, "local": newColocated(t, tiny(t))} {
		record := c.generate(greedy(seeded(500), 5)).GetRecord()
		s := record.GetStagesMs()
		sum := s.GetAdmit() + s.GetTokenize() + s.GetQueue() + s.GetPrefill() + s.GetTransfer() + s.GetFirstStep()
		if math.Abs(sum-record.GetTtftMs()) > 1e-6 || s.GetPrefill() <= 0 || s.GetFirstStep() <= 0 || record.GetItlMs() == nil ||
			record.GetRoute() != route || record.GetDecodeWorker() != "decode" || (record.GetPrefillWorker() == "prefill") != (route == "split") {
			t.Errorf("the %s record is %v", route, record)
		}
	}
}
