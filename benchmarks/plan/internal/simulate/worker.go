package simulate

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

type work = sched.Work[*sequence]

// worker drives a scheduler as a real worker's loop does. An action changes its sequences at once,
// and the scheduler, the cache and the gateway learn of that when the action's predicted time has passed.
type worker struct {
	gateway *gateway
	clock   *clock
	// kind decides how long calls take. The costs in presence are what the scheduler and the router expect.
	kind      Kind
	presence  *batonv1.Worker
	scheduler *sched.Scheduler[*sequence]
	// store is nil if no prompts share a prefix. index is the gateway's view of it.
	store *store.Store
	index *kvtransfer.Index
	// reserved has the load of the requests that have been routed to this worker and have yet to come, by their numbers.
	reserved map[int]route.InFlightLoad

	// action is under way until actionEnds happens. busy is set while that event is scheduled.
	action     sched.Action[*sequence]
	actionEnds *event
	busy       bool
	// woken is set if something has arrived since the scheduler last said Idle.
	woken bool
	// sendingUntil and receivingUntil are when the two directions of the worker's link come free.
	sendingUntil, receivingUntil float64
}

func newWorker(g *gateway, role string, number int, kind Kind, chunk int, caching bool) *worker {
	id := fmt.Sprint(role, "-", number)
	costs := proto.CloneOf(kind.Costs)
	costs.LinkToken = g.cluster.LinkToken
	capacity := proto.CloneOf(kind.Capacity)
	capacity.LocalChunkTokens = int32(chunk)
	w := &worker{gateway: g, clock: g.clock, kind: kind, reserved: map[int]route.InFlightLoad{}}
	w.presence = &batonv1.Worker{Id: id, Incarnation: id, Role: role, Elastic: true, Costs: costs, Capacity: capacity}
	w.actionEnds = &event{do: w.run}

	storeTokens := capacity.GetStoreBytes() / int64(capacity.GetKvTokenBytes())
	config := sched.Config[*sequence]{
		Capacity:   capacity,
		Costs:      w.presence.GetCosts,
		TokenBytes: int(capacity.GetKvTokenBytes()),
		SwapTokens: int(storeTokens / 2),
	}
	if caching {
		w.store = store.New(store.Config{Capacity: storeTokens / kvtransfer.BlockTokens, Now: g.clock.time})
		w.index = new(kvtransfer.Index)
		config.Cache = memoryTier{}
	}
	w.scheduler = sched.New(config)
	return w
}

// candidate returns the worker as the router sees it.
func (w *worker) candidate() *route.Candidate {
	c := &route.Candidate{Worker: w.presence, Cache: w.index}
	c.Load, c.Work = w.scheduler.Report(w.clock.time())
	if w.store != nil {
		report, _ := w.store.Report(math.MaxInt)
		w.index.Apply(report)
	}
	if len(w.reserved) > 0 {
		for _, number := range slices.Sorted(maps.Keys(w.reserved)) {
			c.Unreported = append(c.Unreported, w.reserved[number])
		}
	}
	return c
}

// add queues a sequence, or returns sched.ErrFull.
func (w *worker) add(s *sequence, a route.Assignment, urgency *batonv1.Urgency) error {
	if w.store != nil {
		s.refs = w.store.NewRefs(&batonv1.CachePlan{Spare: a.Redundant})
		s.refs.Hold(s.request.chain)
	}
	s.sources = a.Sources
	for _, peer := range a.Sources {
		s.peerMatch = max(s.peerMatch, int(peer.GetEnd()))
	}
	s.entry.Progress = s.progress
	request := sched.Request{Urgency: urgency, CacheMatch: max(s.match(), s.peerMatch)}
	// The scheduler hashes the prompt to compare it with the others in its queue, which is wasted if no prompts share a prefix.
	if w.store != nil {
		request.Prompt = s.request.chain
	}
	// All requests are of one class, so none is ever shed.
	if _, err := w.scheduler.Add(w.clock.time(), request, &s.entry); err != nil {
		return err
	}
	w.wake()
	return nil
}

