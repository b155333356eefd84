package workload

import (
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/stat/distuv"
)

// Presets names them.
const Presets = "chat, code, rag, summarisation and multi-turn"

var presets = map[string]func(random *rand.Rand, count int) []Request{
	"chat":          single(64, skewed{256, 0.9, 3072}, skewed{160, 0.7, 768}),
	"code":          single(0, skewed{1500, 0.7, 7000}, skewed{24, 0.9, 256}),
	"rag":           retrieval,
	"summarisation": summarisation,
	"summarization": summarisation,
	"multi-turn":    conversations,
}

var summarisation = single(32, skewed{4000, 0.4, 7500}, skewed{200, 0.4, 512})

// skewed is a log-normal distribution with a cap.
type skewed struct{ median, sigma, most float64 }

func (s skewed) draw(random *rand.Rand, count int) []int {
	return stratified(random, count, func(quantile float64) int {
		return int(max(1, min(s.most, math.Round(distuv.LogNormal{Mu: math.Log(s.median), Sigma: s.sigma}.Quantile(quantile)))))
	})
}

// single is one turn under a system prompt of so many tokens.
func single(system int, input, output skewed) func(*rand.Rand, int) []Request {
	return func(random *rand.Rand, count int) []Request {
		requests, shared := make([]Request, count), Part{random.Uint64(), system}
		inputs, outputs := input.draw(random, count), output.draw(random, count)
		for i := range requests {
			requests[i] = Request{Output: outputs[i], Parts: []Part{shared, {random.Uint64(), inputs[i]}}}
			if system == 0 {
				requests[i].Parts = requests[i].Parts[1:]
			}
		}
		return requests
	}
}

// retrieval puts a few passages between the system prompt and the question. Some passages are far more popular than others.
func retrieval(random *rand.Rand, count int) []Request {
	const system, passages, passageTokens, collection = 256, 5, 512, 1000
	requests, base := single(system, skewed{40, 0.5, 200}, skewed{150, 0.5, 512})(random, count), random.Uint64()
	popularity := rand.NewZipf(random, 1.1, 1, collection)
	for i := range requests {
		for range passages {
			requests[i].Parts = slices.Insert(requests[i].Parts, 1, Part{base + popularity.Uint64(), passageTokens})
		}
	}
	return requests
}

// conversations take turns. Each prompt is the one before it, a stand-in for its answer, and a new question.
func conversations(random *rand.Rand, count int) []Request {
	const system, turns, atOnce = 256, 6, 8
	requests := single(system, skewed{80, 0.7, 400}, skewed{150, 0.5, 400})(random, count)
	for i := range requests {
		if i/atOnce%turns > 0 {
			before := requests[i-atOnce]
			requests[i].Parts = slices.Concat(before.Parts, []Part{{random.Uint64(), before.Output}}, requests[i].Parts[1:])
		}
	}
	return requests
}
