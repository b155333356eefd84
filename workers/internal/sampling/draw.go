package sampling

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// negligibleNats is how far a token's log probability may lie below the likeliest token's before the token is ignored.
// Such a token is less than 2 billionths as likely.
const negligibleNats = 20

// groupSize is how many neighboring logits form a group. A draw works on the groups' maxima as far as it can, because
// computing an exponential for each of 150,000 logits takes longer than a GPU spends on one sequence of a step.
const groupSize = 64

var minusInfinity = float32(math.Inf(-1))

// candidate is a token that may still pass the filters.
type candidate struct {
	token int32
	// weight is the token's probability divided by that of the likeliest token.
	weight float32
}

// drawer holds the state of one draw. Drawers are pooled, so that a draw allocates no buffers.
type drawer struct {
	logits []float32
	// maxima has the largest logit of each group. NaN logits are ignored here and are never drawn.
	maxima []float32
	// best is the largest logit of all.
	best        float32
	temperature float64

	// These are scratch space for drawByRejection, kthGroupMax and candidatesAtLeast.
	cumulative []float64
	sorted     []float32
	candidates []candidate
}

var drawers = sync.Pool{New: func() any { return new(drawer) }}

// pick draws a token according to temperature, top_k, top_p and min_p. It fails if every logit is minus infinity or NaN.
func pick(logits []float32, parameters *batonv1.Parameters, random *rand.ChaCha8) (token int32, ok bool) {
	d, _ := drawers.Get().(*drawer)
	defer drawers.Put(d)
	greedy := d.scan(logits)
	if d.best == minusInfinity {
		return 0, false
	}
	d.temperature = min(orOne(parameters.Temperature), math.MaxFloat32)
	// The comparisons here and below are written so that a NaN parameter takes a harmless branch.
	if !(d.temperature > 0) || math.IsInf(float64(d.best), 1) {
		return greedy, true
	}
	topK := int(parameters.GetTopK())
	topP := orOne(parameters.TopP)
	minP := min(1, parameters.GetMinP())
	hasFilter := (topK > 0 && topK < len(logits)) || topP < 1 || minP > 0
	if !hasFilter {
		if token, ok := d.drawByRejection(random); ok {
			return token, true
		}
	}
	return d.drawFiltered(topK, topP, minP, random), true
}

// scan starts a draw by finding the maxima. It returns the greedy choice: the first token with the largest logit.
func (d *drawer) scan(logits []float32) int32 {
	d.logits = logits
	d.maxima = d.maxima[:0]
	d.best = minusInfinity
	bestGroup := 0
	for start := 0; start < len(logits); start += groupSize {
		largest := maxOf(logits[start:min(start+groupSize, len(logits))])
		if largest > d.best {
			d.best = largest
			bestGroup = len(d.maxima)
		}
		d.maxima = append(d.maxima, largest)
	}
	return int32(bestGroup*groupSize + slices.Index(d.group(bestGroup), d.best))
}

func (d *drawer) group(i int) []float32 {
	return d.logits[i*groupSize : min((i+1)*groupSize, len(d.logits))]
}

// maxOf returns a group's largest logit, ignoring NaN.
//
// It compares the floats' bits as signed integers, which needs no branches. If any float is positive, the largest float
// has the largest bits. If all are negative, the largest float has the smallest bits.
func maxOf(logits []float32) float32 {
	if len(logits) == groupSize {
		group := (*[groupSize]float32)(logits)
		high, low := int32(math.MinInt32), int32(math.MaxInt32)
		for i := 0; i < groupSize-3; i += 4 {
			a, b := int32(math.Float32bits(group[i])), int32(math.Float32bits(group[i+1]))
			c, d := int32(math.Float32bits(group[i+2])), int32(math.Float32bits(group[i+3]))
			high = max(high, max(max(a, b), max(c, d)))
			low = min(low, min(min(a, b), min(c, d)))
		}
		if high < 0 {
			high = low
		}
		if largest := math.Float32frombits(uint32(high)); !math.IsNaN(float64(largest)) {
			return largest
		}
	}
	// The last group may be short, and a NaN can win the comparison of bits.
	largest := minusInfinity
	for _, logit := range logits {
		if logit > largest {
			largest = logit
		}
	}
	return largest
}

// weight returns the ratio of the probabilities of two logits at the draw's temperature.
func (d *drawer) weight(logit, larger float32) float64 {
	return math.Exp((float64(logit) - float64(larger)) / d.temperature)
}

// cutoffAt returns the logit whose log probability lies nats below the likeliest token's. The result is always finite, so
// a token that is masked with minus infinity never passes it.
func (d *drawer) cutoffAt(nats float64) float32 {
	return max(-math.MaxFloat32, min(d.best, d.best-float32(nats*d.temperature)))
}

// uniform returns a random number in [0, 1).
func uniform(random *rand.ChaCha8) float64 {
	const mantissa = 53
	return float64(random.Uint64()>>(64-mantissa)) / (1 << mantissa)
}