func (w *worker) wake() {
	w.woken = true
	if !w.busy {
		w.busy = true
		w.clock.schedule(w.clock.now, w.actionEnds)
	}
}

// run ends the action under way, and takes further ones until one needs time or the worker is idle.
func (w *worker) run() {
	now := w.clock.time()
	for {
		w.endAction()
		w.action = w.scheduler.Next(now)
		if w.action.Kind == sched.Idle {
			if !w.woken {
				w.busy = false
				return
			}
			w.woken = false
		}
		if seconds := w.startAction(); seconds > 0 {
			w.clock.schedule(w.clock.now+seconds, w.actionEnds)
			return
		}
	}
}

// startAction returns how long the action takes.
func (w *worker) startAction() (seconds float64) {
	all := w.action.Work
	switch w.action.Kind {
	case sched.Free:
		w.free(all)
	case sched.Preempt:
		w.preempt(all)
	case sched.Admit:
		w.admit(all)
	case sched.Load:
		return w.importKV(all, func(work work) int { return work.Owner.arrived })
	case sched.Step:
		return w.step(all)
	case sched.Export:
		w.sendBlocks(all)
	case sched.Restore:
		return w.importKV(all, func(work work) int { return work.End })
	case sched.Prefill:
		return w.prefill(all)
	case sched.CatchUp, sched.Idle:
	}
	return 0
}

func (w *worker) endAction() {
	if w.action.Kind == sched.Free || w.action.Kind == sched.Export {
		return
	}
	for _, work := range w.action.Work {
		s := work.Owner
		if w.action.Kind != sched.Step {
			s.cacheBlocks(s.progress.Computed)
			s.stopWaitingIfDone()
		}
		if w.action.Kind == sched.Step || work.FirstToken {
			w.gateway.token(s.request)
		}
		w.scheduler.Update(&s.entry, s.progress)
		if s.finished() {
			w.scheduler.Finish(&s.entry)
		}
	}
}

func (w *worker) free(finished []work) {
	for _, work := range finished {
		if refs := work.Owner.refs; refs != nil {
			refs.Close()
		}
	}
}

// preempt moves the sequences' KV to host memory, which always has room for it.
func (w *worker) preempt(preempted []work) {
	for _, work := range preempted {
		s := work.Owner
		s.arrived = max(s.arrived, s.progress.Computed)
		s.progress.Computed = 0
	}
}

func (w *worker) admit(admitted []work) {
	for _, work := range admitted {
		s := work.Owner
		if !s.started {
			s.started = true
			w.startTransfer(s)
		}
		if s.progress.Awaits == sched.Nothing && (s.fetching || s.arrived > 0) {
			s.progress.Awaits = sched.CachedBlocks
		}
	}
}

// startTransfer begins a sequence's hand-off, or its fetch from peers.
func (w *worker) startTransfer(s *sequence) {
	chain := s.request.chain
	local := s.match()
	if s.progress.Awaits == sched.HandOff {
		// The last block always comes from the job.
		held := chain.Boundary(min(local, chain.Len()-1))
		if w.gateway.dispatch(s.request, held) {
			s.arrived = held
		} else {
			s.progress.Awaits = sched.Nothing
		}
		return
	}
	if s.peerMatch > local {
		s.fetching = true
		w.clock.schedule(w.occupyLink(&w.receivingUntil, s.peerMatch-local), &event{do: func() {
			s.fetching = false
			s.arrived = max(s.arrived, s.peerMatch)
			s.markSourcesRedundant(local)
			w.wake()
		}})
	}
}

// importKV imports each sequence up to the position that available returns, within the action's budget.
func (w *worker) importKV(all []work, available func(work) int) (seconds float64) {
	budget := w.tokensIn(w.action.Bytes)
	for _, work := range all {
		p := &work.Owner.progress
		tokens := max(0, min(budget, available(work)-p.Computed))
		p.Computed += tokens
		budget -= tokens
		seconds += float64(tokens) * w.presence.GetCosts().GetImportToken()
	}
	return seconds
}

