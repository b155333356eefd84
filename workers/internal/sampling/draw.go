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

// groupSize is how many neighbouring logits share one maximum. A draw works on these maxima as far as it can,
// because an exponential for each of 150,000 logits takes longer than a GPU's share of a step.
const groupSize = 64

var minusInfinity = float32(math.Inf(-1))

type candidate struct {
	token  int32
	weight float32 // the likeliest has 1
}

// drawer has the buffers of one draw.
type drawer struct {
	logits []float32
	// maxima has each group's largest logit, and best the largest of all. Logits that are no numbers never count.
	maxima      []float32
	best        float32
	temperature float64

	cumulative []float64
	sorted     []float32
	candidates []candidate
}

var drawers = sync.Pool{New: func() any { return new(drawer) }}

// pick finds no token if no logit is above minus infinity.
func pick(logits []float32, parameters *batonv1.Parameters, random *rand.ChaCha8) (token int32, ok bool) {
	d, _ := drawers.Get().(*drawer)
	defer drawers.Put(d)
	greedy := d.scan(logits)
	if d.best == minusInfinity {
		return 0, false
	}
	d.temperature = min(orOne(parameters.Temperature), math.MaxFloat32)
	if !(d.temperature > 0) || math.IsInf(float64(d.best), 1) {
		return greedy, true
	}
	topK, topP := int(parameters.GetTopK()), orOne(parameters.TopP)
	minP := min(1, parameters.GetMinP())
	if !(topK > 0 && topK < len(logits) || topP < 1 || minP > 0) {
		if token, ok := d.drawByRejection(random); ok {
			return token, true
		}
	}
	return d.drawFiltered(topK, topP, minP, random), true
}

// scan finds the maxima, and returns the first token with the largest logit.
func (d *drawer) scan(logits []float32) int32 {
	d.logits, d.maxima, d.best = logits, d.maxima[:0], minusInfinity
	bestGroup := 0
	for start := 0; start < len(logits); start += groupSize {
		largest := largestOf(logits[start:min(start+groupSize, len(logits))])
		if largest > d.best {
			d.best, bestGroup = largest, len(d.maxima)
		}
		d.maxima = append(d.maxima, largest)
	}
	return int32(bestGroup*groupSize + slices.Index(d.group(bestGroup), d.best))
}

func (d *drawer) group(i int) []float32 {
	return d.logits[i*groupSize : min((i+1)*groupSize, len(d.logits))]
}

// largestOf compares floats as integers, which needs no branch. Among positive floats the largest has the
// largest bits, read as signed. Among negative ones it has the smallest.
func largestOf(logits []float32) float32 {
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
	largest := minusInfinity
	for _, logit := range logits {
		if logit > largest {
			largest = logit
		}
	}
	return largest
}

// weight is a logit's probability, relative to that of a larger one.
func (d *drawer) weight(logit, larger float32) float64 {
	return math.Exp((float64(logit) - float64(larger)) / d.temperature)
}

// floorAt returns the logit that lies so many nats below the best. It is above minus infinity, which is never drawn.
func (d *drawer) floorAt(nats float64) float32 {
	return max(-math.MaxFloat32, min(d.best, d.best-float32(nats*d.temperature)))
}

func uniform(random *rand.ChaCha8) float64 {
	const mantissa = 53
	return float64(random.Uint64()>>(64-mantissa)) / (1 << mantissa)
}

