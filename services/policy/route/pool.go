package route

import (
	"math"
	"slices"

	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
)

// A single stream makes a worker take steps and cut its prompts into small chunks, for as long as the stream lasts. No price on one
// request captures that, so an elastic fleet sizes a prefill pool from its whole load, and the router keeps streams away from it.
// Prompts may go to any worker. The pool is filled in a fixed order, prefill workers first, so all gateways agree on it.
const (
	// prefillUtilization is how busy the prefill pool is planned to be, and backlogSeconds how soon it should clear a backlog.
	prefillUtilization = 0.8
	backlogSeconds     = 0.5
	// The other workers are planned to fill spaceUtilization of their slots and KV space, and stepUtilization of the ITL objective.
	spaceUtilization = 0.85
	stepUtilization  = 0.6
	// roundDownBelow is the fraction of a worker that streams may lack, so that a brief peak does not take one out of the pool.
	roundDownBelow = 0.3
	// If steps would take less than cheapSteps of a prefill's time, colocated workers serve more than two pools do: they import nothing,
	// and all their KV space holds streams. Such a fleet gives its pool up once the load needs more than busyFleet of its workers.
	cheapSteps = 0.15
	busyFleet  = 0.75
)

// sizePrefillPool sets each worker's prefillPoolDepth. The workers with the prefill role must come last.
func sizePrefillPool(workers []*Candidate, itl float64) {
	var forPrefill, forStreams, stepShares float64
	for _, c := range workers {
		backlog := c.queuedAround(math.Inf(1)).ahead
		forPrefill += (float64(c.Work.GetPrefillDemand()) + backlog/backlogSeconds) / prefillUtilization
		emptyStep := cost.StepTime(c.GetCosts(), 1, 0)
		forStreams += streamDemand(c, emptyStep)
		stepShares += emptyStep / (emptyStep + sched.TimeBetweenSteps(emptyStep, itl))
	}
	count := float64(len(workers))
	depth := min(forPrefill, count-max(1, math.Ceil(forStreams-roundDownBelow)))
	if stepShares < cheapSteps*count && forPrefill+forStreams > busyFleet*count {
		depth = 0
	}
	for _, c := range slices.Backward(workers) {
		c.prefillPoolDepth = max(0, depth)
		depth--
	}
}

// streamDemand returns how much of a worker its streams need: by slots, KV space, the time of a step, or the link for their hand-offs.
func streamDemand(c *Candidate, emptyStep float64) float64 {
	demand := cost.LinkTime(c.GetCosts(), "", int(c.Work.GetHandOffRate()))
	choices := c.choices()
	if choices == 0 {
		return demand
	}
	slots := float64(choices) / float64(max(1, c.GetCapacity().GetSlots()))
	space := float64(c.contextTokens()) / float64(max(1, c.GetCapacity().GetKvTokens()))
	demand = max(demand, max(slots, space)/spaceUtilization)
	if room := stepUtilization*c.Work.GetItl() - emptyStep; room > 0 {
		step := cost.StepTime(c.GetCosts(), int(c.Work.GetStreams()), int(c.Work.GetContextTokens()))
		demand = max(demand, (step-emptyStep)/room)
	}
	return demand
}
