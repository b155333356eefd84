package sampling

import (
	"cmp"
	"math"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

// impossible stands for the log of 0, which JSON cannot write. OpenAI uses the same.
const impossible = -9999

func (s *Sampler) logprob(logits []float32, token int32) *batonv1.TokenLogprob {
	wanted := max(0, int(s.parameters.GetTopLogprobs()))
	var top []int32
	for id, logit := range logits {
		if len(top) > wanted && logit <= logits[top[wanted]] || math.IsNaN(float64(logit)) {
			continue
		}
		place, _ := slices.BinarySearchFunc(top, logit, func(other int32, logit float32) int {
			return cmp.Or(cmp.Compare(logit, logits[other]), -1)
		})
		top = slices.Insert(top, place, int32(id))
		top = top[:min(len(top), wanted+1)]
	}
	best, sum := logits[top[0]], 0.0
	for _, logit := range logits {
		if logit > best-negligible {
			sum += math.Exp(float64(logit - best))
		}
	}
	describe := func(id int32) *batonv1.TokenLogprob {
		described := &batonv1.TokenLogprob{TokenId: id, Piece: s.spelling(id), Logprob: impossible}
		if logprob := float64(logits[id]-best) - math.Log(sum); logprob > impossible {
			described.Logprob = min(0, logprob)
		}
		return described
	}
	chosen := describe(token)
	for _, id := range top[:min(len(top), wanted)] {
		chosen.Top = append(chosen.Top, describe(id))
	}
	return chosen
}

// spelling names control tokens too.
func (r *Rules) spelling(token int32) []byte {
	specials := r.vocabulary.Specials()
	if i, found := slices.BinarySearchFunc(specials, token, func(s engine.Special, id int32) int { return cmp.Compare(s.ID, id) }); found {
		return []byte(specials[i].Text)
	}
	return r.vocabulary.Piece(token)
}
