package sched

import "time"

// A prefill and a decode worker that share a device are each other's partner. While the prefill worker has nothing to do,
// the decode worker runs as usual. Otherwise the prefill worker has the device, and pauses between the layers of its
// engine calls. In each pause, the decode worker's scheduler decides what cannot wait for the next one.

// Pause is a moment at which a prefill worker lets its partner use the device.
type Pause struct {
	Began time.Time
	// Next is the predicted seconds from the end of this pause to the next one.
	Next float64
	// Priority is that of the prefill that waits.
	Priority Priority
}

// Priority is a request's place in the order of urgency. Those of two schedulers in one process can be compared.
type Priority struct {
	claim
	deadline time.Time
}

// nothingToPrefill is more urgent than any request.
var nothingToPrefill = Priority{claim: claim{tenantRank: tenantRank{rank: pinnedRank}}}

func priorityOf(g *group) Priority { return Priority{claimOf(g, classRank(g)), g.deadline} }

// longestGap is how long a stream without an ITL objective waits for its next step while the partner prefills.
const longestGap = 1.0

// TimeBetweenSteps returns for how long a prefill may have the device between two steps that take a given time each.
// Prefill always gets some of the device, so that it does not starve: half, if the step alone misses the objective anyway.
func TimeBetweenSteps(step, itl float64) float64 {
	switch {
	case itl <= 0:
		return max(longestGap, step)
	case step > itl:
		return step
	default:
		return max(headroom*itl-step, step/4)
	}
}

// sharedDevice is a scheduler's view of its partner. The zero value is that of a worker with a device of its own.
type sharedDevice struct {
	// pause is set on the decode worker while the partner waits.
	pause *Pause
	// lastStep is when the latest step ended, and gapHasPrefill is set once this worker has computed a chunk since.
	lastStep      time.Time
	gapHasPrefill bool
	// chunkTime is set on the prefill worker while the partner has streams.
	chunkTime float64
}

// pausedPrompt reports whether the partner has paused in the middle of a prompt.
func (d *sharedDevice) pausedPrompt() bool {
	return d.pause != nil && d.pause.Priority != nothingToPrefill
}

func (d *sharedDevice) stepped(now time.Time) {
	d.lastStep = now
	d.gapHasPrefill = false
}

// stepIsDue reports whether the streams would wait too long if their step were left to the next pause.
// Two steps always have some prefill between them, so every pause ends.
func (d *sharedDevice) stepIsDue(now time.Time, timeBetweenSteps float64) bool {
	hadPrefill := d.gapHasPrefill || d.lastStep.Before(d.pause.Began)
	return hadPrefill && now.Sub(d.lastStep).Seconds()+d.pause.Next > timeBetweenSteps
}