// tokensIn returns the tokens of the whole blocks that it takes to fill so many bytes.
func (w *worker) tokensIn(bytes int) int {
	blockBytes := kvtransfer.BlockTokens * int(w.presence.GetCapacity().GetKvTokenBytes())
	return (bytes + blockBytes - 1) / blockBytes * kvtransfer.BlockTokens
}

func (w *worker) step(batch []work) (seconds float64) {
	context := 0
	for _, work := range batch {
		p := &work.Owner.progress
		context += p.Computed
		p.Computed++
		p.Generated++
	}
	saved := w.kind.Costs.GetStep() * w.kind.unreadExperts(len(batch))
	if saved > 0 {
		w.learnStep(len(batch), saved)
	}
	return cost.StepTime(w.kind.Costs, len(batch), context) - saved
}

// learnStep follows a step that saved so many seconds on experts. A real worker fits a straight line to its recent steps,
// so this one expects the tangent to the true curve at the present batch size.
func (w *worker) learnStep(sequences int, saved float64) {
	slope := -saved * math.Log(1-w.kind.ExpertShare)
	expected := w.presence.GetCosts()
	expected.Step = w.kind.Costs.GetStep() - saved - float64(sequences)*slope
	expected.StepSequence = w.kind.Costs.GetStepSequence() + slope
}

func (w *worker) prefill(chunk []work) (seconds float64) {
	tokens := 0
	pairs := 0.0
	for _, work := range chunk {
		count := work.End - work.Start
		tokens += count
		pairs += cost.Pairs(work.Start, count)
		work.Owner.progress.Computed = work.End
		work.Owner.request.computed += count
		if work.FirstToken {
			work.Owner.progress.Generated++
			// The last token is never cached, so it does not count against the hits.
			work.Owner.request.computed--
		}
	}
	// The call is priced as one prompt from its start, and its attention is then corrected to that of the real positions.
	costs := w.kind.Costs
	saved := costs.GetChunk() * w.kind.unreadExperts(tokens)
	return cost.PrefillTime(costs, 0, tokens, tokens) + (pairs-cost.Pairs(0, tokens))*costs.GetChunkPair() - saved
}

// sendBlocks sends the jobs' new KV to their decode workers. The time to export it is part of the prefill's.
func (w *worker) sendBlocks(running []work) {
	for _, work := range running {
		job := work.Owner
		if !job.isJob() {
			continue
		}
		end := job.match()
		job.cacheBlocks(end)
		receiver := job.request.decoding
		// KV travels in pieces, so that one is imported while the next is on its way.
		for job.sent < end {
			tokens := min(end-job.sent, receiver.worker.tokensIn(sched.ImportBytes))
			job.sent += tokens
			if job.finished() {
				tokens += w.kind.StateTokens
			}
			w.send(receiver, tokens, job.sent)
		}
		if job.finished() {
			w.scheduler.Finish(&job.entry)
		}
	}
}

// send makes so many tokens arrive at a sequence, which then has those up to end.
func (w *worker) send(receiver *sequence, tokens, end int) {
	decoder := receiver.worker
	receiver.request.sample.KVBytes += int64(tokens) * int64(decoder.presence.GetCapacity().GetKvTokenBytes())
	w.clock.schedule(w.copyTo(decoder, tokens), &event{do: func() {
		receiver.arrived = max(receiver.arrived, end)
		decoder.wake()
	}})
}

// copyTo returns when so many tokens' KV will have reached another worker. The link of each end is a queue of its own.
func (w *worker) copyTo(receiver *worker, tokens int) float64 {
	return max(w.occupyLink(&w.sendingUntil, tokens), w.occupyLink(&receiver.receivingUntil, tokens))
}

// occupyLink queues so many tokens on one direction of a link, and returns when they have passed.
func (w *worker) occupyLink(until *float64, tokens int) float64 {
	*until = max(*until, w.clock.now) + float64(tokens)*w.gateway.cluster.LinkToken
	return *until
}
