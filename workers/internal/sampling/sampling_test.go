package sampling

import (
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/fixtures"
)

type parameters = batonv1.Parameters

func drawMany(p *parameters, prompt []int32, logits []float32, count int) (tokens []int32) {
	s := New(p, prompt)
	for range count {
		tokens = append(tokens, fixtures.Must(s.Next(slices.Clone(logits))))
	}
	return tokens
}

func TestDrawsFollowTheDistribution(t *testing.T) {
	var logits []float32
	for _, p := range []float64{0.1, 0.4, 0.2, 0.3} {
		logits = append(logits, float32(math.Log(p)))
	}
	for name, c := range map[string]struct {
		p    *parameters
		want []float64
	}{
		"default":     {nil, []float64{0.1, 0.4, 0.2, 0.3}},
		"greedy":      {&parameters{Temperature: new(0.0)}, []float64{0, 1, 0, 0}},
		"temperature": {&parameters{Temperature: new(0.5)}, []float64{1. / 30, 16. / 30, 4. / 30, 9. / 30}},
		"top_k":       {&parameters{TopK: new(int32(2))}, []float64{0, 4. / 7, 0, 3. / 7}},
		"top_p":       {&parameters{TopP: new(0.8)}, []float64{0, 4. / 9, 2. / 9, 3. / 9}},
		"top_p of 0":  {&parameters{TopP: new(0.0)}, []float64{0, 1, 0, 0}},
		"min_p":       {&parameters{MinP: new(0.6)}, []float64{0, 4. / 7, 0, 3. / 7}},
		"logit_bias":  {&parameters{LogitBias: map[int32]float64{1: -100}}, []float64{1. / 6, 0, 2. / 6, 3. / 6}},
	} {
		const draws = 20_000
		shares := make([]float64, len(logits))
		for _, token := range drawMany(c.p, nil, logits, draws) {
			shares[token] += 1.0 / draws
		}
		for token, want := range c.want {
			if math.Abs(shares[token]-want) > 0.015 || want == 0 && shares[token] > 0 {
				t.Errorf("%s: got %.3f, want %.3f", name, shares, c.want)
			}
		}
	}
}

func TestPenalties(t *testing.T) {
	for name, c := range map[string]struct {
		p    *parameters
		want []int32
	}{
		"presence counts once":         {&parameters{PresencePenalty: new(1.5)}, []int32{0, 1, 0, 0, 0}},
		"frequency counts each use":    {&parameters{FrequencyPenalty: new(0.6)}, []int32{0, 0, 1, 0, 1}},
		"repetition counts the prompt": {&parameters{RepetitionPenalty: new(2.0)}, []int32{1, 0, 0, 0, 0}},
	} {
		c.p.Temperature = new(0.0)
		if got := drawMany(c.p, []int32{0}, []float32{4, 3, 1}, 5); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestADrawDependsOnlyOnSeedAndPosition(t *testing.T) {
	flat, seeded := make([]float32, 1000), &parameters{Seed: new(int64(7))}
	whole := drawMany(seeded, []int32{1}, flat, 20)
	if resumed := drawMany(seeded, append([]int32{1}, whole[:8]...), flat, 12); !slices.Equal(resumed, whole[8:]) {
		t.Errorf("resumed as %d, want %d", resumed, whole[8:])
	}
	if slices.Equal(drawMany(&parameters{Seed: new(int64(8))}, []int32{1}, flat, 20), whole) {
		t.Error("another seed draws the same")
	}
}

func TestNoInputPanicsOrHangs(t *testing.T) {
	odd := rapid.OneOf(rapid.Float64(), rapid.SampledFrom([]float64{0, 1, 1e-300, math.NaN(), math.Inf(1), math.Inf(-1)}))
	maybe := rapid.Ptr(odd, true)
	fixtures.Property(t, func(t *rapid.T) {
		logits := rapid.SliceOfN(rapid.Map(odd, func(v float64) float32 { return float32(v) }), 1, 8).Draw(t, "logits")
		s := New(&parameters{
			Temperature: maybe.Draw(t, "temperature"), TopP: maybe.Draw(t, "top_p"), MinP: maybe.Draw(t, "min_p"),
			TopK: rapid.Ptr(rapid.Int32(), true).Draw(t, "top_k"), LogitBias: rapid.MapOf(rapid.Int32(), odd).Draw(t, "bias"),
			RepetitionPenalty: maybe.Draw(t, "repetition"), PresencePenalty: maybe.Draw(t, "presence"),
		}, []int32{0})
		for range 2 {
			if token, err := s.Next(slices.Clone(logits)); err == nil && (token < 0 || int(token) >= len(logits)) {
				t.Fatalf("drew %d", token)
			}
		}
	})
}

func TestLogitsThatAreNoNumbersAreAnError(t *testing.T) {
	_, err := New(nil, nil).Next([]float32{float32(math.NaN())})
	fixtures.WantError(t, err, "not numbers")
}
