package route

import (
	"slices"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
)

// Roles says whether a worker is bound to its role.
type Roles string

const (
	// Elastic lets the router give a worker the other role's phase.
	Elastic Roles = "elastic"
	// Fixed keeps each worker to its role. The empty Roles does the same.
	Fixed Roles = "fixed"
)

// Lends reports whether workers are lent to the other role. The other routers and modes are for experiments, which need fixed roles.
func (r Roles) Lends(router Router, mode Split) bool {
	return r == Elastic && router != RoundRobin && mode != Always && mode != Never
}

// Lend returns a view in which each elastic worker is also a candidate for the other role's phase. A fleet without
// prefill workers stays colocated. targetLength is the context that the request's prompt and longest output need.
func (v View) Lend(targetLength int) View {
	if len(v.Prefillers) == 0 {
		return v
	}
	lent := v
	lent.Decoders = slices.Grow(slices.Clone(v.Decoders), len(v.Prefillers))
	lent.Prefillers = slices.Grow(slices.Clone(v.Prefillers), len(v.Decoders))
	for _, c := range v.Prefillers {
		// A borrowed worker must give the answer that a decode worker would, and let it grow as long.
		standsIn := func(d *Candidate) bool {
			reachable := min(targetLength, int(d.GetCapacity().GetContextTokens()))
			return kvtransfer.SameKeys(c.GetFingerprint(), d.GetFingerprint()) && c.Holds(reachable)
		}
		if c.GetElastic() && (len(v.Decoders) == 0 || slices.ContainsFunc(v.Decoders, standsIn)) {
			lent.Decoders = append(lent.Decoders, c)
		}
	}
	for _, c := range v.Decoders {
		if c.GetElastic() && !c.OffBus {
			lent.Prefillers = append(lent.Prefillers, c)
		}
	}
	if len(lent.Decoders)+len(lent.Prefillers) > len(v.Decoders)+len(v.Prefillers) {
		lent.everyWorker = v.all()
	}
	return lent
}

const (
	// prefillPoolCost is the cost of a stream on the first worker of the prefill pool. It is just under missCost, so that
	// a stream goes there only to keep an objective. Each further worker of the pool costs as much again.
	prefillPoolCost = 0.8 * missCost
	// From crowdedStep of the ITL objective on, a step leaves ever less time for imports, and its streams risk a miss.
	crowdedStep = 0.4
	// roleMargin is how much better a prefill worker must be for its first stream than a decode worker.
	// It keeps roles where nothing is gained.
	roleMargin = 0.1
)

// elasticCost is what a stream costs on a worker of an elastic fleet, beyond its decodeCost.
func (d *decodeEstimate) elasticCost(r Request) float64 {
	// The square keeps a worker cheap while prompts need only a small part of it.
	cost := prefillPoolCost * d.prefillPoolDepth * min(1, d.prefillPoolDepth)
	if r.ITL > 0 {
		// As in streamDemand, only the running streams count.
		cost += missCost * ramp((d.step+d.addedStep)/r.ITL, crowdedStep)
	}
	if d.prefersPrefill() && d.others == 0 {
		cost += roleMargin * r.steps() * r.weight() * d.laterStep
	}
	return cost
}

// idleSpaceCost is the cost of a second in which a worker's whole KV space is reserved and unused.
const idleSpaceCost = 4 * missCost

// idleSpace is what a split costs in an elastic fleet that is so busy that its job would wait beyond the TTFT objective. All that
// time the prompt holds KV space on the decode worker, which keeps other long prompts out. Such a fleet does better colocated.
func (j *jobEstimate) idleSpace(decoder *Candidate, r Request) float64 {
	overdue := max(0, j.time-j.chunks-max(0, r.TTFTLeft))
	return idleSpaceCost * overdue * float64(r.reservation()) / float64(max(1, decoder.GetCapacity().GetKvTokens()))
}

const (
	// MoveBackInterval is how often a stream is considered for a move.
	MoveBackInterval = 250 * time.Millisecond
	// leastTokensToMove is how many tokens a stream must have left for a move to be worth its messages.
	leastTokensToMove = 32
	// moveBackGain is the share of its cost that a stream must save by moving. It is well above roleMargin, so nothing flaps.
	moveBackGain = 0.3
	// moveSteps is the gap in which a stream moves, in the target's steps: most of the step under way, and then its own.
	moveSteps = 1.7
	// lentPrefillDemand is the prefill demand from which a decode worker counts as lent to the prefill pool.
	lentPrefillDemand = 0.3
)

// MayMoveBack reports whether a worker's streams could have to move. It spares most streams the cost of MoveBack.
func MayMoveBack(w *batonv1.Worker, work *batonv1.Work) bool {
	return w.GetRole() == roles.Prefill || work.GetPrefillDemand() >= lentPrefillDemand
}

// MoveBack returns the worker to which a stream should move, or nil if it should stay on the one with the source incarnation.
// A stream leaves the prefill pool for the workers outside it, or else a prefill worker for a decode worker.
//
// The view is a result of Lend, and its decode workers must be able to take the stream. The request describes the stream
// as it is now, with its output as part of the prompt. The caller tries only one move for each stream.
func MoveBack(view View, source string, r Request) *Candidate {
	i := slices.IndexFunc(view.everyWorker, func(c *Candidate) bool { return c.GetIncarnation() == source })
	if i < 0 || r.MaxTokens < leastTokensToMove || !MayMoveBack(view.everyWorker[i].Worker, view.everyWorker[i].Work) {
		return nil
	}
	from := view.everyWorker[i]
	sizePrefillPool(view.everyWorker, r.ITL)
	estimate := func(c *Candidate) *decodeEstimate { return estimateDecode(&prefillEstimate{Candidate: c}, r) }
	streamCost := func(d *decodeEstimate) float64 { return (d.decodeCost + d.elasticCost(r)) * Slowdown(d.Worker) }
	staying := estimate(from)
	keepsObjective := staying.laterStep <= r.ITL

	var best *Candidate
	least := (1 - moveBackGain) * streamCost(staying)
	for _, c := range view.Decoders {
		isBack := !c.inPrefillPool() && (from.inPrefillPool() || from.prefersPrefill() && !c.prefersPrefill())
		if !isBack || !c.HasFreeSlot(r) {
			continue
		}
		moved := estimate(c)
		if keepsObjective && moveSteps*moved.laterStep > r.ITL {
			continue
		}
		if cost := streamCost(moved); cost < least {
			best = c
			least = cost
		}
	}
	return best
}

// PlanMove returns the plan of a stream that goes to a given worker with its KV. The worker that it leaves goes on keeping the blocks.
// Otherwise conversations would gather in the decode workers' stores, and the prefill workers' would go unused.
func PlanMove(to *Candidate, r Request) Plan {
	load := InFlightLoad{Pending: r.pending(), KVTokens: r.reservation()}
	return Plan{Decode: Assignment{Candidate: to, InFlightLoad: load, Redundant: true}}
}
