package route

import (
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
)

// A route's cost is the time that it adds to all requests together, with these weights.
const (
	// lateWeight is added for time beyond an objective.
	lateWeight  = 4
	batchWeight = 0.1
	// A stall that keeps within the ITL objective is spread over many gaps, and hardly felt.
	stallWeight = 0.25
	// A prefill also delays requests that have yet to come: their prompts, and on a decode worker their streams.
	futurePrompts = 0.5
	futureStreams = 0.25
	// Computing what another worker is already computing takes that time from a burst's later requests too.
	repeatWeight = 4
)

const (
	// typicalOutput stands for the length of an answer, which nobody knows beforehand.
	typicalOutput = 128
	// hop is the time of the messages that start a transfer.
	hop = 0.001
	// maxSources bounds the peers that one prefix is gathered from.
	maxSources = 4
)

// segment is a worker that continues a chain up to end.
type segment struct {
	holder *Candidate
	end    int
}

// segments covers as much of a chain as the workers have between them, each time with the one that reaches farthest.
func segments(workers []*Candidate, chain kvtransfer.Chain) (cover []segment) {
	for end := 0; len(cover) < maxSources; {
		best := segment{end: end}
		for _, c := range workers {
			if reach := c.Cache.Reach(chain, chain.Boundary(end)); reach > best.end {
				best = segment{c, reach}
			}
		}
		if best.holder == nil {
			break
		}
		cover, end = append(cover, best), best.end
	}
	return cover
}

// prefill is how one worker would come by a prompt's KV.
type prefill struct {
	*Candidate
	chain kvtransfer.Chain
	// It has own tokens itself, cached with those of the sources, and from with those promised to other requests.
	own, cached, from int
	sources           []*batonv1.CacheSource
	loading, work     float64
	due               float64
	backlog
}

func newPrefill(c *Candidate, r Request, chain kvtransfer.Chain, cover []segment) *prefill {
	costs := c.GetCosts()
	p := &prefill{Candidate: c, chain: chain, own: c.Cache.Reach(chain, 0)}
	p.cached = p.own
	for _, s := range cover {
		if s.end <= p.cached {
			continue
		}
		if s.holder != c {
			// A server fetches from no peer.
			if c.GetServer() != nil {
				break
			}
			pull := hop + cost.LinkTime(costs, s.holder.GetAddress(), s.end-chain.Boundary(p.cached))
			saved := p.time(p.cached) - p.time(s.end) - float64(s.end-p.cached)*costs.GetImportToken()
			if pull >= saved || kvtransfer.Compatible(s.holder.GetFingerprint(), c.GetFingerprint()) != nil {
				break
			}
			p.loading += pull
			p.sources = append(p.sources, &batonv1.CacheSource{Address: s.holder.GetAddress(), Incarnation: s.holder.GetIncarnation(), End: int32(s.end)})
		}
		p.cached = max(s.end, c.Cache.Reach(chain, s.end))
	}
	p.from = max(p.cached, c.promised(chain))
	p.work, p.due = p.time(p.from), sched.Due(r.TTFTLeft, p.time(p.cached))
	p.loading += p.importTime(p.from)
	p.backlog = c.backlog(p.due)
	// What is promised has yet to be computed, whoever goes first.
	p.ahead = max(p.ahead, p.time(p.cached)-p.work)
	return p
}

func (p *prefill) end() int { return len(p.chain.Tokens()) }

func (p *prefill) time(from int) float64 {
	return cost.PrefillTime(p.GetCosts(), from, p.end(), p.batch())
}

func (p *prefill) importTime(tokens int) float64 {
	return float64(tokens) * p.GetCosts().GetImportToken()
}

// follows reports whether the worker is already going to compute most of what the prompt lacks.
func (p *prefill) follows() bool { return p.from > p.cached && 2*(p.from-p.cached) >= p.end()-p.cached }

// decoding is what a request would find on a decode worker, whoever prefills.
type decoding struct {
	*prefill
	// others counts its other requests, by their weight.
	others float64
	// step is its present one, and firstStep and marginal are with this request.
	step, firstStep, marginal float64
	seatWait, cost            float64
}

