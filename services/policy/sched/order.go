package sched

import (
	"cmp"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// stretch is how many times its own prefill a prompt waits at most for shorter ones of its class.
const stretch = 4

// Due returns the time until a prompt's deadline, from what is left of its TTFT objective and the computing that it needs.
// A deadline is set once, so short prompts overtake a long one only for a while.
func Due(ttftLeft, work float64) float64 { return ttftLeft + stretch*work }

// Place is a request's standing in a worker's line.
type Place struct {
	Due time.Time
	// Batch work yields to all other work, unless it has been promoted.
	Batch, Promoted bool
	// Settled is set while it has a seat that others of its class may not take.
	Settled bool
}

// Promote makes the most overdue batch request queue as an interactive one that has just come. Only one
// is promoted at a time: batch work never starves, and a backlog of it never buries the other classes.
func Promote(now time.Time, line []*Place) {
	oldest := now
	for _, p := range line {
		if p.Promoted {
			return
		}
		if p.Batch && p.Due.Before(oldest) {
			oldest = p.Due
		}
	}
	// The answers to one prompt share a deadline.
	for _, p := range line {
		if p.Batch && p.Due.Equal(oldest) {
			p.Due, p.Promoted = now.Add(policy.Objectives{}.Of(policy.Interactive).TTFT), true
		}
	}
}

// Ahead orders requests for Seats.
func Ahead(a, b Place) int {
	tier := func(p Place) (tier int) {
		if p.Batch && !p.Promoted {
			tier += 2
		}
		if !p.Settled {
			tier++
		}
		return tier
	}
	return cmp.Or(cmp.Compare(tier(a), tier(b)), a.Due.Compare(b.Due))
}

// Shed returns which of the waiting requests gives up its place in a full line to a newcomer:
// the last of the lowest class, if that is below the newcomer's.
func Shed(waiting []batonv1.Class, newcomer batonv1.Class) (index int, ok bool) {
	lowest := newcomer
	for i, class := range waiting {
		if class > newcomer && class >= lowest {
			index, lowest = i, class
		}
	}
	return index, lowest > newcomer
}
