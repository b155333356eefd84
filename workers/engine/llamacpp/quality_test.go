package llamacpp

import (
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"gonum.org/v1/gonum/stat"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
)

// prose returns tokens of English text that the model cannot have memorized, as it might have a software license.
func prose(t testing.TB, e *Engine, count int) []int32 {
	t.Helper()
	var words []string
	for _, path := range []string{"../../../cmd/baton/internal/demo/story.txt", "testdata/prose.txt"} {
		words = append(words, strings.Fields(string(testkit.Must(os.ReadFile(path))))...)
	}
	tokens := e.Vocabulary().Tokenize(strings.Join(words, " "))
	if len(tokens) < count {
		t.Fatalf("the text has %d tokens, not %d", len(tokens), count)
	}
	return tokens[:count]
}

func logSoftmax(logits []float32) []float64 {
	top := float64(slices.Max(logits))
	sum := 0.0
	for _, logit := range logits {
		sum += math.Exp(float64(logit) - top)
	}
	logs := make([]float64, len(logits))
	offset := top + math.Log(sum)
	for i, logit := range logits {
		logs[i] = float64(logit) - offset
	}
	return logs
}

// reportQuality compares the logits that predict each of the next tokens with a reference's.
func reportQuality(b *testing.B, logits, reference []float32, next []int32) {
	size := len(logits) / len(next)
	divergences := make([]float64, len(next))
	agreements := make([]float64, len(next))
	addedLosses := make([]float64, len(next))
	losses := make([]float64, len(next))
	for i, token := range next {
		got, want := logSoftmax(logits[i*size:][:size]), logSoftmax(reference[i*size:][:size])
		for j := range want {
			divergences[i] += math.Exp(want[j]) * (want[j] - got[j])
		}
		if got[slices.Index(want, slices.Max(want))] == slices.Max(got) {
			agreements[i] = 100
		}
		losses[i] = -got[token]
		addedLosses[i] = want[token] - got[token]
	}
	divergence, divergenceMargin := meanAndMargin(divergences)
	agreement, agreementMargin := meanAndMargin(agreements)
	addedLoss, lossMargin := meanAndMargin(addedLosses)
	b.Logf("KL %.4f ± %.4f nats, same top token %.1f ± %.1f%%, perplexity ÷ f16's %.3f (%.3f-%.3f)",
		divergence, divergenceMargin, agreement, agreementMargin,
		math.Exp(addedLoss), math.Exp(addedLoss-lossMargin), math.Exp(addedLoss+lossMargin))
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(math.Exp(stat.Mean(losses, nil)), "perplexity")
}

// meanAndMargin returns the mean of the tokens' values, and half the width of its 95% interval.
func meanAndMargin(values []float64) (mean, margin float64) {
	mean, deviation := stat.MeanStdDev(values, nil)
	return mean, 1.96 * stat.StdErr(deviation, float64(len(values)))
}

// BenchmarkQuality measures how much quality each use of q8_0 KV costs the default model, compared with f16 throughout.
// After the prompt, the text's own tokens are fed in one at a time (teacher forcing). Run it with -benchtime 1x.
func BenchmarkQuality(b *testing.B) {
	const prompt, scored = 512, 320
	start := func(kvType string) *Engine {
		return open(b, Config{Model: testkit.DefaultModel(b, "q8_0"), CacheDir: testkit.CacheDir(), Context: 1024, Slots: 1, KVType: kvType})
	}
	prefiller, f16, q8 := start(kvF16), start(kvF16), start(kvQ8)
	text := prose(b, prefiller, prompt+scored+1)
	fed, next := text[prompt:prompt+scored], text[prompt+1:]
	prefill(b, prefiller, 0, text[:prompt])
	handOffAs(b, prefiller, f16)
	reference := steps(b, f16, fed)

	b.Run("f16", func(b *testing.B) { reportQuality(b, reference, reference, next) })
	for _, c := range []struct {
		name   string
		decode *Engine
		path   []kvtransfer.Format // the formats that the prompt's KV passes through in a hand-off
		chunk  int                 // if set, the decode engine prefills the prompt itself in chunks of this size
	}{
		{name: "q8_0", decode: q8, chunk: prompt},
		{name: "f16-prefill-q8_0-decode", decode: q8, path: []kvtransfer.Format{rotatedQ8}},
		{name: "q8_0-on-the-wire", decode: f16, path: []kvtransfer.Format{rotatedQ8, plainF16}},
		// This is the noise floor. The chunks must be short, because on a CPU all chunks of tileTokens or more give the same bits.
		{name: "f16-in-short-chunks", decode: f16, chunk: minPaddedTokens - 1},
	} {
		b.Run(c.name, func(b *testing.B) {
			c.decode.Clear(0)
			if c.chunk == 0 {
				handOffAs(b, prefiller, c.decode, c.path...)
			} else {
				for chunk := range slices.Chunk(text[:prompt], c.chunk) {
					prefill(b, c.decode, 0, chunk)
				}
			}
			reportQuality(b, steps(b, c.decode, fed), reference, next)
		})
	}
}
