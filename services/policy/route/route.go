// Package route chooses the workers for a request, and whether its prefill runs apart from its decode.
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
	// ByCost takes the least predicted time. So does the empty Router.
	ByCost Router = "cost"
	// RoundRobin is a baseline. It takes workers in turn, each with only its own cache, and Auto always splits.
	RoundRobin Router = "round-robin"
)

// Request is what routing needs to know of one prompt.
type Request struct {
	Tokens, MaxTokens int
	// Chain names the prompt without its last token for a worker's model.
	Chain         func(*batonv1.Fingerprint) kvtransfer.Chain
	Class         policy.Class
	TTFTLeft, ITL float64
	// Seed breaks ties. If Sticky is set it outweighs small differences too, so that requests with one seed stay together.
	Seed   uint64
	Sticky bool
}

func (r Request) weight() float64 {
	if r.Class == policy.Batch {
		return batchWeight
	}
	return 1
}

func (r Request) reservation() int { return sched.Reservation(r.Tokens, 0, r.MaxTokens) }

// View is the workers of one model at one moment.
type View struct {
	Prefillers, Decoders []*Candidate
	// Rivals counts the other gateways, and Turn the requests that this one has routed.
	Rivals, Turn int
	// Unheard counts the prefill workers that NATS does not reach.
	Unheard int
}

// Assignment is one worker's part in a request.
type Assignment struct {
	*Candidate
	Claim   Claim
	Sources []*batonv1.CacheSource
	// Spare is set if the other worker keeps the prompt's blocks.
	Spare bool
}

// Plan says who serves a request.
type Plan struct {
	// Prefill has no candidate on the local route.
	Decode, Prefill Assignment
	TTFT            float64
	Reason          string
	// Obstacle, if set, is why no prefill worker could be considered.
	Obstacle error
}

// queueMargin allows for the error of a prediction that rests on other requests.
const queueMargin = 1.25

// SafeTTFT is what to hold against an objective for the 95th percentile, which half of all predictions would miss.
func (p Plan) SafeTTFT() float64 {
	if c := cmp.Or(p.Prefill.Candidate, p.Decode.Candidate); len(c.Work.GetPending())+len(c.Unseen) > 0 {
		return queueMargin * p.TTFT
	}
	return p.TTFT
}

func needsPrefill(c *Candidate) bool { return c.GetServer().GetNeedsPrefill() }

// Route plans a request. The view must have a decode worker, and each of those must hold the prompt.
// The plan has only an Obstacle if they all need a prefill worker, and none can take it.
func Route(router Router, mode Split, view View, r Request) Plan {
	// Prefill leaves out the last token.
	wanted := mode != Never && r.Tokens > 1 && (mode == Always || len(view.Prefillers)+view.Unheard > 0)
	if slices.ContainsFunc(view.Decoders, needsPrefill) {
		able := slices.DeleteFunc(slices.Clone(view.Decoders), needsPrefill)
		if len(able) > 0 && (!wanted || len(view.Prefillers) == 0) {
			view.Decoders = able
		} else {
			wanted = true
		}
	}
	s := newSearch(router, view, r, wanted)
	splits := s.splits()
	locals := slices.DeleteFunc(slices.Clone(s.locals), func(x *route) bool { return needsPrefill(x.decoder.Candidate) })

	var plan Plan
	switch {
	case len(splits) == 0 && len(locals) == 0:
		plan.Obstacle = s.obstacle()
	case len(splits) == 0:
		local := cheapest(locals, view, r)
		plan = local.plan(r, "local: "+whyNoSplit(mode, r.Tokens))
		if wanted {
			plan.Obstacle = s.obstacle()
		}
	case router == RoundRobin:
		plan = splits[view.Turn%len(splits)].plan(r, "split: --router round-robin")
		plan.Decode.Spare, plan.Prefill.Spare = false, false
	case mode == Always:
		plan = cheapest(splits, view, r).plan(r, "split: --split always")
	case len(locals) == 0:
		plan = cheapest(splits, view, r).plan(r, "split: the decode servers cannot prefill")
	default:
		plan = weigh(cheapest(locals, view, r), cheapest(splits, view, r), r)
	}
	return plan
}

