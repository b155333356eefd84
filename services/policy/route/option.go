package route

import (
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
// A prefill on a worker that has streams, or whose partner has, is charged for those in the same way. elastic.go has more terms.
// Time beyond a TTFT or ITL objective is added again, times lateWeight. The risk of missing one costs up to missCost,
// since a request that is a little late is lost to goodput just as one that is very late.
//
// For example, take a prefill of 100 ms and a decode worker with 8 streams, and leave out the steps, which are the same either way.
// Local prefill costs 100 + 8 × 0.25 × 100 + 0.5 × 100 + 0.25 × 100 = 375 ms. A split with a transfer of 10 ms, of which 2 are
// the import, costs 110 + 8 × 0.25 × 2 + 0.5 × 100 = 164 ms, and wins unless the prefill worker has 211 ms of work ahead of it.
const (
	lateWeight = 4
	missCost   = 50
	// safeSlack is the share of its slack that a request can wait with no risk. Later prompts may overtake it, and predictions err.
	safeSlack   = 0.25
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
	// terms add up to the cost.
	terms [termCount]float64
	// stall is how long the option holds up the decode worker's streams.
	stall float64
}

func (o *option) charge(t term, cost float64) {
	o.terms[t] += cost
	o.cost += cost
}

// localOption prefills on the worker that decodes.
func localOption(d *decodeEstimate, r Request) *option {
	prefill := d.betweenSteps(r)
	o := &option{decoder: d, prefiller: d.prefillEstimate, stall: prefill.work + d.importTime(d.start)}
	o.ttft = d.slotWait + d.loading + prefill.work*prefill.slowdown
	if !d.samplesInChunk() {
		o.ttft += d.firstStep
	}
	// A prompt that needs computing waits for the backlog ahead of it. The rest of the backlog stalls its stream later.
	stalledBy := d.ahead + d.behind
	if d.cached < d.end() {
		o.ttft += (d.ahead + d.partnerAhead) * prefill.backlogSlowdown
		stalledBy = d.behind
	}
	o.chargeCommon(r, prefill.work, stalledBy)
	o.charge(stalledStreams, d.latenessCost(prefill))
	o.charge(laterStreams, d.futureCost(prefill))
	return o
}

// latenessCost is what a prefill on the worker's device costs its streams by making them miss their ITL objective.
func (d *decodeEstimate) latenessCost(prefill interference) float64 {
	return d.others*prefill.lateness + missCost*min(1, d.others*prefill.overrun)
}

// futureCost is what a prefill on the worker's device costs the streams that come while it runs.
// A prefill worker expects none, since it gets streams only while it has little to prefill.
func (d *decodeEstimate) futureCost(prefill interference) float64 {
	if d.prefersPrefill() {
		return 0
	}
	return futureStreams * (prefill.work + prefill.futureLateness)
}

// jobEstimate is what a prefill job would meet on a worker, and what it would do to the streams on that worker's device.
type jobEstimate struct {
	*prefillEstimate
	// time is from when the job is queued until it is computed.
	time float64
	// streamCost is the cost for those streams, and futureCost that for the ones that come while it runs.
	streamCost, futureCost float64
	// chunks is the engine's time for the job.
	chunks float64
}

// estimateJob takes the estimate of the worker that has the streams on p's device: p itself, or its partner. That is nil if none can.
func estimateJob(p *prefillEstimate, streams *decodeEstimate, r Request) *jobEstimate {
	prefill := interference{work: p.work, slowdown: 1, backlogSlowdown: 1}
	j := &jobEstimate{prefillEstimate: p}
	if streams != nil {
		prefill = streams.aroundPauses(p.work)
		if streams.prefillEstimate == p {
			prefill = streams.betweenSteps(r)
			j.time = streams.slotWait
		}
		j.streamCost = streams.others*stallWeight*prefill.work + streams.latenessCost(prefill)
		j.futureCost = streams.futureCost(prefill)
	}
	j.chunks = prefill.work
	j.time += p.loading + prefill.work*prefill.slowdown
	if p.cached < p.end() {
		j.time += (p.ahead + p.partnerAhead) * prefill.backlogSlowdown
	}
	return j
}

// splitOption prefills on another worker, and hands the KV over.
func splitOption(d *decodeEstimate, job *jobEstimate, r Request) *option {
	p := job.prefillEstimate
	moveTime := func(tokens int) float64 {
		return cost.LinkTime(d.GetCosts(), p.GetAddress(), tokens) + d.importTime(tokens)
	}
	// The decode worker pulls only what it does not hold, but always the last block.
	held := d.chain.Boundary(min(d.own, d.end()-1))

	// Blocks travel while later chunks are computed, so only those of the last chunk add to the prefill's time.
	lastChunk := min(p.end()-p.start, p.batchTokens())
	afterPrefill := p.end() - max(held, p.chain.Boundary(p.end()-lastChunk))
	computeBound := job.time + moveTime(afterPrefill)
	// Earlier hand-offs keep the link or the imports busy, whichever is slower.
	awaited := d.awaitedTokens()
	earlier := max(cost.LinkTime(d.GetCosts(), p.GetAddress(), awaited), d.importTime(awaited))
	linkBound := earlier + d.importTime(held) + moveTime(p.end()-held)

	// A checkpoint is exported, sent and imported only after all that.
	checkpoint := p.GetCosts().GetCheckpointCopy() + d.GetCosts().GetCheckpointLink() + d.GetCosts().GetCheckpointCopy()

	o := &option{decoder: d, prefiller: p, stall: d.importTime(d.end()) + d.GetCosts().GetCheckpointCopy()}
	// The job goes out only once the decode worker has room. A worker without room frees some only after the prompts ahead.
	wait := d.slotWait
	if wait > 0 {
		wait += d.ahead
	}
	o.ttft = wait + 2*messageTime + max(computeBound, linkBound) + checkpoint + d.firstStep
	o.chargeCommon(r, job.chunks, d.ahead+d.behind)
	o.charge(stalledStreams, job.streamCost)
	o.charge(laterStreams, job.futureCost)
	return o
}

// missRisk says how likely the option is to miss the TTFT objective, from 0 to 1. It grows with the share of the slack that
// waiting uses up. A prompt that is too long for the objective misses it on every route, so the risk then decides nothing.
func (o *option) missRisk(r Request) float64 {
	unhindered := o.prefiller.computeTime(o.prefiller.cached)
	slack := r.TTFTLeft - unhindered
	if slack <= 0 {
		return 1
	}
	return ramp((o.ttft-unhindered)/slack, safeSlack)
}

// ramp is 0 for a share up to from, and rises evenly to 1 for a share of 1 or more.
func ramp(share, from float64) float64 { return min(1, max(0, share-from)/(1-from)) }

// chargeCommon adds the terms that both routes share. stalledBy is the backlog that would stall the request's own stream.
func (o *option) chargeCommon(r Request, prefill, stalledBy float64) {
	o.charge(firstToken, r.weight()*(o.ttft+lateWeight*max(0, o.ttft-r.TTFTLeft)))
	o.charge(missedObjective, r.weight()*missCost*o.missRisk(r))
	o.charge(ownStream, r.weight()*stallWeight*stalledBy)
	o.charge(decoding, o.decoder.decodeCost)
	o.charge(stalledStreams, o.decoder.others*stallWeight*o.stall)
	o.charge(otherPrompts, (futurePrompts+float64(o.prefiller.overtaken))*prefill)
}

// chargeRepeat adds to the cost if the option computes a prefix that another worker already has pending.
func (o *option) chargeRepeat(pendingElsewhere int) {
	if p := o.prefiller; p.start < pendingElsewhere {
		o.charge(repeatedPrefix, repeatWeight*(p.work-p.computeTime(pendingElsewhere)))
	}
}

// chargeThrottling adds to the cost but not to the predicted TTFT, because workers learn their slower times by themselves.
func (o *option) chargeThrottling(r Request) {
	o.charge(throttling, (Slowdown(o.prefiller.Worker)-1)*(r.weight()+futurePrompts)*o.prefiller.work)
	o.charge(throttling, (Slowdown(o.decoder.Worker)-1)*(o.decoder.decodeCost+r.weight()*o.decoder.firstStep))
}

// plan turns the chosen option into the workers' assignments.
func (o *option) plan(r Request, reason string) Plan {
	p, d := o.prefiller, o.decoder
	pending := r.pending()
	pending.Due = float32(p.due)
	pending.Seconds = float32(p.work)
	pending.Marks = p.chain.Hints(p.cached)
	prefill := Assignment{Candidate: p.Candidate, Sources: p.sources, InFlightLoad: InFlightLoad{Pending: pending}}
	plan := Plan{Decode: prefill, TTFT: o.ttft, Reason: reason}
	if isSplit := p != d.prefillEstimate; isSplit {
		plan.Prefill = prefill
		plan.Decode = Assignment{Candidate: d.Candidate, InFlightLoad: InFlightLoad{Pending: r.pending(), AwaitedTokens: d.end() - d.own}}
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
	// Only the prefill worker gets the checkpoints inside the prompt, and they are of no use without the blocks.
	if p.chain.HasCheckpoints() {
		return false
	}
	if p.own != d.own {
		return d.own > p.own
	}
	decodeStore := float64(d.GetCapacity().GetStoreBytes())
	prefillStore := float64(p.GetCapacity().GetStoreBytes())
	lastBlock := p.chain.Block(p.end()-1, p.end())
	return d.random(seed^lastBlock.Hint())*(decodeStore+prefillStore) < decodeStore
}
