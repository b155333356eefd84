package route

import (
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
)

const (
	// typicalOutput stands for the length of an output, which nobody knows beforehand.
	typicalOutput = 128
	// messageTime is the seconds of the messages that start a transfer.
	messageTime = 0.001
	// maxSources bounds the peers that one prefix is fetched from.
	maxSources = 4
)

// segment is a part of a prompt, up to end, that one worker has cached.
type segment struct {
	holder *Candidate
	end    int
}

// cachedSegments covers as long a prefix of a chain as the workers have between them, each time with the worker that gets farthest.
func cachedSegments(workers []*Candidate, chain kvtransfer.Chain) (segments []segment) {
	end := 0
	for len(segments) < maxSources {
		best := segment{end: end}
		for _, c := range workers {
			if match := c.Cache.Match(chain, chain.Boundary(end)); match > best.end {
				best = segment{c, match}
			}
		}
		if best.holder == nil {
			break
		}
		segments = append(segments, best)
		end = best.end
	}
	return segments
}

// prefillEstimate is how one worker, of either role, would get a prompt's KV. Its times are in seconds.
type prefillEstimate struct {
	*Candidate
	chain kvtransfer.Chain
	// own is the length of the prefix that the worker has cached, and cached the length with the blocks of sources.
	own, cached int
	sources     []*batonv1.CacheSource
	// start is where the worker would begin to compute. It lies beyond cached if another request there shares more of the prompt.
	start int
	// loading is the time to fetch and import the prefix, and work the time to compute the rest.
	loading, work float64
	// due is the time until the prompt's deadline.
	due float64
	backlog
	// partnerAhead is the prefill with earlier deadlines on the other worker of this one's device.
	partnerAhead float64
}

func estimatePrefill(c *Candidate, r Request, chain kvtransfer.Chain, segments []segment) *prefillEstimate {
	p := &prefillEstimate{Candidate: c, chain: chain, own: c.Cache.Match(chain, 0)}
	p.cached = p.own
	for _, s := range segments {
		if s.end <= p.cached {
			continue
		}
		if s.holder != c && !p.planFetch(s) {
			break
		}
		p.cached = max(s.end, c.Cache.Match(chain, s.end))
	}
	p.start = max(p.cached, c.pendingMatch(chain))
	p.work = p.computeTime(p.start)
	p.due = sched.Due(r.TTFTLeft, p.computeTime(p.cached))
	p.loading += p.importTime(p.start)
	if p.start > 0 {
		p.loading += c.GetCosts().GetCheckpointCopy()
	}
	p.backlog = backlogFor(c, r, p.due, p.work)
	// The prefix that is shared with another request has yet to be computed, whichever of the two goes first.
	p.ahead = max(p.ahead, p.computeTime(p.cached)-p.work)
	return p
}

// shareDeviceWith takes in the prompts of the worker's partner, since the two compute in one order of urgency.
func (p *prefillEstimate) shareDeviceWith(partner *Candidate, r Request) {
	b := queuedAround(partner, r, p.due, p.work)
	p.partnerAhead = b.ahead
	p.overtaken += b.overtaken
}

// planFetch adds a peer's segment to the sources if fetching it beats computing it, and reports whether it did.
func (p *prefillEstimate) planFetch(s segment) bool {
	// vLLM and SGLang cannot fetch from a peer's cache.
	if p.GetServer() != nil {
		return false
	}
	fetch := messageTime + cost.LinkTime(p.GetCosts(), s.holder.GetAddress(), s.end-p.chain.Boundary(p.cached))
	fetch += p.GetCosts().GetCheckpointLink()
	saved := p.computeTime(p.cached) - p.computeTime(s.end) - p.importTime(s.end-p.cached)
	if fetch >= saved || kvtransfer.Compatible(s.holder.GetFingerprint(), p.GetFingerprint()) != nil {
		return false
	}
	p.loading += fetch
	p.sources = append(
		p.sources,
		&batonv1.CacheSource{Address: s.holder.GetAddress(), Incarnation: s.holder.GetIncarnation(), End: int32(s.end)},
	)
	return true
}

