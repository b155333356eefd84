package route

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// An option's cost is the time, in seconds, that it adds to all requests together:
//
//	  weight × TTFT                             the request's own wait
//	+ weight × its steps                        its own decoding
//	+ others × what it adds to each step        the decode worker's other streams
//	+ others × stallWeight × its stall          the same streams, while its KV is computed or imported there
//	+ weight × stallWeight × their backlog      its own stream, while other prompts are computed there
//	+ (overtaken + futurePrompts) × prefill     the prompts that wait behind it, now or later
//	+ futureStreams × prefill                   later streams, if it is prefilled on the decode worker
//
// weight is 1, or batchWeight for a batch request, and others counts the decode worker's requests by their weight.
// Time beyond a TTFT or ITL objective is added again, times lateWeight.
//
// For example, take a prefill of 100 ms and a decode worker with 8 streams, and leave out the steps, which are the same either way.
// Local prefill costs 100 + 8 × 0.25 × 100 + 0.5 × 100 + 0.25 × 100 = 375 ms. A split with a transfer of 10 ms, of which 2 are
// the import, costs 110 + 8 × 0.25 × 2 + 0.5 × 100 = 164 ms, and wins unless the prefill worker has 211 ms of work ahead of it.
const (
	lateWeight  = 4
	batchWeight = 0.1
	// stallWeight is low because a stall within the ITL objective is spread over many gaps, and is hardly felt.
	stallWeight   = 0.25
	futurePrompts = 0.5
	futureStreams = 0.25
	// repeatWeight is for computing a prefix that another worker is already computing. In a burst, that also delays the later requests.
	repeatWeight = 4
)

// latenessCost returns the extra cost of a time that exceeds its objective. An objective of 0 means none.
func latenessCost(seconds, objective float64) float64 {
	if objective <= 0 {
		return 0
	}
	return lateWeight * max(0, seconds-objective)
}

// option is one way to serve a request.
type option struct {
	decoder *decodeEstimate
	// prefiller is the prefill worker, or on the local route the decode worker itself.
	prefiller  *prefillEstimate
	ttft, cost float64
	// stall is how long the option holds up the decode worker's streams.
	stall float64
}

// localOption prefills on the decode worker.
func localOption(d *decodeEstimate, r Request) *option {
	withOwnStream := d.chunkedPrefill(d.firstStep, r.ITL)
	work := d.work
	// slowdown is the factor by which the steps between the chunks stretch a prefill.
	slowdown := 1.0
	lateness := 0.0
	if d.Work.GetStreams() > 0 && work > 0 {
		now := d.chunkedPrefill(d.step, d.Work.GetItl())
		work = now.work
		slowdown += now.count * d.step / work
		lateness = now.lateness
	} else if len(d.Unreported)+len(d.Work.GetPending()) > 0 {
		// The worker has no stream yet, but soon will.
		lateness = withOwnStream.lateness
	}

	o := &option{decoder: d, prefiller: d.prefillEstimate, stall: work + d.importTime(d.start)}
	o.ttft = d.slotWait + d.loading + work*slowdown + d.firstStep
	// A prompt that needs computing waits for the backlog ahead of it. The rest of the backlog stalls its stream later.
	stalledBy := d.ahead + d.behind
	if d.cached < d.end() {
		o.ttft += d.ahead * slowdown
		stalledBy = d.behind
	}
	o.cost = o.commonCost(r, work, stalledBy) + d.others*lateness + futureStreams*(work+withOwnStream.lateness)
	return o
}

