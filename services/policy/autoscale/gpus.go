package autoscale

import (
	"cmp"
	"math"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// alikeRatio is how far kinds of GPU may differ in FLOPs for each byte of bandwidth, and still suit either role equally.
const alikeRatio = 1.2

// AdviseGPUs says which role suits each kind of GPU in the fleet. Prefill is bound by compute and decode by memory bandwidth, so the
// kinds with more FLOPs for each byte than the geometric mean of the two extremes suit prefill, and the others suit decode.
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
				flopsPerByte := g.GetPeakFlops() / g.GetPeakBandwidthBytesPerSecond()
				kinds = append(kinds, &batonv1.GPUAdvice{Name: g.GetName(), Count: 1, FlopsPerByte: flopsPerByte})
			}
		}
	}
	slices.SortStableFunc(kinds, func(a, b *batonv1.GPUAdvice) int { return cmp.Compare(b.GetFlopsPerByte(), a.GetFlopsPerByte()) })
	for _, kind := range kinds {
		most := kinds[0].GetFlopsPerByte()
		least := kinds[len(kinds)-1].GetFlopsPerByte()
		switch {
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
