package sim

import "math/rand/v2"

const (
	// Every token is one byte of text, so an answer that is fed back has the tokens that were generated.
	alphabet   = "abcdefghijklmnopqrstuvwxyz     "
	meanLength = 100
	// unlikely is out of a sampler's reach at any temperature, but within a logit bias's.
	unlikely = -50
)

// runnersUp leave the likeliest token, at 0, about 80% at temperature 1.
var runnersUp = [...]float32{-2, -2.5, -3.5, -4.5}

// predictor turns a history into logits.
type predictor struct {
	replay    replay
	agreement float64
	// flat is a whole vocabulary of unlikely tokens.
	flat []float32
}

func (p *predictor) appendLogits(to []float32, h history) []float32 {
	to = append(to, p.flat...)
	logits := to[len(to)-len(p.flat):]

	var random rand.PCG
	random.Seed(uint64(h), uint64(h))
	best := draw(&random)
	if recorded, ok := p.replay.next[h]; ok {
		best = recorded
	}
	for _, logit := range runnersUp {
		token := draw(&random)
		logits[token] = max(logits[token], logit)
	}
	const mantissa = 53
	if float64(random.Uint64()>>(64-mantissa))/(1<<mantissa) >= p.agreement {
		logits[best] = runnersUp[0]
		best = otherThan(best)
	}
	logits[best] = 0
	return to
}

func draw(random *rand.PCG) int32 {
	n := random.Uint64()
	if n%meanLength == 0 {
		return endToken
	}
	return int32(alphabet[n/meanLength%uint64(len(alphabet))])
}

func otherThan(token int32) int32 {
	const letters = 26
	return 'a' + (token%letters+letters-'a'%letters+1)%letters
}
