// Package route chooses the workers for a request, and whether its prefill runs apart from its decode.
//
// [Route] is the whole decision. estimate.go predicts what a request would meet on each worker, option.go
// has the cost formula, and search.go finds the cheapest option among the workers of shortlist.go.
// elastic.go lends workers to the other role, and pool.go says how many prefill needs. Times in this package are in seconds.
package route

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/sched"
)

// Split says when prompts go to a prefill worker.
type Split string

const (
	// Auto splits where that costs all requests together less time.
	Auto Split = "auto"
	// Always splits whenever a prefill worker can take the prompt.
	Always Split = "always"
	// Never leaves every prompt to its decode worker.
	Never Split = "never"
)

// Router says how workers are chosen.
type Router string

const (
	// ByCost takes the option with the least cost. The empty Router does the same.
	ByCost Router = "cost"
	// RoundRobin is a baseline for experiments. It takes the workers in turn, fetches from no peer, and under Auto always splits.
	RoundRobin Router = "round-robin"
)

// Request is what routing needs to know of one prompt.
type Request struct {
	Tokens, MaxTokens int
	// Chain returns the block keys of the prompt without its last token, for a worker's model.
	Chain  func(*batonv1.Fingerprint) kvtransfer.Chain
	Class  policy.Class
	Tenant *batonv1.Tenant
	// TTFTLeft is what is left of the TTFT objective, and ITL is the ITL objective, or 0 for none.
	TTFTLeft, ITL float64
	// Seed breaks ties. If Sticky is set, it also outweighs moderate differences in cost, so that requests with one seed stay together.
	Seed   uint64
	Sticky bool
}

func (r Request) weight() float64 {
	if r.Class == policy.Batch {
		return batchWeight
	}
	return 1
}

// steps is how many decode steps the request is assumed to take.
func (r Request) steps() float64 { return float64(min(r.MaxTokens, typicalOutput) - 1) }

func (r Request) reservation() int { return sched.Reservation(r.Tokens, 0, r.MaxTokens) }

// pending returns the request as a worker will report it, without its prefill.
func (r Request) pending() *batonv1.Pending {
	return &batonv1.Pending{Tenant: r.Tenant.GetId(), Class: int32(r.Class.Proto())}
}

// preemptionDelay returns how long the request waits for a slot that it can take from another. It is at least a step,
// so that a free slot elsewhere is preferred.
func (r Request) preemptionDelay(prefill, step float64) float64 {
	if r.Class == policy.Realtime {
		return step + sched.RealtimeWait(r.TTFTLeft, prefill)
	}
	return step
}

// View is the workers of one model at one moment.
type View struct {
	Prefillers, Decoders []*Candidate
	// PeerGateways counts the other gateways.
	PeerGateways int
	// Turn counts the requests that this gateway has routed.
	Turn int
	// OffBus counts the prefill workers that NATS does not reach.
	OffBus int
	// everyWorker is set by Lend if some workers are in both lists, and has each worker once.
	everyWorker []*Candidate
}

// all returns the workers whose caches can be fetched from.
func (v View) all() []*Candidate {
	if v.everyWorker != nil {
		return v.everyWorker
	}
	return slices.Concat(v.Decoders, v.Prefillers)
}

func (v View) elastic() bool { return v.everyWorker != nil }

// partnerOf returns the worker that shares a worker's device, or nil if the view has none.
func (v View) partnerOf(c *Candidate) *Candidate {
	if c.GetPartner() == "" {
		return nil
	}
	others := v.Prefillers
	if c.prefersPrefill() {
		others = v.Decoders
	}
	if i := slices.IndexFunc(others, func(other *Candidate) bool { return other.GetIncarnation() == c.GetPartner() }); i >= 0 {
		return others[i]
	}
	return nil
}

// Assignment is one worker's part in a request.
type Assignment struct {
	*Candidate
	InFlightLoad InFlightLoad
	// Sources are the peers from which the worker should fetch cached blocks.
	Sources []*batonv1.CacheSource
	// Redundant is set if the other worker keeps the prompt's blocks, so that this worker's copies are redundant.
	Redundant bool
}