// splitOption prefills on a prefill worker, and hands the KV over.
func splitOption(d *decodeEstimate, p *prefillEstimate, r Request) *option {
	moveTime := func(tokens int) float64 {
		return cost.LinkTime(d.GetCosts(), p.GetAddress(), tokens) + d.importTime(tokens)
	}
	// The decode worker pulls only what it does not hold, but always the last block.
	held := d.chain.Boundary(min(d.own, d.end()-1))

	// Blocks travel while later chunks are computed, so only those of the last chunk add to the prefill's time.
	lastChunk := min(p.end()-p.start, p.batchTokens())
	afterPrefill := p.end() - max(held, p.chain.Boundary(p.end()-lastChunk))
	computeBound := p.loading + p.work + moveTime(afterPrefill)
	if p.cached < p.end() {
		computeBound += p.ahead
	}
	linkBound := d.importTime(held) + moveTime(p.end()-held)

	o := &option{decoder: d, prefiller: p, stall: d.importTime(d.end())}
	o.ttft = d.slotWait + 2*messageTime + max(computeBound, linkBound) + d.firstStep
	o.cost = o.commonCost(r, p.work, d.ahead+d.behind)
	return o
}

// commonCost has the terms that both routes share. stalledBy is the backlog that would stall the request's own stream.
func (o *option) commonCost(r Request, prefill, stalledBy float64) float64 {
	own := r.weight() * (o.ttft + lateWeight*max(0, o.ttft-r.TTFTLeft) + stallWeight*stalledBy)
	streams := o.decoder.others * stallWeight * o.stall
	prompts := (futurePrompts + float64(o.prefiller.overtaken)) * prefill
	return own + o.decoder.decodeCost + streams + prompts
}

// chargeRepeat adds to the cost if the option computes a prefix that another worker already has pending.
func (o *option) chargeRepeat(pendingElsewhere int) {
	if p := o.prefiller; p.start < pendingElsewhere {
		o.cost += repeatWeight * (p.work - p.computeTime(pendingElsewhere))
	}
}

// chargeThrottling adds to the cost but not to the predicted TTFT, because workers learn their slower times by themselves.
func (o *option) chargeThrottling(r Request) {
	o.cost += (Slowdown(o.prefiller.Worker) - 1) * (r.weight() + futurePrompts) * o.prefiller.work
	o.cost += (Slowdown(o.decoder.Worker) - 1) * (o.decoder.decodeCost + r.weight()*o.decoder.firstStep)
}

// plan turns the chosen option into the workers' assignments.
func (o *option) plan(r Request, reason string) Plan {
	p, d := o.prefiller, o.decoder
	pending := &batonv1.Pending{Due: float32(p.due), Seconds: float32(p.work), Marks: p.chain.Hints(p.cached)}
	prefill := Assignment{Candidate: p.Candidate, Sources: p.sources, InFlightLoad: InFlightLoad{Pending: pending}}
	plan := Plan{Decode: prefill, TTFT: o.ttft, Reason: reason}
	if isSplit := p != d.prefillEstimate; isSplit {
		plan.Prefill = prefill
		plan.Decode = Assignment{Candidate: d.Candidate, InFlightLoad: InFlightLoad{Pending: &batonv1.Pending{}}}
		// vLLM and SGLang decide for themselves what to keep.
		if d.GetServer() == nil {
			plan.Prefill.Redundant = o.decoderKeepsBlocks(r.Seed)
			plan.Decode.Redundant = !plan.Prefill.Redundant
		}
	}
	plan.Decode.InFlightLoad.KVTokens = r.reservation()
	return plan
}

// decoderKeepsBlocks says which of a split's two workers keeps the prompt's blocks, since both keeping them would halve
// the fleet's cache. It is the worker that already has more of them, or else a random one, weighted by the size of its store.
func (o *option) decoderKeepsBlocks(seed uint64) bool {
	p, d := o.prefiller, o.decoder
	if p.own != d.own {
		return d.own > p.own
	}
	decodeStore := float64(d.GetCapacity().GetStoreBytes())
	prefillStore := float64(p.GetCapacity().GetStoreBytes())
	lastBlock := p.chain.Block(p.end()-1, p.end())
	return d.random(seed^lastBlock.Hint())*(decodeStore+prefillStore) < decodeStore
}
