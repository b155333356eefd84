package simulate

import (
	"encoding/binary"
	"hash/crc32"
	"math/rand/v2"
	"slices"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/telemetry/stats"
)

// request is one request in flight.
type request struct {
	workload.Request
	number int
	sample *score.Sample
	chain  kvtransfer.Chain
	plan   route.Plan
	// decoding is the request's sequence on its decode worker.
	decoding *sequence
	// computed counts the prompt tokens that any worker has prefilled.
	computed int
	// firstToken and lastToken are the times of the request's first and latest token.
	firstToken, lastToken float64
	missed                bool
	// moveChecked is when the request was last considered for a move back, and triedMove is set once one has begun.
	moveChecked float64
	triedMove   bool
	// standby is the request's sequence on the target of a live migration, until that takes over.
	standby *sequence
	// followers are the turns that wait for this one to end, and awaited counts the turns that this one still waits for.
	followers []*request
	awaited   int
}

// gateway routes the requests and scores their tokens. It sees the workers' load without any delay.
type gateway struct {
	cluster   Cluster
	objective policy.Objective
	clock     *clock

	prefillers, decoders []*worker
	byID                 map[string]*worker
	// recent is recentView's result, as of recentAt.
	recent   route.View
	recentAt float64
	// blank stands for the tokens of every prompt.
	blank []int32
	// misses counts the requests that have missed the objective.
	misses int
}

func newGateway(c Cluster, requests []workload.Request) *gateway {
	longest := slices.MaxFunc(requests, func(a, b workload.Request) int { return a.Input - b.Input })
	g := &gateway{
		cluster:   c,
		objective: c.Objective.Class(),
		clock:     new(clock),
		byID:      map[string]*worker{},
		blank:     make([]int32, longest.Input),
	}
	// Without shared prefixes, a prefix cache would only slow the simulation down.
	caching := workload.SharesPrefixes(requests)
	for i := range c.Prefill {
		g.prefillers = append(g.prefillers, newWorker(g, roles.Prefill, i, c.Prefiller, c.Chunk, caching))
	}
	for i := range c.Decode {
		g.decoders = append(g.decoders, newWorker(g, roles.Decode, i, c.Decoder, c.Chunk, caching))
	}
	for _, w := range slices.Concat(g.prefillers, g.decoders) {
		g.byID[w.presence.GetId()] = w
	}
	return g
}

// startConversation lets the turns arrive that wait for no other. The first of them is the workload's request number first.
func (g *gateway) startConversation(turns []workload.Request, samples []score.Sample, first int) {
	requests := make([]*request, len(turns))
	for i, turn := range turns {
		requests[i] = &request{Request: turn, number: first + i, sample: &samples[i], awaited: len(turn.After)}
		for _, back := range turn.After {
			requests[i-back].followers = append(requests[i-back].followers, requests[i])
		}
	}
	for _, r := range requests {
		if len(r.After) == 0 {
			g.arrive(r)
		}
	}
}

// arrive places a request on a decode worker. If that worker's queue is full, it tries others by the gateway's retry rules.
func (g *gateway) arrive(r *request) {
	*r.sample = score.Sample{
		Scheduled: stats.Milliseconds(r.At), Input: r.Input, Asked: r.Output, Conversation: r.Conversation, Simulated: true,
	}
	// The last token needs no place in the context.
	if r.Input+r.Output-1 > int(g.cluster.Decoder.Capacity.GetContextTokens()) {
		g.fail(r, "the request is longer than the context")
		return
	}
	r.chain = chainOf(r.Request, g.blank)
	var history retry.History
	for {
		view := g.view(r)
		view.Decoders = without(view.Decoders, history.Excluded())
		if len(view.Decoders) == 0 {
			break
		}
		r.plan = route.Route(route.ByCost, g.cluster.Split, view, g.describe(r))
		if g.startDecode(r) == nil {
			return
		}
		history.Add(g.clock.time(), retry.Attempt{Worker: r.plan.Decode.Worker, Failure: retry.Refused})
		if history.Decide(retry.Limits{}) != retry.Retry {
			break
		}
	}
	g.fail(r, "the decode worker's queue is full")
}

