package sampling

import (
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

type parameters = batonv1.Parameters

// digits is a vocabulary in which token 0 is "0", token 1 is "1", and so on. The token end is EOS.
type digits struct {
	engine.Vocabulary
	end int32
}

func (v digits) Piece(token int32) []byte   { return []byte{byte('0' + token)} }
func (v digits) IsEnd(token int32) bool     { return token == v.end }
func (v digits) Specials() []engine.Special { return nil }

const noEnd = -1

func sampler(p *parameters, prompt []int32, end int32) *Sampler {
	return testkit.Must(NewParams(digits{end: end}, &batonv1.DecodeStart{Parameters: p, Prompt: prompt})).Sampler(0)
}

func sampleMany(p *parameters, prompt []int32, logits []float32, count int) (tokens []int32) {
	s := sampler(p, prompt, noEnd)
	for range count {
		tokens = append(tokens, testkit.Must(s.Next(logits)).GetId())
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
		for _, token := range sampleMany(c.p, nil, logits, draws) {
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
		if got := sampleMany(c.p, []int32{0}, []float32{4, 3, 1}, 5); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestADrawDependsOnlyOnSeedAndPosition(t *testing.T) {
	flat := make([]float32, 1000)
	seeded := &parameters{Seed: new(int64(7))}
	whole := sampleMany(seeded, []int32{1}, flat, 20)
	if resumed := sampleMany(seeded, append([]int32{1}, whole[:8]...), flat, 12); !slices.Equal(resumed, whole[8:]) {
		t.Errorf("resumed as %d, want %d", resumed, whole[8:])
	}
	if slices.Equal(sampleMany(&parameters{Seed: new(int64(8))}, []int32{1}, flat, 20), whole) {
		t.Error("another seed draws the same")
	}
}

func TestNoInputPanicsOrHangs(t *testing.T) {
	odd := rapid.OneOf(rapid.Float64(), rapid.SampledFrom([]float64{0, 1, 1e-300, math.NaN(), math.Inf(1), math.Inf(-1)}))
	maybe := rapid.Ptr(odd, true)
	testkit.Property(t, func(t *rapid.T) {
		logits := rapid.SliceOfN(rapid.Map(odd, func(v float64) float32 { return float32(v) }), 1, 8).Draw(t, "logits")
		s := sampler(&parameters{
			Logprobs: true, TopLogprobs: rapid.Int32Range(-1, 20).Draw(t, "top"), MinTokens: rapid.Int32().Draw(t, "min"),
			Temperature: maybe.Draw(t, "temperature"), TopP: maybe.Draw(t, "top_p"), MinP: maybe.Draw(t, "min_p"),
			TopK: rapid.Ptr(rapid.Int32(), true).Draw(t, "top_k"), LogitBias: rapid.MapOf(rapid.Int32(), odd).Draw(t, "bias"),
			RepetitionPenalty: maybe.Draw(t, "repetition"), PresencePenalty: maybe.Draw(t, "presence"),
		}, []int32{0}, 1)
		for range 2 {
			token, err := s.Next(logits)
			logprob := token.GetLogprob().GetLogprob()
			validID := token.GetId() >= 0 && int(token.GetId()) < len(logits)
			validLogprob := logprob <= 0 && logprob >= minLogprob
			if err == nil && (!validID || !validLogprob) {
				t.Fatalf("drew %v", token)
			}
		}
	})
}

func TestNaNLogitsAreAnError(t *testing.T) {
	_, err := sampler(nil, nil, noEnd).Next([]float32{float32(math.NaN())})
	testkit.WantError(t, err, "not numbers")
}

func TestAGrammarKeepsTheRelativeProbabilitiesOfAllowedTokens(t *testing.T) {
	const draws = 10_000
	logits := []float32{float32(math.Log(0.5)), float32(math.Log(0.1)), float32(math.Log(0.3)), float32(math.Log(0.1))}
	p := &parameters{ResponseFormat: &batonv1.ResponseFormat{Type: "json_schema", Schema: `{"enum": [1, 2]}`}}
	rules := testkit.Must(NewParams(digits{end: 3}, &batonv1.DecodeStart{Parameters: p}))
	counts := map[int32]int{}
	for index := range int32(draws) {
		token := testkit.Must(rules.Sampler(index).Next(logits))
		counts[token.GetId()]++
		if token.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_STOP {
			t.Fatalf("%v did not end the output", token)
		}
	}
	if share := float64(counts[2]) / draws; len(counts) != 2 || math.Abs(share-0.75) > 0.015 {
		t.Errorf("drew %v", counts)
	}
}

func TestLogprobsIgnoreSamplingParameters(t *testing.T) {
	p := &parameters{Temperature: new(0.0), LogitBias: map[int32]float64{0: 100}, Logprobs: true, TopLogprobs: 2}
	got := testkit.Must(sampler(p, nil, noEnd).Next([]float32{7, 7 + float32(math.Log(3)), 7 + float32(math.Log(6))})).GetLogprob()
	for i, described := range append([]*batonv1.TokenLogprob{got}, got.GetTop()...) {
		probabilityError := math.Abs(math.Exp(described.GetLogprob()) - []float64{0.1, 0.6, 0.3}[i])
		if len(got.GetTop()) != 2 || string(described.GetPiece()) != "021"[i:i+1] || probabilityError > 1e-5 {
			t.Fatalf("got %v", got)
		}
	}
}
