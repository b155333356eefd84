package sampling

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"gonum.org/v1/gonum/stat/distuv"
	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func normalLogits(seed uint64, count int, mean, spread float64) []float32 {
	random := rand.New(rand.NewPCG(seed, 0))
	logits := make([]float32, count)
	for i := range logits {
		logits[i] = float32(mean + spread*random.NormFloat64())
	}
	return logits
}

// exactProbabilities is the reference: it applies the filters as they are defined, by sorting the whole vocabulary.
func exactProbabilities(logits []float32, p *parameters) []float64 {
	probs, order := make([]float64, len(logits)), make([]int, len(logits))
	for i, logit := range logits {
		probs[i] = math.Exp(float64(logit) / orOne(p.Temperature))
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(probs[b], probs[a]) })
	sum := func(tokens []int) (sum float64) {
		for _, token := range tokens {
			sum += probs[token]
		}
		return sum
	}
	kept := order[:cmp.Or(int(p.GetTopK()), len(order))]
	for wanted := orOne(p.TopP) * sum(kept); p.TopP != nil && sum(kept[:len(kept)-1]) >= wanted; {
		kept = kept[:len(kept)-1]
	}
	kept = slices.DeleteFunc(kept, func(token int) bool { return probs[token] < p.GetMinP()*slices.Max(probs) })
	exact := make([]float64, len(logits))
	for _, token := range kept {
		exact[token] = probs[token] / sum(kept)
	}
	return exact
}

func TestDrawsOverManyGroupsHaveTheExactDistribution(t *testing.T) {
	const draws = 30_000
	for name, p := range map[string]*parameters{
		"plain": {}, "cold": {Temperature: new(0.4)}, "hot": {Temperature: new(2.0)},
		"top_k": {TopK: new(int32(5))}, "a wide top_k": {TopK: new(int32(100))},
		"top_p": {TopP: new(0.9)}, "min_p": {MinP: new(0.05)}, "all": {TopK: new(int32(8)), TopP: new(0.95), MinP: new(0.1)},
	} {
		// The last group is short, and with the lower mean most groups have only negative logits.
		for _, mean := range []float64{0, -6} {
			logits := normalLogits(1, 10*groupSize+9, mean, 2)
			logits[3] = minusInfinity
			logits[len(logits)-1] = float32(mean + 5)
			counts := make([]float64, len(logits))
			for _, token := range sampleMany(p, nil, logits, draws) {
				counts[token]++
			}
			// Pearson's test, with the rare tokens as one class.
			var chiSquared, classes, rareSeen, rareExpected float64
			for token, probability := range exactProbabilities(logits, p) {
				expected := probability * draws
				switch {
				case probability == 0 && counts[token] > 0:
					t.Errorf("%s: token %d was drawn, which is impossible", name, token)
				case expected < 10:
					rareSeen += counts[token]
					rareExpected += expected
				default:
					chiSquared += (counts[token] - expected) * (counts[token] - expected) / expected
					classes++
				}
			}
			chiSquared += (rareSeen - rareExpected) * (rareSeen - rareExpected) / max(1, rareExpected)
			if limit := (distuv.ChiSquared{K: classes}).Quantile(0.9999); chiSquared > limit {
				t.Errorf("%s around %g: χ² is %.0f over %g classes, above %.0f", name, mean, chiSquared, classes, limit)
			}
		}
	}
}

func TestAGroupsMaximumIgnoresNaN(t *testing.T) {
	// Zero, NaN and infinity, each with both signs.
	edgeBits := rapid.SampledFrom([]uint32{0, 1 << 31, 0x7fc00000, 0xffc00000, 0x7f800000, 0xff800000})
	odd := rapid.OneOf(rapid.Float32(), rapid.Float32Range(-9, -1), rapid.Map(edgeBits, math.Float32frombits))
	testkit.Property(t, func(t *rapid.T) {
		logits := slices.Repeat([]float32{odd.Draw(t, "most")}, groupSize)
		for range rapid.IntRange(0, 3).Draw(t, "others") {
			logits[rapid.IntRange(0, groupSize-1).Draw(t, "at")] = odd.Draw(t, "other")
		}
		want := minusInfinity
		for _, logit := range logits {
			if logit > want {
				want = logit
			}
		}
		if got := maxOf(logits); got != want {
			t.Fatalf("got %g, want %g", got, want)
		}
	})
}

func TestParallelSamplingGivesEachChoiceItsOwnTokens(t *testing.T) {
	schema := &batonv1.ResponseFormat{Type: "json_schema", Schema: `{"type": "integer"}`}
	step := func() (draws []Draw) {
		for seed, format := range []*batonv1.ResponseFormat{nil, schema, nil, schema} {
			start := &batonv1.DecodeStart{Parameters: &parameters{Seed: new(int64(seed)), ResponseFormat: format}}
			rules := testkit.Must(NewParams(digits{end: noEnd}, start))
			for index := range int32(4) {
				draws = append(draws, Draw{Sampler: rules.Sampler(index), Logits: normalLogits(uint64(seed), minParallelLogits/8, 0, 2)})
			}
		}
		return draws
	}
	together := step()
	DrawAll(together)
	for i, alone := range step() {
		want := testkit.Must(alone.Sampler.Next(alone.Logits))
		if got := together[i]; got.Err != nil || len(got.Tokens) != 1 || got.Tokens[0].GetId() != want.GetId() {
			t.Errorf("choice %d got %v and %v, want %v", i, got.Tokens, got.Err, want)
		}
	}
}

// BenchmarkStep samples a step of many streams over a vocabulary of Qwen's size. Compare -cpu 1 with all cores.
func BenchmarkStep(b *testing.B) {
	for _, streams := range []int{8, 128} {
		b.Run(fmt.Sprint("streams=", streams), func(b *testing.B) {
			draws := make([]Draw, streams)
			for i := range draws {
				draws[i] = Draw{Sampler: sampler(nil, nil, noEnd), Logits: normalLogits(uint64(i), 152_000, 0, 2)}
			}
			for b.Loop() {
				DrawAll(draws)
				for i := range draws {
					draws[i].Tokens = nil
				}
			}
		})
	}
}
