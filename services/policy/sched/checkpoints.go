package sched

import (
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// A model with a sliding window or a recurrent state can reuse a prefix only up to a checkpoint, and a checkpoint
// can be taken only where a chunk ends. Each costs a copy and much memory, so this file chooses their places.

const (
	// leastInterval is the shortest distance between the checkpoints that a long prompt gets at intervals.
	leastInterval = 1024
	// mostIntervals bounds those checkpoints for one prompt, as does intervalBudget, which is their share of the store's budget.
	mostIntervals  = 8
	intervalBudget = 1.0 / 8
	// intervalOverhead is the most that they may add to the prompt's prefill time.
	intervalOverhead = 0.05
)

// Checkpoints chooses the places of one worker's checkpoints.
type Checkpoints struct {
	Costs       *batonv1.Costs
	BatchTokens int
	Size        kvtransfer.CheckpointSize
	// Budget is the bytes that the worker's store has for checkpoints.
	Budget int64
}

// Pays reports whether a checkpoint at a position is worth taking, if the sequence's last one is at position last.
func (c Checkpoints) Pays(last, position int) bool {
	saved := cost.PrefillTime(c.Costs, last, position, c.BatchTokens)
	return position-last >= kvtransfer.BlockTokens && saved >= c.Costs.GetCheckpointCopy() && c.Size.At(position) <= c.Budget
}

// Next returns where a prefill from start to end should take its next checkpoint, or 0 for nowhere. last is the position of the
// sequence's last checkpoint. marks are the positions at which later prompts are likely to diverge from this one, in any order.
func (c Checkpoints) Next(last, start, end int, marks []int) int {
	wanted := slices.DeleteFunc(slices.Clone(marks), func(mark int) bool { return mark <= start || mark > end || !c.Pays(last, mark) })
	nextMark := slices.Min(append(wanted, end))

	// A checkpoint at an interval is left out if one at a mark follows soon, or if the prompt ends.
	if interval := c.interval(end); interval > 0 {
		position := (max(start, last+interval/2)/interval + 1) * interval
		if position+interval/2 <= nextMark {
			return position
		}
	}
	if len(wanted) == 0 {
		return 0
	}
	return nextMark
}

// interval returns the distance between the checkpoints of a long prompt, or 0 if it gets none.
// It is a power of two, so that prompts of similar lengths have theirs at the same positions.
func (c Checkpoints) interval(tokens int) int {
	most := min(mostIntervals, int(intervalBudget*float64(c.Budget))/int(max(1, c.Size.At(tokens))))
	for interval := leastInterval; interval < tokens; interval *= 2 {
		prefill := cost.PrefillTime(c.Costs, 0, interval, c.BatchTokens)
		if interval >= c.BatchTokens && tokens/interval <= most && c.Costs.GetCheckpointCopy() <= intervalOverhead*prefill {
			return interval
		}
	}
	return 0
}