func (p *prefillEstimate) end() int { return p.chain.Len() }

func (p *prefillEstimate) computeTime(start int) float64 {
	return cost.PrefillTime(p.GetCosts(), start, p.end(), p.batchTokens())
}

func (p *prefillEstimate) importTime(tokens int) float64 {
	return float64(tokens) * p.GetCosts().GetImportToken()
}

// sharesPendingPrefix reports whether the worker is already going to compute at least half of what the prompt lacks.
func (p *prefillEstimate) sharesPendingPrefix() bool {
	return p.start > p.cached && 2*(p.start-p.cached) >= p.end()-p.cached
}

// decodeEstimate is what a request would find on the worker that decodes it, whoever prefills it.
type decodeEstimate struct {
	// The embedded estimate is for prefilling on this worker.
	*prefillEstimate
	// others counts the worker's other requests that generate tokens, each by its weight.
	others float64
	// step is the time of the worker's step now, and addedStep what this request would add to it.
	step, addedStep float64
	// laterStep is the step once all of the worker's requests are streaming, and this one too.
	laterStep float64
	// firstStep is the time from when the request has its KV until its first token.
	firstStep float64
	// slotWait is the time until the request gets a slot and KV space.
	slotWait float64
	// decodeCost is the cost of generating the output: the request's own steps, and what they add to the others'.
	decodeCost float64
}

func estimateDecode(p *prefillEstimate, r Request) *decodeEstimate {
	costs, work, capacity := p.GetCosts(), p.Work, p.GetCapacity()
	choices := p.choices()
	batchRequests := min(choices, int(work.GetBatchSlots()))
	d := &decodeEstimate{prefillEstimate: p, others: float64(choices-batchRequests) + batchWeight*float64(batchRequests)}

	streams, context := int(work.GetStreams()), int(work.GetContextTokens())
	d.step = cost.StepTime(costs, streams, context)
	d.addedStep = cost.StepTime(costs, streams+1, context+r.Tokens) - d.step
	d.firstStep = d.step + d.addedStep
	if streams > 0 {
		// The step under way is half done on average.
		d.firstStep += d.step / 2
	}

	tokens := p.contextTokens()
	d.laterStep = cost.StepTime(costs, min(choices, int(capacity.GetSlots())), min(tokens, int(capacity.GetKvTokens()))) + d.addedStep
	requests := p.requests()
	if r.Class != policy.Batch {
		// Batch requests would be preempted, so they hold nothing up.
		requests -= batchRequests
		tokens -= int(work.GetBatchKvTokens())
	}
	d.slotWait = slotWait(capacity, requests, tokens+r.reservation(), d.laterStep)
	if d.slotWait > 0 && isWithinShare(p.Candidate, r) {
		d.slotWait = min(d.slotWait, r.preemptionDelay(p.work, d.laterStep))
	}
	d.decodeCost = r.steps() * (r.weight()*(d.laterStep+latenessCost(d.laterStep, r.ITL)) + d.others*d.addedStep)
	return d
}

// slotWait predicts how long a new request waits behind so many others, if all of them together want so many tokens of KV space.
func slotWait(capacity *batonv1.Capacity, others, tokens int, step float64) float64 {
	requests := others + 1
	forSlot := float64(requests - int(capacity.GetSlots()))
	forSpace := float64((tokens-int(capacity.GetKvTokens()))*requests) / float64(max(1, tokens))
	// So many requests have to finish first. Each of the running ones finishes once in a typical output's time.
	mustFinish := max(forSlot, forSpace)
	if mustFinish <= 0 || others == 0 {
		return 0
	}
	running := max(1, float64(requests)-mustFinish)
	return max(1, mustFinish) * typicalOutput * step / running
}

