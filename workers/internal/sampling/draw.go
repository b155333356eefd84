package sampling

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// negligible is how far, in nats, a token may lie below the likeliest and still count: 2 in a billion.
const negligible = 20

// pick finds no token if no logit is above minus infinity.
func pick(logits []float32, parameters *batonv1.Parameters, random *rand.ChaCha8) (token int32, ok bool) {
	best := float32(math.Inf(-1))
	for id, logit := range logits {
		if logit > best {
			token, best, ok = int32(id), logit, true
		}
	}
	if temperature := or(parameters.Temperature, 1); ok && temperature > 0 && !math.IsInf(float64(best), 1) {
		token = draw(logits, best, min(temperature, math.MaxFloat32), parameters, random)
	}
	return token, ok
}

type candidate struct {
	token  int32
	weight float32 // the likeliest has 1
}

var scratch = sync.Pool{New: func() any { return new([]candidate) }}

func draw(logits []float32, best float32, temperature float64, parameters *batonv1.Parameters, random *rand.ChaCha8) int32 {
	buffer, _ := scratch.Get().(*[]candidate)
	defer scratch.Put(buffer)
	candidates := (*buffer)[:0]
	floor := min(best, best-float32(negligible*temperature))
	for token, logit := range logits {
		if logit >= floor && !math.IsInf(float64(logit), -1) {
			candidates = append(candidates, candidate{int32(token), float32(math.Exp(float64(logit-best) / temperature))})
		}
	}
	*buffer = candidates

	if k := int(parameters.GetTopK()); k > 0 && k < len(candidates) {
		candidates = likeliest(candidates, func(count int, _ float64) bool { return count >= k })
	}
	if p := or(parameters.TopP, 1); p < 1 {
		wanted := p * total(candidates)
		candidates = likeliest(candidates, func(_ int, weight float64) bool { return weight >= wanted })
	}
	if least := float32(min(1, parameters.GetMinP())); least > 0 {
		candidates = slices.DeleteFunc(candidates, func(c candidate) bool { return c.weight < least })
	}

	const mantissa = 53
	rest := float64(random.Uint64()>>(64-mantissa)) / (1 << mantissa) * total(candidates)
	for _, c := range candidates {
		if rest -= float64(c.weight); rest < 0 {
			return c.token
		}
	}
	return candidates[len(candidates)-1].token
}

func total(candidates []candidate) (sum float64) {
	for _, c := range candidates {
		sum += float64(c.weight)
	}
	return sum
}

// likeliest returns the fewest top candidates, and at least one, that are enough.
// It sorts one band of weights at a time, because sorting a whole vocabulary takes longer than a GPU's step.
func likeliest(candidates []candidate, enough func(count int, weight float64) bool) []candidate {
	const bandRatio = 16
	taken, weight := 0, 0.0
	for floor := float32(1.0 / bandRatio); taken < len(candidates); floor /= bandRatio {
		end := taken
		for i := taken; i < len(candidates); i++ {
			if candidates[i].weight >= floor {
				candidates[end], candidates[i] = candidates[i], candidates[end]
				end++
			}
		}
		slices.SortFunc(candidates[taken:end], func(a, b candidate) int {
			return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(a.token, b.token))
		})
		for taken < end {
			weight += float64(candidates[taken].weight)
			if taken++; enough(taken, weight) {
				return candidates[:taken]
			}
		}
	}
	return candidates
}