func whyNoSplit(mode Split, prompt int) string {
	switch {
	case mode == Never:
		return "--split never"
	case prompt < 2:
		return "one token needs no prefill"
	default:
		return "no prefill worker can take the prompt"
	}
}

// Chance spreads requests over workers that differ by less than a part of the least cost.
const (
	tiePart    = 0.02
	stickyPart = 0.5
	maxRivals  = 4
)

// cheapest allows for other gateways that see the same reports: each may just have sent a request like this one to any worker.
func cheapest(routes []*route, view View, r Request) *route {
	best := slices.MinFunc(routes, func(a, b *route) int { return cmp.Compare(a.cost, b.cost) })
	tie, rivals := tiePart*best.cost, float64(min(view.Rivals, maxRivals))
	if r.Sticky {
		tie = stickyPart * best.cost
	}
	onDecoder := tie + rivals*2*float64(min(r.MaxTokens, typicalOutput))*best.decoder.marginal
	onComputer := tie + rivals*2*best.computer.work
	least := math.Inf(1)
	for _, x := range routes {
		if x.cost > least {
			continue
		}
		guess := x.cost + onDecoder*x.decoder.luck(r.Seed) + onComputer*x.computer.luck(r.Seed)
		// Where nothing has been measured, all costs are equal.
		if guess < least || guess == least && x.decoder.requests() < best.decoder.requests() {
			best, least = x, guess
		}
	}
	return best
}

func weigh(local, split *route, r Request) Plan {
	chosen, name := local, "local"
	if split.cost <= local.cost {
		chosen, name = split, "split"
	}
	if chosen.computer.follows() && local.computer.follows() != split.computer.follows() {
		return chosen.plan(r, fmt.Sprintf("%s: %s is already computing this prefix", name, chosen.computer.GetId()))
	}
	reason := fmt.Sprintf("%s: %.1f ms to the first token through %s, or %.1f ms on %s alone",
		name, 1000*split.ttft, split.computer.GetId(), 1000*local.ttft, local.decoder.GetId())
	if others := local.decoder.requests(); others > 0 {
		reason += fmt.Sprintf(", where it stalls %d more for %.1f ms", others, 1000*local.stall)
	}
	return chosen.plan(r, reason)
}

func (x *route) plan(r Request, reason string) Plan {
	p, d := x.computer, x.decoder
	computing := Assignment{Candidate: p.Candidate, Sources: p.sources, Claim: Claim{Pending: &batonv1.Pending{
		Due: float32(p.due), Seconds: float32(p.work), Marks: Marks(p.chain, p.cached),
	}}}
	plan := Plan{Decode: computing, TTFT: x.ttft, Reason: reason}
	if p != d.prefill {
		plan.Prefill, plan.Decode = computing, Assignment{Candidate: d.Candidate, Claim: Claim{Pending: &batonv1.Pending{}}}
		// A server keeps what it likes.
		if d.GetServer() == nil {
			plan.Prefill.Spare = x.decoderKeeps(r.Seed)
			plan.Decode.Spare = !plan.Prefill.Spare
		}
	}
	plan.Decode.Claim.KVTokens = r.reservation()
	return plan
}

// decoderKeeps says which of the two workers keeps the prompt's blocks, since both keeping them would halve the
// fleet's cache: the one that has more of them already, or else either, by the sizes of their stores.
func (x *route) decoderKeeps(seed uint64) bool {
	p, d := x.computer, x.decoder
	if p.own != d.own {
		return d.own > p.own
	}
	size := func(c *Candidate) float64 { return float64(c.GetCapacity().GetStoreBytes()) }
	return d.luck(seed^p.chain.Block(p.end()-1, p.end()).Hint())*(size(d.Candidate)+size(p.Candidate)) < size(d.Candidate)
}

// HasSeat reports whether a request would get a slot and its KV space at once.
func (c *Candidate) HasSeat(r Request) bool {
	load, wanted := c.GetLoad(), r.reservation()+int(c.Work.GetWaitingKvTokens())
	for _, claim := range c.Unseen {
		wanted += claim.KVTokens
	}
	return max(c.Requests, int(load.GetRunning()+load.GetWaiting())+len(c.Unseen)) < int(c.GetCapacity().GetSlots()) &&
		int(load.GetReservedKvTokens())+min(wanted, int(c.GetCapacity().GetKvTokens())) <= int(c.GetCapacity().GetKvTokens())
}