// chunked is a local prefill that has to share the decode worker with streams.
type chunked struct {
	// work is the time of all chunks, and count their number.
	work, count float64
	// between is the time of the step and the imports between two chunks.
	between float64
	// lateness is the cost, for each stream, of the gaps that the chunks push beyond the ITL objective.
	lateness float64
	// overrun is how far one chunk pushes a gap beyond the ITL objective, as a share of that objective.
	overrun float64
}

// chunkedPrefill predicts a local prefill between steps of a given time, with the worker's own --chunk setting.
func (d *decodeEstimate) chunkedPrefill(step, itl float64) chunked {
	if d.work == 0 {
		return chunked{}
	}
	// vLLM and SGLang fill their batch whatever the objective.
	chunk := d.batchTokens()
	imports := sched.ImportTime(d.GetCosts(), int(d.GetCapacity().GetKvTokenBytes()), d.awaitedTokens(), step, itl)
	if d.GetServer() == nil {
		chunk = sched.ChunkLimit(d.GetCosts(), d.GetCapacity(), (d.start+d.end())/2, 1, sched.Gap{Step: step, ITL: itl, Taken: imports})
	}
	c := chunked{work: cost.PrefillTime(d.GetCosts(), d.start, d.end(), chunk), count: float64(cost.Chunks(d.end()-d.start, chunk))}
	if d.GetCapacity().GetLocalChunkTokens() == sched.Unchunked {
		// No step runs between the calls, so the streams feel the whole prompt as one gap.
		c.count = 1
	}
	c.between = step + imports
	c.lateness = c.count * (latenessCost(step+c.work/c.count, itl) - latenessCost(step, itl))
	if step < itl {
		c.overrun = max(0, (step+c.work/c.count)/itl-1)
	}
	return c
}

// interference is how a prefill and the streams on its device hold each other up.
type interference struct {
	// work is the time of the prefill's chunks, and slowdown the factor by which the steps between them stretch it.
	work, slowdown float64
	// lateness is the cost of gaps beyond the ITL objective for each present stream, and futureLateness that for a later stream.
	lateness, futureLateness float64
	// overrun is that of the chunks, for the present streams.
	overrun float64
	// backlogSlowdown is the factor by which small chunks and the steps between them stretch the worker's other prompts.
	backlogSlowdown float64
}

// betweenSteps predicts a prefill on this worker, in chunks between its own steps.
func (d *decodeEstimate) betweenSteps(r Request) interference {
	withOwnStream := d.chunkedPrefill(d.firstStep, r.ITL)
	i := interference{work: d.work, slowdown: 1, backlogSlowdown: 1, futureLateness: withOwnStream.lateness}
	if d.GetPartner() != "" && withOwnStream.count > 0 {
		// A stream that does not exist yet cannot be in the way of the first chunk. So an idle pair keeps a short prompt local.
		i.futureLateness *= 1 - 1/withOwnStream.count
	}
	if d.Work.GetStreams() > 0 && d.work > 0 {
		now := d.chunkedPrefill(d.step, d.Work.GetItl())
		i.work = now.work
		i.slowdown += now.count * now.between / now.work
		i.backlogSlowdown = i.slowdown * now.work / d.work
		i.lateness = now.lateness
		i.overrun = now.overrun
	} else if len(d.Unreported)+len(d.Work.GetPending()) > 0 {
		// The worker has no stream yet, but soon will.
		i.lateness = withOwnStream.lateness
	}
	return i
}

// aroundPauses predicts a prefill of so many seconds on this worker's partner, which pauses for this worker's steps.
func (d *decodeEstimate) aroundPauses(work float64) interference {
	i := interference{work: work, slowdown: 1}
	if d.Work.GetStreams() > 0 && d.step > 0 {
		i.slowdown += d.step / sched.TimeBetweenSteps(d.step, d.Work.GetItl())
	}
	i.backlogSlowdown = i.slowdown
	return i
}

// samplesInChunk reports whether a local prefill gives the first token with no step of its own.
func (d *decodeEstimate) samplesInChunk() bool {
	return d.work > 0 && d.GetServer() == nil
}
