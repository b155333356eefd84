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
	spaceUtilization = 0.8
	stepUtilization  = 0.55
	// roundDownBelow is the fraction of a worker that streams may lack, so that a brief peak does not take one out of the pool.
	roundDownBelow = 0.3
	// If steps would take less than cheapSteps of a prefill's time, colocated workers serve more than two pools do: they import nothing,
	// and all their KV space holds streams. Such a fleet gives its pool up once the load needs more than busyFleet of its workers.
	cheapSteps = 0.15
	busyFleet  = 0.75
)

// sizePrefillPool sets each worker's prefillPoolDepth. The workers with the prefill role must come last.
func sizePrefillPool(workers []*Candidate, itl float64) {
	var forNewPrompts, forBacklog, forStreams, stepShares float64
	for _, c := range workers {
		forNewPrompts += float64(c.Work.GetPrefillDemand()) / prefillUtilization
		forBacklog += pendingPrefill(c) / backlogSeconds / prefillUtilization
		emptyStep := cost.StepTime(c.GetCosts(), 1, 0)
		forStreams += streamDemand(c, emptyStep)
		stepShares += emptyStep / (emptyStep + sched.TimeBetweenSteps(emptyStep, itl))
	}
	count := float64(len(workers))
	forPrefill := forNewPrompts + forBacklog
	// Prefill may have what the streams leave. If the two need more than the whole fleet, it may have its share of that.
	left := count - max(1, math.Ceil(forStreams-roundDownBelow))
	share := math.Floor(count * forNewPrompts / (forNewPrompts + max(1, forStreams)))
	depth := min(forPrefill, max(left, share))
	if stepShares < cheapSteps*count && forPrefill+forStreams > busyFleet*count {
		depth = 0
	}
	for _, c := range slices.Backward(workers) {
		c.prefillPoolDepth = max(0, depth)
		depth--
	}
}

// streamDemand returns how much of a worker its streams need: by slots, KV space, the time of a step, or the link for their hand-offs.
// Requests that wait for their prefill do not count, or a backlog of prompts would take workers away from prefill.
func streamDemand(c *Candidate, emptyStep float64) float64 {
	streams, context := int(c.Work.GetStreams()), int(c.Work.GetContextTokens())
	slots := float64(streams) / float64(max(1, c.GetCapacity().GetSlots()))
	space := float64(context) / float64(max(1, c.GetCapacity().GetKvTokens()))
	link := cost.LinkTime(c.GetCosts(), "", int(c.Work.GetHandOffRate()))
	demand := max(max(slots, space)/spaceUtilization, link)
	if room := stepUtilization*c.Work.GetItl() - emptyStep; room > 0 {
		demand = max(demand, (cost.StepTime(c.GetCosts(), streams, context)-emptyStep)/room)
	}
	return demand
}
