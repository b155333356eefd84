package sampling

import (
	"cmp"
	"math"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

// minLogprob stands in for the logarithm of 0, which JSON cannot express. OpenAI's API uses the same value.
const minLogprob = -9999

// logprobOf returns a token's log probability in the raw logits, together with those of the topCount likeliest tokens.
func logprobOf(vocabulary engine.Vocabulary, logits []float32, token int32, topCount int) *batonv1.TokenLogprob {
	// The likeliest token is needed for the softmax even if none is to be reported.
	top := topTokens(logits, max(1, topCount))
	best := logits[top[0]]
	sum := 0.0
	for _, logit := range logits {
		if logit > best-negligibleNats {
			sum += math.Exp(float64(logit - best))
		}
	}
	describe := func(id int32) *batonv1.TokenLogprob {
		described := &batonv1.TokenLogprob{TokenId: id, Piece: tokenText(vocabulary, id), Logprob: minLogprob}
		if logprob := float64(logits[id]-best) - math.Log(sum); logprob > minLogprob {
			described.Logprob = min(0, logprob)
		}
		return described
	}
	chosen := describe(token)
	for _, id := range top[:min(len(top), topCount)] {
		chosen.Top = append(chosen.Top, describe(id))
	}
	return chosen
}

// topTokens returns the count tokens with the largest logits, likeliest first. Ties go to the lower id, and NaN is ignored.
func topTokens(logits []float32, count int) (top []int32) {
	for id, logit := range logits {
		tooSmall := len(top) == count && logit <= logits[top[count-1]]
		if tooSmall || math.IsNaN(float64(logit)) {
			continue
		}
		place, _ := slices.BinarySearchFunc(top, logit, func(other int32, logit float32) int {
			return cmp.Or(cmp.Compare(logit, logits[other]), -1)
		})
		top = slices.Insert(top, place, int32(id))
		top = top[:min(len(top), count)]
	}
	return top
}

// tokenText returns a token's piece or, for a special token, its name, since a control token has no piece.
func tokenText(vocabulary engine.Vocabulary, token int32) []byte {
	specials := vocabulary.Specials()
	i, isSpecial := slices.BinarySearchFunc(specials, token, func(s engine.Special, id int32) int { return cmp.Compare(s.ID, id) })
	if isSpecial {
		return []byte(specials[i].Text)
	}
	return vocabulary.Piece(token)
}