// drawByRejection samples the softmax exactly. It proposes a group in proportion to its maximum's weight and one of
// its tokens evenly, and accepts that token with its weight relative to the maximum. At least one proposal in groupSize is accepted.
func (d *drawer) drawByRejection(random *rand.ChaCha8) (token int32, ok bool) {
	floor, sum := d.floorAt(negligible), 0.0
	d.cumulative = d.cumulative[:0]
	for _, largest := range d.maxima {
		if largest >= floor {
			sum += d.weight(largest, d.best)
		}
		d.cumulative = append(d.cumulative, sum)
	}
	// All these fail once in 10^28 draws.
	const mostProposals = 64 * groupSize
	for range mostProposals {
		// The point is above 0, so the search ends on a group that has weight.
		group, _ := slices.BinarySearch(d.cumulative, (1-uniform(random))*sum)
		token := group*groupSize + int(random.Uint64()%groupSize)
		threshold := uniform(random)
		if token < len(d.logits) && d.logits[token] >= floor && threshold < d.weight(d.logits[token], d.maxima[group]) {
			return int32(token), true
		}
	}
	return 0, false
}

// drawFiltered applies top_k, top_p and min_p in that order. It weighs only the tokens that can pass them.
func (d *drawer) drawFiltered(topK int, topP, minP float64, random *rand.ChaCha8) int32 {
	floor := d.floorAt(negligible)
	if topK > 0 && topK < len(d.maxima) {
		// So many groups have a logit this large.
		floor = max(floor, d.rankedMaximum(topK))
	}
	if minP > 0 && !(topP < 1) {
		// top_p would count the tokens below min_p too. The margin leaves borderline ones to the exact test.
		const margin = 0.01
		floor = max(floor, d.floorAt(margin-math.Log(minP)))
	}
	candidates := d.candidatesFrom(floor)

	if topK > 0 && topK < len(candidates) {
		candidates = likeliest(candidates, func(count int, _ float64) bool { return count >= topK })
	}
	if topP < 1 {
		wanted := topP * total(candidates)
		candidates = likeliest(candidates, func(_ int, weight float64) bool { return weight >= wanted })
	}
	if minP > 0 {
		candidates = slices.DeleteFunc(candidates, func(c candidate) bool { return c.weight < float32(minP) })
	}

	rest := uniform(random) * total(candidates)
	for _, c := range candidates {
		rest -= float64(c.weight)
		if rest < 0 {
			return c.token
		}
	}
	return candidates[len(candidates)-1].token
}

// rankedMaximum returns the groups' maximum of that rank, counted from 1.
func (d *drawer) rankedMaximum(rank int) float32 {
	// sorted holds the largest so far, ascending. Few maxima get in after the first ones.
	d.sorted = append(d.sorted[:0], d.maxima[:rank]...)
	slices.Sort(d.sorted)
	for _, largest := range d.maxima[rank:] {
		if largest > d.sorted[0] {
			at, _ := slices.BinarySearch(d.sorted, largest)
			copy(d.sorted, d.sorted[1:at])
			d.sorted[at-1] = largest
		}
	}
	return d.sorted[0]
}

func (d *drawer) candidatesFrom(floor float32) []candidate {
	d.candidates = d.candidates[:0]
	for group, largest := range d.maxima {
		if largest < floor {
			continue
		}
		for i, logit := range d.group(group) {
			if logit >= floor {
				d.candidates = append(d.candidates, candidate{int32(group*groupSize + i), float32(d.weight(logit, d.best))})
			}
		}
	}
	return d.candidates
}

func total(candidates []candidate) (sum float64) {
	for _, c := range candidates {
		sum += float64(c.weight)
	}
	return sum
}

// likeliest returns the fewest top candidates, and at least one, that are enough. They are in no particular order.
//
// Sorting a whole vocabulary takes longer than a GPU's step. So it adds the candidates up in narrow
// bands of weight, and sorts only the band in which enough is reached.
func likeliest(candidates []candidate, enough func(count int, weight float64) bool) []candidate {
	// A weight's leading bits give 32 bands to each power of two, from 1 downwards.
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
	last, count, weight := 0, 0, 0.0
	for last < bands-1 && !enough(count+int(counts[last]), weight+weights[last]) {
		count += int(counts[last])
		weight += weights[last]
		last++
	}

	// Candidates of the heavier bands go first, and those of the last band after them.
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