func (g *gateway) startDecode(r *request) error {
	r.decoding = newSequence(r, g.byID[r.plan.Decode.GetId()], r.Output)
	isSplit := r.plan.Prefill.Candidate != nil
	if isSplit {
		r.decoding.progress.Awaits = sched.HandOff
	}
	if err := r.decoding.worker.add(r.decoding, r.plan.Decode, g.urgency(r)); err != nil {
		return err
	}
	r.sample.Route = "local"
	if isSplit {
		prefiller := g.byID[r.plan.Prefill.GetId()]
		prefiller.reserved[r.number] = r.plan.Prefill.InFlightLoad
	}
	return nil
}

// dispatch offers the job of a request whose sequence has its slot, and reports whether a prefill worker took it.
// held is how many of the prompt's tokens the decode worker already has.
func (g *gateway) dispatch(r *request, held int) bool {
	planned := g.byID[r.plan.Prefill.GetId()]
	delete(planned.reserved, r.number)
	var refused []string
	for assignment := r.plan.Prefill; assignment.Candidate != nil; {
		job := newSequence(r, g.byID[assignment.GetId()], sched.PrefillOnly)
		job.sent = held
		if job.worker.add(job, assignment, g.urgency(r)) == nil {
			r.sample.Route = "split"
			return true
		}
		refused = append(refused, assignment.GetIncarnation())
		if len(refused) == retry.MaxJobOffers {
			break
		}
		view := g.view(r)
		view.Decoders = []*route.Candidate{r.decoding.worker.candidate()}
		view.Prefillers = without(view.Prefillers, append(refused, r.decoding.worker.presence.GetIncarnation()))
		assignment = route.Route(route.ByCost, route.Always, view, g.describe(r)).Prefill
	}
	return false
}

func without(workers []*route.Candidate, incarnations []string) []*route.Candidate {
	return slices.DeleteFunc(workers, func(c *route.Candidate) bool { return slices.Contains(incarnations, c.GetIncarnation()) })
}

func candidates(workers []*worker) []*route.Candidate {
	all := make([]*route.Candidate, len(workers))
	for i, w := range workers {
		all[i] = w.candidate()
	}
	return all
}

func (g *gateway) view(r *request) route.View {
	view := route.View{Turn: r.number, Prefillers: candidates(g.prefillers), Decoders: candidates(g.decoders)}
	if g.cluster.Roles.Lends(route.ByCost, g.cluster.Split) {
		return view.Lend(r.Input + r.Output - 1)
	}
	return view
}

func (g *gateway) describe(r *request) route.Request {
	seed := uint64(r.number)
	if r.CacheKey != "" {
		seed = uint64(crc32.ChecksumIEEE([]byte(r.CacheKey)))
	}
	return route.Request{
		Tokens:    r.Input + r.sample.Output,
		MaxTokens: r.Output - r.sample.Output,
		Chain:     func(*batonv1.Fingerprint) kvtransfer.Chain { return r.chain },
		Class:     policy.Interactive,
		TTFTLeft:  g.ttftLeft(r),
		ITL:       g.objective.ITL.Seconds(),
		Seed:      seed,
		Sticky:    r.CacheKey != "",
	}
}

// moveBack follows each token of a request in an elastic fleet, and plays a live migration: the KV is copied over the link
// and imported while the stream goes on. The tokens that come meanwhile cost the target nothing, unlike real ones.
func (g *gateway) moveBack(r *request) {
	now := g.clock.now
	switch target := r.standby; {
	case target == nil:
		if !r.decoding.finished() && !r.triedMove && now >= max(r.firstToken, r.moveChecked)+route.MoveBackInterval.Seconds() {
			r.moveChecked = now
			g.beginMove(r)
		}
	case r.decoding.finished():
		r.standby = nil
		target.worker.scheduler.Finish(&target.entry)
		target.worker.wake()
	case target.arrived > 0 && target.progress.Computed >= target.arrived:
		r.standby = nil
		target.progress = r.decoding.progress
		target.worker.scheduler.Update(&target.entry, target.progress)
		target.worker.wake()
		r.decoding.movedAway = true
		r.decoding = target
	}
}