func newDecoding(p *prefill, r Request) *decoding {
	costs, work, capacity, load := p.GetCosts(), p.Work, p.GetCapacity(), p.GetLoad()
	requests, tokens := p.requests(), int(load.GetReservedKvTokens())+int(work.GetWaitingKvTokens())
	for _, claim := range p.Unseen {
		tokens += claim.KVTokens
	}
	batch := min(requests, int(work.GetBatchSlots()))
	d := &decoding{prefill: p, others: float64(requests-batch) + batchWeight*float64(batch)}
	d.step = cost.StepTime(costs, int(work.GetStreams()), int(work.GetContextTokens()))
	d.marginal = cost.StepTime(costs, int(work.GetStreams())+1, int(work.GetContextTokens())+r.Tokens) - d.step
	d.firstStep = d.step + d.marginal
	if work.GetStreams() > 0 {
		d.firstStep += d.step / 2
	}

	seated := min(requests, int(capacity.GetSlots()))
	usualStep := cost.StepTime(costs, seated, min(tokens, int(capacity.GetKvTokens()))) + d.marginal
	if r.Class != policy.Batch {
		requests, tokens = requests-batch, tokens-int(work.GetBatchKvTokens())
	}
	tokens += r.reservation()
	// So many requests must end first, and they end at the rate of the seated ones.
	before := max(float64(requests+1-int(capacity.GetSlots())), float64((tokens-int(capacity.GetKvTokens()))*(requests+1))/float64(max(1, tokens)))
	if before > 0 && requests > 0 {
		d.seatWait = max(1, before) * typicalOutput * usualStep / max(1, float64(requests+1)-before)
	}
	output := float64(min(r.MaxTokens, typicalOutput) - 1)
	d.cost = output * (r.weight()*(usualStep+late(usualStep, r.ITL)) + d.others*d.marginal)
	return d
}

func late(seconds, objective float64) float64 {
	if objective <= 0 {
		return 0
	}
	return lateWeight * max(0, seconds-objective)
}

// route is one way to serve a request.
type route struct {
	decoder *decoding
	// computer is the prefill worker, or the decode worker itself.
	computer   *prefill
	ttft, cost float64
	// stall is how long it holds up the decode worker's streams.
	stall float64
}

func (r Request) costOf(ttft float64) float64 {
	return r.weight() * (ttft + lateWeight*max(0, ttft-r.TTFTLeft))
}

// chargeRepeat adds to the cost of a route that computes a prefix which another worker has promised.
func (x *route) chargeRepeat(promised int) {
	if p := x.computer; p.from < promised {
		x.cost += repeatWeight * (p.work - p.time(promised))
	}
}

// interleaved returns the time of a local prefill between steps, how many chunks it has, and the weighted time by which their gaps are late.
func (d *decoding) interleaved(step, itl float64) (work, count, lateness float64) {
	if d.work == 0 {
		return 0, 0, 0
	}
	// A server's chunks know nothing of objectives.
	chunk := d.batch()
	if d.GetServer() == nil {
		chunk = sched.LocalChunk(d.GetCosts(), (d.from+d.end())/2, d.batch(), step, itl)
	}
	work, count = cost.PrefillTime(d.GetCosts(), d.from, d.end(), chunk), float64(cost.Chunks(d.end()-d.from, chunk))
	return work, count, count * (late(step+work/count, itl) - late(step, itl))
}

func localRoute(d *decoding, r Request) *route {
	work, pace, lateness := d.work, 1.0, 0.0
	_, _, futureLateness := d.interleaved(d.firstStep, r.ITL)
	if d.Work.GetStreams() > 0 && work > 0 {
		var count float64
		work, count, lateness = d.interleaved(d.step, d.Work.GetItl())
		pace += count * d.step / work
	} else if len(d.Unseen)+len(d.Work.GetPending()) > 0 {
		lateness = futureLateness
	}
	local := &route{decoder: d, computer: d.prefill, stall: work + d.importTime(d.from)}
	local.ttft = d.seatWait + d.loading + work*pace + d.firstStep
	suffered := d.ahead + d.behind
	if d.cached < d.end() {
		local.ttft, suffered = local.ttft+d.ahead*pace, d.behind
	}
	local.cost = r.costOf(local.ttft) + d.cost + r.weight()*stallWeight*suffered + d.others*(stallWeight*local.stall+lateness) +
		(futurePrompts+float64(d.overtaken))*work + futureStreams*(work+futureLateness)
	return local
}

func splitRoute(d *decoding, p *prefill, r Request) *route {
	move := func(tokens int) float64 {
		return cost.LinkTime(d.GetCosts(), p.GetAddress(), tokens) + d.importTime(tokens)
	}
	held := d.chain.Boundary(min(d.own, d.end()-1))
	// Only the last chunk's blocks travel after prefill, unless the link is the slower of the two.
	unhidden := p.end() - max(held, p.chain.Boundary(p.end()-min(p.end()-p.from, p.batch())))
	computed := p.loading + p.work + move(unhidden)
	if p.cached < p.end() {
		computed += p.ahead
	}
	split := &route{decoder: d, computer: p, stall: d.importTime(d.end())}
	split.ttft = d.seatWait + 2*hop + max(computed, d.importTime(held)+move(p.end()-held)) + d.firstStep
	split.cost = r.costOf(split.ttft) + d.cost + r.weight()*stallWeight*(d.ahead+d.behind) + d.others*stallWeight*split.stall + (futurePrompts+float64(p.overtaken))*p.work
	return split
}
