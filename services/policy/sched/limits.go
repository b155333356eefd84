package sched

import (
	"math"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// Times in this package are in seconds, unless their type says otherwise. An ITL objective of 0 means none.

// headroom is the part of an ITL objective that is planned for, since predictions can be off.
const headroom = 0.9

// Tighter returns the tighter of two ITL objectives.
func Tighter(a, b float64) float64 {
	if a <= 0 || b > 0 && b < a {
		return b
	}
	return a
}

// pace returns how many of the sequences count, the predicted time of their step, and their tightest ITL objective.
func pace[T any](c *batonv1.Costs, sequences []*Sequence[T], counts func(*Sequence[T]) bool) (streams int, step, itl float64) {
	context := 0
	for _, s := range sequences {
		if counts(s) {
			streams++
			context += s.Computed
			itl = Tighter(itl, s.group.itl)
		}
	}
	return streams, cost.StepTime(c, streams, context), itl
}

// ImportBytes is how much KV a worker may always import in one action.
const ImportBytes = 64 << 20

// ImportLimit returns how many bytes a worker imports between two steps. Imports get half of the time that the ITL objective
// leaves, so that a burst of blocks stalls no stream. They get at least a quarter of a step, so that hand-offs do not starve.
func ImportLimit(c *batonv1.Costs, tokenBytes int, step, itl float64) int {
	const most = 64 * ImportBytes
	if c.GetImportToken() <= 0 {
		return most
	}
	seconds := max((headroom*itl-step)/2, step/4)
	bytes := seconds / c.GetImportToken() * float64(tokenBytes)
	return int(min(most, max(ImportBytes, bytes)))
}

// ImportTime returns the most seconds that a worker spends on imports between two steps, while it awaits so many tokens.
func ImportTime(c *batonv1.Costs, tokenBytes, awaited int, step, itl float64) float64 {
	most := ImportLimit(c, tokenBytes, step, itl) / max(1, tokenBytes)
	return float64(min(awaited, most)) * c.GetImportToken()
}

// ExportLimit returns how long a worker may export KV between two steps. Exports get the half of the time that imports leave.
// If the step alone misses the objective, skipping exports would not save it, so they get a quarter of a step, or one block's time.
func ExportLimit(c *batonv1.Costs, step, itl float64) float64 {
	switch {
	case itl <= 0:
		return math.Inf(1)
	case step > itl:
		return max(step/4, cost.ExportTime(c, kvtransfer.BlockTokens))
	default:
		return max(0, headroom*itl-step) / 2
	}
}