// drawByRejection samples the softmax exactly, by rejection sampling. It proposes a group in proportion to the weight of
// the group's maximum, and one of the group's tokens uniformly. It accepts that token with the probability of its weight
// relative to the maximum's. On average, at least one proposal in groupSize is accepted.
func (d *drawer) drawByRejection(random *rand.ChaCha8) (token int32, ok bool) {
	cutoff := d.cutoffAt(negligibleNats)
	sum := 0.0
	d.cumulative = d.cumulative[:0]
	for _, largest := range d.maxima {
		if largest >= cutoff {
			sum += d.weight(largest, d.best)
		}
		d.cumulative = append(d.cumulative, sum)
	}
	// The chance that all proposals are rejected is about 1 in 10^28. The caller then falls back to drawFiltered.
	const maxProposals = 64 * groupSize
	for range maxProposals {
		// The number searched for is above 0, so the search never ends on a group without weight.
		group, _ := slices.BinarySearch(d.cumulative, (1-uniform(random))*sum)
		token := group*groupSize + int(random.Uint64()%groupSize)
		threshold := uniform(random)
		if token < len(d.logits) && d.logits[token] >= cutoff && threshold < d.weight(d.logits[token], d.maxima[group]) {
			return int32(token), true
		}
	}
	return 0, false
}

// drawFiltered applies top_k, top_p and min_p in that order, and draws from the remaining tokens. It first finds a cutoff
// below which no logit can pass the filters, and computes exponentials only for the logits above it.
func (d *drawer) drawFiltered(topK int, topP, minP float64, random *rand.ChaCha8) int32 {
	cutoff := d.cutoffAt(negligibleNats)
	if topK > 0 && topK < len(d.maxima) {
		// topK groups have a logit at least this large, so no smaller logit is among the top k.
		cutoff = max(cutoff, d.kthGroupMax(topK))
	}
	if minP > 0 && !(topP < 1) {
		// min_p can raise the cutoff only without top_p, whose sum includes the tokens below min_p. The margin leaves borderline
		// tokens to the exact test below.
		const margin = 0.01
		cutoff = max(cutoff, d.cutoffAt(margin-math.Log(minP)))
	}
	candidates := d.candidatesAtLeast(cutoff)

	if topK > 0 && topK < len(candidates) {
		candidates = likeliest(candidates, func(count int, _ float64) bool { return count >= topK })
	}
	if topP < 1 {
		wanted := topP * totalWeight(candidates)
		candidates = likeliest(candidates, func(_ int, weight float64) bool { return weight >= wanted })
	}
	if minP > 0 {
		candidates = slices.DeleteFunc(candidates, func(c candidate) bool { return c.weight < float32(minP) })
	}

	rest := uniform(random) * totalWeight(candidates)
	for _, c := range candidates {
		rest -= float64(c.weight)
		if rest < 0 {
			return c.token
		}
	}
	return candidates[len(candidates)-1].token
}

// kthGroupMax returns the k-th largest of the groups' maxima, where k starts at 1.
func (d *drawer) kthGroupMax(k int) float32 {
	// sorted holds the k largest maxima so far, in ascending order. Insertions soon become rare, so this is close to one pass.
	d.sorted = append(d.sorted[:0], d.maxima[:k]...)
	slices.Sort(d.sorted)
	for _, largest := range d.maxima[k:] {
		if largest > d.sorted[0] {
			at, _ := slices.BinarySearch(d.sorted, largest)
			copy(d.sorted, d.sorted[1:at])
			d.sorted[at-1] = largest
		}
	}
	return d.sorted[0]
}

// candidatesAtLeast returns the tokens whose logits are at least cutoff.
func (d *drawer) candidatesAtLeast(cutoff float32) []candidate {
	d.candidates = d.candidates[:0]
	for group, largest := range d.maxima {
		if largest < cutoff {
			continue
		}
		for i, logit := range d.group(group) {
			if logit >= cutoff {
				d.candidates = append(d.candidates, candidate{int32(group*groupSize + i), float32(d.weight(logit, d.best))})
			}
		}
	}
	return d.candidates
}

func totalWeight(candidates []candidate) (sum float64) {
	for _, c := range candidates {
		sum += float64(c.weight)
	}
	return sum
}

// likeliest returns the smallest set of likeliest candidates whose count and total weight are enough. The set has at least
// one candidate, and is in no particular order.
//
// Sorting a whole vocabulary takes longer than a GPU's step. So this sums the candidates in a histogram of narrow bands of
// weight, and sorts only the band in which enough is reached.
func likeliest(candidates []candidate, enough func(count int, weight float64) bool) []candidate {
	// A weight's exponent and first five mantissa bits give 32 bands for each power of two. Band 0 has the weight 1.
	const bands, droppedBits = 1024, 18
	bandOf := func(c candidate) int {
		return min(bands-1, int((math.Float32bits(1)-math.Float32bits(c.weight))>>droppedBits))
	}
	var counts [bands]int32
	var weights [bands]float64
	for _, c := range candidates {
		band := bandOf(c)
		counts[band]++
		weights[band] += float64(c.weight)
	}
	// count and weight add up the bands before last, which is the band that makes them enough.
	last, count, weight := 0, 0, 0.0
	for last < bands-1 && !enough(count+int(counts[last]), weight+weights[last]) {
		count += int(counts[last])
		weight += weights[last]
		last++
	}

	// Drop the lighter bands, and move the candidates of the heavier bands in front of those of the last band.
	candidates = slices.DeleteFunc(candidates, func(c candidate) bool { return bandOf(c) > last })
	heavier := 0
	for i, c := range candidates {
		if bandOf(c) < last {
			candidates[heavier], candidates[i] = c, candidates[heavier]
			heavier++
		}
	}
	slices.SortFunc(candidates[heavier:], func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(a.token, b.token))
	})
	for _, c := range candidates[heavier:] {
		count++
		weight += float64(c.weight)
		if enough(count, weight) {
			break
		}
	}
	return candidates[:count]
}
