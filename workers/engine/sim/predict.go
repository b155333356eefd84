package sim

import "math/rand/v2"

const (
	// alphabet has the tokens that are generated. Each is one byte of text, so an output that a chat's next turn sends back is
	// tokenized into the same tokens, and hits the prefix cache.
	alphabet = "abcdefghijklmnopqrstuvwxyz     "
	// meanOutputTokens is the mean distance between EOS tokens.
	meanOutputTokens = 100
	// unlikelyLogit is too low to be sampled at any allowed temperature, but a logit_bias can still lift a token from it.
	unlikelyLogit = -50
)

// runnerUpLogits go to four more tokens. The likeliest token has the logit 0, and so a probability of about 80% at temperature 1.
var runnerUpLogits = [...]float32{-2, -2.5, -3.5, -4.5}

// predictor computes pseudo-random logits from a prefix's hash.
type predictor struct {
	replay replay
	// agreement is the share of positions at which the likeliest token is the usual one for the prefix. A draft model's
	// profile sets it below 1, which gives speculative decoding that acceptance rate.
	agreement float64
	// unlikelyRow is a row of logits in which every token has unlikelyLogit.
	unlikelyRow []float32
}

// appendLogits appends the row of logits for the token that follows a prefix.
func (p *predictor) appendLogits(to []float32, h prefixHash) []float32 {
	to = append(to, p.unlikelyRow...)
	logits := to[len(to)-len(p.unlikelyRow):]

	var random rand.PCG
	random.Seed(uint64(h), uint64(h))
	best := randomToken(&random)
	if recorded, ok := p.replay.next[h]; ok {
		best = recorded
	}
	for _, logit := range runnerUpLogits {
		token := randomToken(&random)
		logits[token] = max(logits[token], logit)
	}
	const mantissa = 53
	uniform := float64(random.Uint64()>>(64-mantissa)) / (1 << mantissa)
	if uniform >= p.agreement {
		logits[best] = runnerUpLogits[0]
		best = nextLetter(best)
	}
	logits[best] = 0
	return to
}

func randomToken(random *rand.PCG) int32 {
	n := random.Uint64()
	if n%meanOutputTokens == 0 {
		return endToken
	}
	return int32(alphabet[n/meanOutputTokens%uint64(len(alphabet))])
}

// nextLetter returns a lowercase letter that differs from token. For a letter, it is the following one.
func nextLetter(token int32) int32 {
	const letters = 26
	return 'a' + (token%letters+letters-'a'%letters+1)%letters
}