func (g *gateway) beginMove(r *request) {
	source := r.decoding
	to := route.MoveBack(g.recentView().Lend(r.Input+r.Output-1), source.worker.presence.GetIncarnation(), g.describe(r))
	if to == nil {
		return
	}
	r.triedMove = true
	g.recent = route.View{}
	target := newSequence(r, g.byID[to.GetId()], r.Output)
	target.progress = sched.Progress{Generated: source.progress.Generated, Awaits: sched.TakeOver}
	target.started = true
	urgency := g.urgency(r)
	urgency.TtftLeft = urgency.GetItl()
	if target.worker.add(target, route.PlanMove(to, g.describe(r)).Decode, urgency) != nil {
		return
	}
	r.standby = target
	tokens := source.progress.Computed
	g.clock.schedule(source.worker.copyTo(target.worker, tokens+source.worker.kind.StateTokens), &event{do: func() {
		target.arrived = tokens
		target.worker.wake()
	}})
}

// recentView returns a view that is as old as a real gateway's may be. A fresh one for every borrowed stream would be slow.
func (g *gateway) recentView() route.View {
	const maxAge = 0.02
	if g.recent.Decoders == nil || g.clock.now > g.recentAt+maxAge {
		g.recent = route.View{Prefillers: candidates(g.prefillers), Decoders: candidates(g.decoders)}
		g.recentAt = g.clock.now
	}
	return g.recent
}

func (g *gateway) ttftLeft(r *request) float64 {
	return (g.objective.TTFT + r.At).Seconds() - g.clock.now
}

func (g *gateway) urgency(r *request) *batonv1.Urgency {
	return &batonv1.Urgency{
		Class:    policy.Interactive.Proto(),
		TtftLeft: durationpb.New(cost.Duration(g.ttftLeft(r))),
		Itl:      durationpb.New(g.objective.ITL),
	}
}

// token takes in a request's next token. Samples are in milliseconds.
func (g *gateway) token(r *request) {
	now := g.clock.now
	sample := r.sample
	sample.Output++
	if sample.Output == 1 {
		r.firstToken = now
		sample.TTFT = 1000 * (now + g.cluster.Overhead - r.At.Seconds())
		sample.Cached = max(0, r.chain.Len()-r.computed)
		g.judge(r)
	} else {
		sample.WorstGap = max(sample.WorstGap, 1000*(now-r.lastToken))
	}
	r.lastToken = now
	if sample.Output == r.Output {
		decoding := 1000 * (now - r.firstToken)
		sample.Chunks = r.Output
		sample.Total = sample.TTFT + decoding
		sample.TPOT = decoding / float64(max(1, r.Output-1))
		g.end(r)
	}
	if len(g.prefillers) > 0 && g.cluster.Roles.Lends(route.ByCost, g.cluster.Split) {
		g.moveBack(r)
	}
}

func (g *gateway) fail(r *request, reason string) {
	r.sample.Error = reason
	g.end(r)
}

// end judges a request that was answered or has failed, and lets each turn that now waits for no other arrive after its think time.
func (g *gateway) end(r *request) {
	g.judge(r)
	for _, next := range r.followers {
		next.awaited--
		if next.awaited == 0 {
			due := g.clock.now + next.Think.Seconds()
			next.At = cost.Duration(due)
			g.clock.schedule(due, &event{do: func() { g.arrive(next) }})
		}
	}
}

// judge counts a request as a miss as soon as that is certain.
func (g *gateway) judge(r *request) {
	if !r.missed && !g.cluster.Objective.Met(*r.sample) {
		r.missed = true
		g.misses++
	}
}

// chainOf derives a prompt's block keys from the ids of its parts, which is far quicker than hashing tokens.
func chainOf(r workload.Request, blank []int32) kvtransfer.Chain {
	mix := func(a, b uint64) uint64 { return rand.NewPCG(a, b).Uint64() }
	keyOf := func(n uint64) (key kvtransfer.Key) {
		binary.BigEndian.PutUint64(key[:], n)
		return key
	}
	// Prefill leaves out the last token.
	length := r.Input - 1
	keys := make([]kvtransfer.Key, 0, length/kvtransfer.BlockTokens)
	// prefix identifies the parts up to end.
	var prefix uint64
	end := 0
	for _, part := range r.Parts {
		prefix = mix(mix(prefix, uint64(end)), part.ID)
		end = min(length, end+part.Tokens)
		for len(keys) < end/kvtransfer.BlockTokens {
			keys = append(keys, keyOf(mix(prefix, uint64(len(keys)))))
		}
	}
	return kvtransfer.ChainOfKeys(keyOf(prefix), keys, blank[:length])
}