// Plan says who serves a request.
type Plan struct {
	// Prefill has no candidate on the local route.
	Decode, Prefill Assignment
	// TTFT is a prediction.
	TTFT float64
	// Reason explains the choice, for the request's record.
	Reason string
	// Obstacle, if set, is why no prefill worker could be considered.
	Obstacle error
}

// queueMargin allows for the error of a prediction that depends on other requests.
const queueMargin = 1.25

// SafeTTFT returns the prediction to compare with a 95th-percentile objective. The plain prediction would be exceeded half the time.
func (p Plan) SafeTTFT() float64 {
	prefiller := cmp.Or(p.Prefill.Candidate, p.Decode.Candidate)
	if len(prefiller.Work.GetPending())+len(prefiller.Unreported) > 0 {
		return queueMargin * p.TTFT
	}
	return p.TTFT
}

// Route plans a request. The view must have at least one decode worker, and the prompt must fit the context of each.
// If no decode worker can prefill and no prefill worker can take the prompt, the plan has nothing but an Obstacle.
func Route(router Router, mode Split, view View, r Request) Plan {
	// Prefill leaves out the last token, so a prompt of one token has nothing to split.
	hasPrefillers := len(view.Prefillers)+view.OffBus > 0
	if len(view.Decoders) == 1 && slices.Equal(view.Decoders, view.Prefillers) {
		// The last worker of an elastic fleet has nobody to split with.
		hasPrefillers = false
	}
	wantSplits := r.Tokens > 1 && (mode == Always || mode != Never && hasPrefillers)
	if slices.ContainsFunc(view.Decoders, (*Candidate).cannotPrefill) {
		selfSufficient := slices.DeleteFunc(slices.Clone(view.Decoders), (*Candidate).cannotPrefill)
		if len(selfSufficient) > 0 && (!wantSplits || len(view.Prefillers) == 0) {
			view.Decoders = selfSufficient
		} else {
			wantSplits = true
		}
	}
	if view.elastic() {
		sizePrefillPool(view.everyWorker, r.ITL)
	}
	s := newSearch(router, view, r, wantSplits, shortlistSize)
	splits := s.splits()
	if len(splits) == 0 && s.shortened && s.mismatch != nil {
		// Workers that can pair may be among those that were left out.
		s = newSearch(router, view, r, wantSplits, math.MaxInt)
		splits = s.splits()
	}
	locals := slices.DeleteFunc(slices.Clone(s.locals), func(o *option) bool { return o.decoder.cannotPrefill() })

	var plan Plan
	switch {
	case len(splits) == 0 && len(locals) == 0:
		plan.Obstacle = s.obstacle()
	case len(splits) == 0:
		plan = s.cheapest(locals).plan(r, "local: "+whyNoSplit(mode, r.Tokens))
		if wantSplits {
			plan.Obstacle = s.obstacle()
		}
	case router == RoundRobin:
		plan = splits[view.Turn%len(splits)].plan(r, "split: --router round-robin")
		plan.Decode.Redundant = false
		plan.Prefill.Redundant = false
	case mode == Always:
		plan = s.cheapest(splits).plan(r, "split: --split always")
	case len(locals) == 0:
		plan = s.cheapest(splits).plan(r, "split: the decode servers cannot prefill")
	default:
		plan = planCheaper(s.cheapest(locals), s.cheapest(splits), r)
	}
	return plan
}

func whyNoSplit(mode Split, promptTokens int) string {
	switch {
	case mode == Never:
		return "--split never"
	case promptTokens < 2:
		return "one token needs no prefill"
	default:
		return "no prefill worker can take the prompt"
	}
}

// planCheaper chooses between the best local and the best split option, and explains the choice.
func planCheaper(local, split *option, r Request) Plan {
	chosen, other, name := local, split, "local"
	if split.cost <= local.cost {
		chosen = split
		other = local
		name = "split"
	}
	return chosen.plan(r, fmt.Sprintf("%s: %s (first token in %.1f ms through %s, or %.1f ms on %s alone)",
		name, whyCheaper(chosen, other), 1000*split.ttft, split.prefiller.GetId(), 1000*local.ttft, local.decoder.GetId()))
}
