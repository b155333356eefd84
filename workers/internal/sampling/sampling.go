// Package sampling picks each next token from the logits.
//
// A draw depends only on the seed and the position, so a sequence that is
// recomputed or moved draws the same numbers.
package sampling

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// negligible is how far, in nats, a token may lie below the likeliest and still be drawn: 2 in a billion.
const negligible = 20

// Sampler serves one sequence. It takes any parameters without panicking; gateways judge their ranges.
type Sampler struct {
	parameters *batonv1.Parameters
	position   int
	// generated counts each token's uses in the output. Prompt tokens are in it, with 0, if they are penalized.
	generated map[int32]int
}

// New returns a sampler for the tokens after prompt.
func New(parameters *batonv1.Parameters, prompt []int32) *Sampler {
	s := &Sampler{parameters: cmp.Or(parameters, &batonv1.Parameters{}), position: len(prompt), generated: map[int32]int{}}
	if s.parameters.RepetitionPenalty != nil {
		for _, token := range prompt {
			s.generated[token] = 0
		}
	}
	return s
}

func or(value *float64, absent float64) float64 {
	if value == nil {
		return absent
	}
	return *value
}

// Next picks a token, and changes logits on the way.
func (s *Sampler) Next(logits []float32) (int32, error) {
	s.adjust(logits)
	token, best := int32(-1), float32(math.Inf(-1))
	for id, logit := range logits {
		if logit > best {
			token, best = int32(id), logit
		}
	}
	if token < 0 {
		return 0, errors.New("the model's logits are not numbers; its weights or KV are damaged")
	}
	if temperature := or(s.parameters.Temperature, 1); temperature > 0 && !math.IsInf(float64(best), 1) {
		token = s.draw(logits, best, min(temperature, math.MaxFloat32))
	}
	s.position++
	s.generated[token]++
	return token, nil
}

func (s *Sampler) adjust(logits []float32) {
	p := s.parameters
	repetition := float32(or(p.RepetitionPenalty, 1))
	if repetition != 1 || p.GetFrequencyPenalty() != 0 || p.GetPresencePenalty() != 0 {
		for token, uses := range s.generated {
			if logits[token] > 0 {
				logits[token] /= repetition
			} else {
				logits[token] *= repetition
			}
			logits[token] -= float32(float64(uses)*p.GetFrequencyPenalty() + float64(min(uses, 1))*p.GetPresencePenalty())
		}
	}
	for token, bias := range p.GetLogitBias() {
		if token >= 0 && int(token) < len(logits) {
			logits[token] += float32(bias)
		}
	}
}

type candidate struct {
	token  int32
	weight float32 // the likeliest has 1
}

var scratch = sync.Pool{New: func() any { return new([]candidate) }}

func (s *Sampler) draw(logits []float32, best float32, temperature float64) int32 {
	buffer, _ := scratch.Get().(*[]candidate)
	defer scratch.Put(buffer)
	candidates := (*buffer)[:0]
	floor := min(best, best-float32(negligible*temperature))
	for token, logit := range logits {
		if logit >= floor {
			candidates = append(candidates, candidate{int32(token), float32(math.Exp(float64(logit-best) / temperature))})
		}
	}
	*buffer = candidates

	if k := int(s.parameters.GetTopK()); k > 0 && k < len(candidates) {
		candidates = likeliest(candidates, func(count int, _ float64) bool { return count >= k })
	}
	if p := or(s.parameters.TopP, 1); p < 1 {
		wanted := p * total(candidates)
		candidates = likeliest(candidates, func(_ int, weight float64) bool { return weight >= wanted })
	}
	if least := float32(min(1, s.parameters.GetMinP())); least > 0 {
		candidates = slices.DeleteFunc(candidates, func(c candidate) bool { return c.weight < least })
	}

	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(s.parameters.GetSeed()))
	binary.LittleEndian.PutUint64(seed[8:], uint64(s.position))
	const mantissa = 53
	rest := float64(rand.NewChaCha8(seed).Uint64()>>(64-mantissa)) / (1 << mantissa) * total(candidates)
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
