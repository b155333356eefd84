package policy

import (
	"cmp"
	"math"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// leastSlowdown is what a throttled GPU counts as, since its clock swings and it may get worse.
const leastSlowdown = 2

// Slowdown returns how many times as long a worker's work counts, by its most throttled GPU. It is 1 if none is.
func Slowdown(w *batonv1.Worker) float64 {
	slowdown := 1.0
	for _, g := range w.GetGpus() {
		if !g.GetThrottled() {
			continue
		}
		slowdown = max(slowdown, leastSlowdown)
		if g.GetSmClockHertz() > 0 {
			slowdown = max(slowdown, g.GetMaxSmClockHertz()/g.GetSmClockHertz())
		}
	}
	return slowdown
}

// chargeThrottling adds to costs and not to predictions, since workers learn their slower times by themselves.
func (x *route) chargeThrottling(r Request) {
	x.cost += (Slowdown(x.computer.Worker)-1)*(r.weight()+futurePrompts)*x.computer.work +
		(Slowdown(x.decoder.Worker)-1)*(x.decoder.cost+r.weight()*x.decoder.firstStep)
}

// alikeRatio is how far kinds of GPU may differ in compute for each byte, and still suit the same.
const alikeRatio = 1.2

// AdviseGPUs gives prefill the kinds with more compute for their bandwidth, and decode the others.
func AdviseGPUs(workers []*batonv1.Worker) (kinds []*batonv1.GPUAdvice) {
	seen := map[string]bool{}
	for _, w := range workers {
		for _, g := range w.GetGpus() {
			if seen[g.GetUuid()] || g.GetPeakFlops() <= 0 || g.GetPeakBandwidthBytesPerSecond() <= 0 {
				continue
			}
			seen[g.GetUuid()] = true
			if i := slices.IndexFunc(kinds, func(k *batonv1.GPUAdvice) bool { return k.GetName() == g.GetName() }); i >= 0 {
				kinds[i].Count++
			} else {
				kinds = append(kinds, &batonv1.GPUAdvice{Name: g.GetName(), Count: 1, FlopsPerByte: g.GetPeakFlops() / g.GetPeakBandwidthBytesPerSecond()})
			}
		}
	}
	slices.SortStableFunc(kinds, func(a, b *batonv1.GPUAdvice) int { return cmp.Compare(b.GetFlopsPerByte(), a.GetFlopsPerByte()) })
	for _, kind := range kinds {
		switch most, least := kinds[0].GetFlopsPerByte(), kinds[len(kinds)-1].GetFlopsPerByte(); {
		case most < alikeRatio*least:
			kind.Suits = "either"
		case kind.GetFlopsPerByte() > math.Sqrt(most*least):
			kind.Suits = "prefill"
		default:
			kind.Suits = "decode"
		}
	}
	return kinds
}
