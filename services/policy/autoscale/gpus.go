package autoscale

import (
	"cmp"
	"math"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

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
