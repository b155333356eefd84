package workload

import (
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/stat/distuv"
)

// Presets lists the presets' names, for help texts and errors.
const Presets = "chat, code, rag, summarisation and multi-turn"

var presets = map[string]func(random *rand.Rand, count int) []Request{
	"chat":          singleTurn(64, logNormal{256, 0.9, 3072}, logNormal{160, 0.7, 768}),
	"code":          singleTurn(0, logNormal{1500, 0.7, 7000}, logNormal{24, 0.9, 256}),
	"rag":           retrieval,
	"summarisation": summarisation,
	"summarization": summarisation,
	"multi-turn":    conversations,
}

var summarisation = singleTurn(32, logNormal{4000, 0.4, 7500}, logNormal{200, 0.4, 512})

// logNormal is a log-normal distribution of lengths, with a cap.
type logNormal struct{ median, sigma, most float64 }

func (s logNormal) draw(random *rand.Rand, count int) []int {
	return stratified(random, count, func(quantile float64) int {
		return int(max(1, min(s.most, math.Round(distuv.LogNormal{Mu: math.Log(s.median), Sigma: s.sigma}.Quantile(quantile)))))
	})
}

// singleTurn makes prompts that share a system prompt of so many tokens, followed by a question of their own.
func singleTurn(system int, input, output logNormal) func(*rand.Rand, int) []Request {
	return func(random *rand.Rand, count int) []Request {
		requests := make([]Request, count)
		shared := Part{random.Uint64(), system}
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
	requests := singleTurn(system, logNormal{40, 0.5, 200}, logNormal{150, 0.5, 512})(random, count)
	base := random.Uint64()
	popularity := rand.NewZipf(random, 1.1, 1, collection)
	for i := range requests {
		for range passages {
			requests[i].Parts = slices.Insert(requests[i].Parts, 1, Part{base + popularity.Uint64(), passageTokens})
		}
	}
	return requests
}

// conversations interleaves several chats. Each prompt is its chat's previous prompt, a stand-in for the answer, and a new question.
func conversations(random *rand.Rand, count int) []Request {
	const system, turns, atOnce = 256, 6, 8
	requests := singleTurn(system, logNormal{80, 0.7, 400}, logNormal{150, 0.5, 400})(random, count)
	for i := range requests {
		if turn := i / atOnce % turns; turn > 0 {
			before := requests[i-atOnce]
			requests[i].Parts = slices.Concat(before.Parts, []Part{{random.Uint64(), before.Output}}, requests[i].Parts[1:])
		}
	}
	return requests
}
