// Package sched decides what a worker runs next. The loop of an in-process engine, the workers that front
// vLLM and SGLang, and the simulator all drive the same [Scheduler].
//
// The driver adds sequences, and then calls Next again and again. It carries out each [Action], and reports
// the outcome with Update and Finish. The actions come in iterations, in the order of the [Kind] constants:
//
//	Free, Preempt, Admit    who has a slot
//	Load                    import the KV that has arrived from elsewhere
//	Step                    one token for every decoding sequence
//	Export                  save or send the new KV
//	Restore, Prefill        one chunk of the most urgent prompts, after their cached prefixes
//
// So a running stream waits for at most one round of imports, exports and prefill between two of its tokens,
// and the functions in limits.go size each of those by the ITL objective.
//
// Work is ordered by its class, then by its tenant's fair share (shares.go), and then by its deadline. allocator.go has the queue
// and the slots, and this file the engine's time.
//
// A prefill and a decode worker that share a device have a scheduler each. device.go has the rules by which they take turns.
//
// The scheduler reads no clock, starts no goroutine and does no I/O. It is not safe for concurrent use.
package sched

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// Config describes the worker that a Scheduler decides for.
type Config[T any] struct {
	Capacity *batonv1.Capacity
	// Costs returns the worker's latest cost model.
	Costs func() *batonv1.Costs
	// Cache may be nil.
	Cache Cache[T]
	// TokenBytes is the size of one token's KV, as it is imported.
	TokenBytes int
	// SwapTokens is how much of one prefill job's KV the block store can be trusted to give back. A job with more is not preempted.
	SwapTokens int
	// DraftModel is set if the worker has one, and wants CatchUp actions.
	DraftModel bool
	// External is set for vLLM and SGLang, which batch for themselves. The only actions are then Free, Preempt and Admit.
	// A preempted request has to be finished.
	External bool
}

// Cache lets the scheduler look into the memory tier of the worker's block store. Its methods change nothing.
type Cache[T any] interface {
	// Match returns the length from which a sequence can be computed: by the KV in its slot, and the blocks and any checkpoint that
	// continue it. For a sequence that lacks its checkpoint, that can be less than its slot holds.
	Match(T) int
	// NextCheckpoint returns the position at which a prefill from start on should stop for a checkpoint, or 0 for none.
	NextCheckpoint(owner T, start int) int
	// BlockAt returns the key of the sequence's block that holds a position.
	BlockAt(owner T, position int) kvtransfer.Key
}

// Scheduler holds one worker's sequences.
type Scheduler[T any] struct {
	config Config[T]
	allocator[T]
	totals totals
	// prefillShares divides the engine's time for prompts among tenants, and prefilling is the request whose chunk was the latest.
	prefillShares shares
	prefilling    *group
	// prefillDemand counts the predicted seconds of new prompts, and handOffRate the tokens that hand-offs have to bring.
	prefillDemand, handOffRate movingRate
	device                     sharedDevice

	iteration iteration
	// current is the kind of the action under way, and started is when it was handed out.
	current Kind
	started time.Time
	// streams are the sequences of the latest step, and gapSpent the seconds since then that went on exports and prefill.
	streams  []*Sequence[T]
	gapSpent float64
	// stepping are the sequences of the step under way. They become streams when it ends.
	stepping []*Sequence[T]
	// work is the buffer behind every Action.
	work []Work[T]
}

// iteration is the state of one pass through the kinds of action.
type iteration struct {
	next Kind
	// progressed is set if any sequence has moved on. After an iteration without progress, the worker is idle.
	progressed bool
	stepped    bool
	// restoredWhole is set if a sequence needed no computing. It then goes on without waiting for a chunk of another prompt.
	restoredWhole bool
	prefilled     bool
}

// New returns a scheduler without sequences.
func New[T any](c Config[T]) *Scheduler[T] {
	return &Scheduler[T]{
		config: c, current: Idle, allocator: allocator[T]{capacity: c.Capacity, external: c.External, swapTokens: c.SwapTokens},
	}
}

// Add queues the sequences of one request. If the queue is full, a waiting request of a less urgent class, or of a tenant
// with more than its share, is finished to make room, and Add returns one of its sequences. If there is no such request,
// Add returns ErrFull. It refuses a prefill ahead with ErrBusy unless the worker has idle capacity.
func (s *Scheduler[T]) Add(now time.Time, r Request, sequences ...*Sequence[T]) (shed *Sequence[T], err error) {
	g := &group{
		class:   cmp.Or(r.Urgency.GetClass(), batonv1.Class_CLASS_INTERACTIVE),
		itl:     r.Urgency.GetItl().AsDuration().Seconds(),
		ticket:  r.Urgency.GetTicket(),
		ahead:   r.Urgency.GetAhead(),
		started: r.Resumed,
		tenant:  r.Urgency.GetTenant(),

		resumable:  r.Resumable,
		maxRunning: r.MaxRunning,
	}
	first := sequences[0]
	if g.ahead && !isIdleFor(first, s.all, s.config.Capacity) {
		return nil, ErrBusy
	}
	shed, err = s.makeRoom(g)
	if err != nil {
		return nil, err
	}

	first.expected = r.CacheMatch
	if !g.ahead {
		s.countDemand(now, r, first, len(sequences))
	}
	ttftLeft := r.Urgency.GetTtftLeft().AsDuration().Seconds()
	prefill := s.prefillTime(r.CacheMatch, first.target())
	g.deadline = now.Add(cost.Duration(Due(ttftLeft, prefill)))
	g.stalledSince = g.deadline
	g.preemptsAt = now.Add(cost.Duration(RealtimeWait(ttftLeft, prefill)))
	s.enqueue(g, sequences)
	return shed, nil
}

// DropAhead follows the Add of a sequence. If that is a real prompt to compute here, it finishes and returns every prefill ahead.
func (s *Scheduler[T]) DropAhead(added *Sequence[T]) (dropped []*Sequence[T]) {
	if added.group.ahead || !added.prefillsHere() || s.batchSequences == 0 {
		return nil
	}
	for _, q := range s.all {
		if q.group.ahead && q.state != Finished {
			s.Finish(q)
			dropped = append(dropped, q)
		}
	}
	return dropped
}

// countDemand adds a request to the load that routers and the autoscaler see.
func (s *Scheduler[T]) countDemand(now time.Time, r Request, first *Sequence[T], sequences int) {
	if first.prefillsHere() {
		// What another sequence is about to compute will be in the cache by the time that this one needs it.
		for _, other := range s.all {
			first.expected = max(first.expected, r.Prompt.MatchHints(other.hints))
		}
		first.hints = r.Prompt.Hints(r.CacheMatch)
		s.totals.prompts++
		seconds := s.prefillTime(first.expected, first.target())
		s.totals.prefillSeconds += seconds
		s.prefillDemand.add(now, seconds)
	}
	if first.Awaits == HandOff {
		s.handOffRate.add(now, float64(first.target()-r.CacheMatch))
	}
	if first.isPrefillJob() {
		s.totals.jobs++
	} else {
		s.totals.countRequest(r.Urgency.GetClass(), sequences)
	}
}

// Update takes in a sequence's progress. It reports whether that changes the worker's load, as opposed to a stream simply growing.
func (s *Scheduler[T]) Update(q *Sequence[T], p Progress) (loadChanged bool) {
	if p == q.Progress {
		return false
	}
	streaming := q.Generated > 0 && q.state == Decoding
	reserved := q.reserved
	// The tokens that come with a take-over were counted by the worker that generated them.
	if q.Awaits != TakeOver && !q.group.ahead {
		s.totals.generatedTokens += int64(p.Generated - q.Generated)
	}
	q.Progress = p
	if q.wasPreempted && q.regained.IsZero() && q.Computed >= q.lost {
		q.regained = s.started
	}
	s.refresh(q)
	s.iteration.progressed = true
	return !streaming || q.state != Decoding || q.reserved != reserved
}

// Next returns the next action. Calling it also says that the previous action has ended.
func (s *Scheduler[T]) Next(now time.Time) Action[T] {
	s.endAction(now)
	for {
		kind := s.iteration.next
		if kind == Idle {
			idle := !s.iteration.progressed && !s.stale
			s.iteration = iteration{}
			if idle {
				s.current = Idle
				return Action[T]{Kind: Idle, Recheck: s.dependsOnTime}
			}
			continue
		}
		s.iteration.next++
		s.work = emptied(s.work)
		action := s.plan(now, kind)
		if len(s.work) > 0 {
			action.Kind = kind
			action.Work = s.work
			s.current = kind
			s.started = now
			return action
		}
	}
}

// endAction keeps account of the gap that the streams of the latest step are waiting through.
func (s *Scheduler[T]) endAction(now time.Time) {
	switch s.current {
	case Step:
		s.streams = append(emptied(s.streams), s.stepping...)
		s.gapSpent = 0
		s.engineCalls++
		s.device.stepped(now)
	case Load, Idle:
		// Imports have a share of the gap to themselves.
	case Prefill:
		s.gapSpent += now.Sub(s.started).Seconds()
		s.engineCalls++
		s.device.gapHasPrefill = true
	default:
		s.gapSpent += now.Sub(s.started).Seconds()
	}
}

// plan puts the work of one kind of action into s.work, and returns the action's limits.
func (s *Scheduler[T]) plan(now time.Time, kind Kind) (limits Action[T]) {
	switch kind {
	case Free:
		s.work = s.free(s.work)
	case Preempt:
		s.planPreempt(now)
	case Admit:
		s.planAdmit(now)
	case Load:
		limits.Bytes = s.planLoad()
	case Step:
		s.planStep(now)
	case Export:
		if !s.holdsBack() {
			s.listWork(s.running)
		}
	case Restore:
		s.planRestore()
		limits.Bytes = ImportBytes
		limits.FreeTokens = s.freeTokens
	case Prefill:
		s.planPrefill()
	case CatchUp:
		s.planCatchUp()
	}
	return limits
}

func (s *Scheduler[T]) listWork(sequences []*Sequence[T]) {
	for _, q := range sequences {
		s.work = append(s.work, q.work(q.Computed, q.Computed))
	}
}

func (s *Scheduler[T]) planPreempt(now time.Time) {
	// A sequence that finished during the Free action still has its slot, so it is freed first.
	if s.hasFinished() {
		s.iteration.next = Free
		return
	}
	s.work = s.reallocate(now, s.work)
}

func (s *Scheduler[T]) planAdmit(now time.Time) {
	s.listWork(s.admit(now))
	if s.config.External {
		s.iteration.next = Idle
	}
}

func (s *Scheduler[T]) planLoad() (bytes int) {
	for _, q := range s.running {
		if q.state == AwaitingKV {
			s.work = append(s.work, q.work(q.Computed, q.target()))
		}
	}
	if len(s.work) == 0 {
		return 0
	}
	costs := s.config.Costs()
	_, step, itl := pace(costs, s.running, func(q *Sequence[T]) bool { return !q.isPrefillJob() })
	return ImportLimit(costs, s.config.TokenBytes, step, itl)
}

func (s *Scheduler[T]) planStep(now time.Time) {
	s.stepping = emptied(s.stepping)
	if !s.promptsGoFirst() {
		for _, q := range s.running {
			if q.state == Decoding {
				s.stepping = append(s.stepping, q)
			}
		}
	}
	if len(s.stepping) == 0 {
		// No stream is between two tokens, or they all wait for whole prompts anyway.
		s.streams = emptied(s.streams)
		s.gapSpent = 0
		return
	}
	if s.device.pause != nil && !s.stepsInPause(now) {
		return
	}
	s.listWork(s.stepping)
	s.iteration.stepped = true
	s.iteration.progressed = true
}

// stepsInPause reports whether the stepping sequences get the device while the partner's prefill waits for it.
func (s *Scheduler[T]) stepsInPause(now time.Time) bool {
	// A first token never waits, and a prompt that overtakes the partner's has steps between its chunks as on any worker.
	isUrgent := func(q *Sequence[T]) bool {
		return q.state == Decoding && q.Generated == 0 || q.state == Prefilling && s.mayPrefill(q.group)
	}
	return slices.ContainsFunc(s.running, isUrgent) || s.device.stepIsDue(now, s.TimeBetweenSteps())
}

// holdsBack reports whether work that can wait has to, because the partner needs the device and the streams did not.
func (s *Scheduler[T]) holdsBack() bool { return s.device.pause != nil && !s.iteration.stepped }

// SetPause tells a decode worker's scheduler that its partner has paused a prefill. Until it is called with nil,
// Next hands out only what cannot wait for the next pause, and then says Idle.
func (s *Scheduler[T]) SetPause(p *Pause) {
	s.device.pause = p
	if s.device.pausedPrompt() {
		// The partner's prompt competes with this worker's own for the device, so its time counts here too.
		s.prefillShares.charge(p.Priority.claim, p.Next, s.prefillClaims())
	}
}

// prefillClaims returns the tenants that have a prompt to compute on this worker's device, with or without a slot.
func (s *Scheduler[T]) prefillClaims() (claims claims) {
	for _, q := range s.all {
		if q.state == Prefilling || q.state == Waiting && q.prefillsHere() && q.Generated == 0 {
			claims.add(priorityOf(q.group).claim)
		}
	}
	if s.device.pausedPrompt() {
		claims.add(s.device.pause.Priority.claim)
	}
	return claims
}

// mayPrefill reports whether a request's prompt may be computed now. During a pause, it has to be more urgent than the partner's.
func (s *Scheduler[T]) mayPrefill(g *group) bool {
	return s.device.pause == nil || s.prefillShares.goesFirst(priorityOf(g), s.device.pause.Priority)
}

// SetChunkTime bounds the predicted seconds of a prefill worker's chunks, for the sake of its partner's streams. 0 means no bound.
func (s *Scheduler[T]) SetChunkTime(seconds float64) { s.device.chunkTime = seconds }

// TimeBetweenSteps returns for how many seconds the partner may have the device between two steps. It is 0 without streams.
func (s *Scheduler[T]) TimeBetweenSteps() float64 {
	streams, step, itl := pace(s.config.Costs(), s.running, func(q *Sequence[T]) bool { return q.state == Decoding })
	if streams == 0 {
		return 0
	}
	between := TimeBetweenSteps(step, itl)
	if s.device.pausedPrompt() {
		return max(between, fairPrefillTime(s.device.pause.Priority.claim, s.running, step))
	}
	return between
}

// Priority returns that of the prompt that is being computed, or else of the most urgent sequence with a slot, for a Pause.
func (s *Scheduler[T]) Priority() Priority {
	switch {
	case s.current == Prefill:
		return priorityOf(s.prefilling)
	case len(s.running) > 0:
		return priorityOf(s.running[0].group)
	default:
		return nothingToPrefill
	}
}

// promptsGoFirst is the rule of --chunk off: streams wait while there is a prompt to compute, unless a sequence is due its first token.
func (s *Scheduler[T]) promptsGoFirst() bool {
	if s.config.Capacity.GetLocalChunkTokens() != Unchunked {
		return false
	}
	hasPrompt := slices.ContainsFunc(s.running, func(q *Sequence[T]) bool { return q.state == Prefilling && !q.group.ahead })
	firstTokenDue := slices.ContainsFunc(s.running, func(q *Sequence[T]) bool { return q.state == Decoding && q.Generated == 0 })
	return hasPrompt && !firstTokenDue
}

func (s *Scheduler[T]) planRestore() {
	// With no stream to keep going, a chunk is chosen only once imports have ended and freed slots have been given out.
	if !s.iteration.stepped && (s.iteration.progressed || s.stale) {
		s.iteration.next = Idle
		return
	}
	if s.config.Cache == nil {
		return
	}
	whole, partial := s.matchPrompts()
	if len(whole) > 0 {
		s.iteration.restoredWhole = true
	} else {
		whole = s.chooseChunk(partial)
	}
	for _, p := range whole {
		s.work = append(s.work, p.sequence.work(p.sequence.Computed, p.start))
		s.iteration.progressed = true
	}
}

func (s *Scheduler[T]) planPrefill() {
	if s.iteration.restoredWhole {
		return
	}
	_, partial := s.matchPrompts()
	var claims claims
	for _, p := range s.chooseChunk(partial) {
		// The Restore action ran out of bytes, or more blocks have come since. A later iteration restores the rest.
		if p.sequence.Computed != p.start || p.sequence.LacksCheckpoint {
			break
		}
		work := p.sequence.work(p.start, p.end)
		work.FirstToken = p.end > p.sequence.target()
		work.Checkpoint = p.end == p.checkpoint
		s.work = append(s.work, work)
		if !s.iteration.prefilled {
			s.prefilling = p.sequence.group
			claims = s.prefillClaims()
		}
		s.prefillShares.charge(priorityOf(p.sequence.group).claim, s.prefillTime(p.start, p.end), claims)
		s.iteration.prefilled = true
		s.iteration.progressed = true
	}
}

// prompt is a prefilling sequence with the positions that it would compute, which start after its cached prefix.
type prompt[T any] struct {
	sequence   *Sequence[T]
	start, end int
	// checkpoint is where the prompt stops for a checkpoint, or 0. Its end is no later than that.
	checkpoint int
}

// matchPrompts divides the prefilling sequences into those that the cache has whole, and those that need computing.
func (s *Scheduler[T]) matchPrompts() (whole, partial []prompt[T]) {
	for _, q := range s.running {
		if q.state != Prefilling {
			continue
		}
		p := prompt[T]{sequence: q, start: q.Computed, end: q.target()}
		if s.config.Cache != nil {
			p.start = s.config.Cache.Match(q.Owner)
		}
		if p.start >= p.end {
			whole = append(whole, p)
			continue
		}
		if s.config.Cache != nil {
			p.checkpoint = s.config.Cache.NextCheckpoint(q.Owner, p.start)
		}
		if p.checkpoint > 0 {
			p.end = p.checkpoint
		} else if s.samplesInChunk(q) {
			p.end++
		}
		if s.mayPrefill(q.group) {
			partial = append(partial, p)
		}
	}
	return whole, s.ofTenantsDue(partial)
}

// ofTenantsDue drops the prompts of the tenants that have had more of the engine's time than another of their class with a prompt.
func (s *Scheduler[T]) ofTenantsDue(prompts []prompt[T]) []prompt[T] {
	var claims claims
	for _, p := range prompts {
		claims.add(priorityOf(p.sequence.group).claim)
	}
	if len(claims) < 2 {
		return prompts
	}
	return slices.DeleteFunc(prompts, func(p prompt[T]) bool {
		own := priorityOf(p.sequence.group).claim
		return slices.ContainsFunc(claims, func(other claim) bool { return s.prefillShares.isAhead(own, other) })
	})
}

// samplesInChunk reports whether a sequence's last chunk should take in the prompt's last token too.
func (s *Scheduler[T]) samplesInChunk(q *Sequence[T]) bool {
	// Such a sequence would be freed before the streams' next step, which is when there is time to save its blocks.
	losesBlocks := q.MaxTokens == 1 && len(s.streams) > 0
	return !q.isPrefillJob() && q.Generated == 0 && !losesBlocks
}

// chooseChunk returns the parts of the prompts that the next prefill call computes. If several prompts need
// the same block next, only the most urgent computes it, and the others later find it in the cache.
func (s *Scheduler[T]) chooseChunk(prompts []prompt[T]) (chunk []prompt[T]) {
	if len(prompts) == 0 {
		return nil
	}
	// A sequence that awaits a hand-off counts as a stream, since it may become one at any moment.
	costs := s.config.Costs()
	streams, step, itl := pace(costs, s.running, func(q *Sequence[T]) bool { return q.state == Decoding || q.Awaits == HandOff })
	// The chunk leaves time for the imports that may follow it in the same gap.
	gap := Gap{Step: step, ITL: itl, Taken: s.gapSpent + ImportTime(costs, s.config.TokenBytes, s.awaitedTokens(), step, itl)}
	gap.Fair = fairPrefillTime(priorityOf(prompts[0].sequence.group).claim, s.running, step)
	limit := ChunkLimit(costs, s.config.Capacity, prompts[0].start, streams, gap)
	if first := prompts[0]; first.checkpoint > 0 && first.checkpoint <= first.start+limit {
		gap.Taken += costs.GetCheckpointCopy()
		limit = ChunkLimit(costs, s.config.Capacity, first.start, streams, gap)
	}
	if prompts[0].sequence.group.ahead {
		limit = min(limit, aheadChunkLimit(costs, prompts[0].start, int(s.config.Capacity.GetBatchTokens()), streams, gap))
	}
	if limit == 0 {
		return nil
	}
	if s.device.chunkTime > 0 {
		limit = chunkWithin(costs, prompts[0].start, limit, s.device.chunkTime)
	}

	remaining := make([]int, len(prompts))
	for i, p := range prompts {
		remaining[i] = p.end - p.start
	}
	var blocks []kvtransfer.Key
	for i, count := range divideChunk(limit, remaining) {
		p := prompts[i]
		// A prefill ahead shares no call, so that it delays no other prompt, and its call can end when it is dropped.
		if i > 0 && p.sequence.group.ahead {
			break
		}
		p.end = p.start + count
		if s.config.Cache != nil {
			block := s.config.Cache.BlockAt(p.sequence.Owner, p.start)
			if slices.Contains(blocks, block) {
				continue
			}
			blocks = append(blocks, block)
		}
		chunk = append(chunk, p)
		// The prompt goes on after its checkpoint, so a less urgent one in the same call would delay it.
		if p.checkpoint > 0 {
			break
		}
	}
	return chunk
}

// awaitedTokens counts the tokens whose KV the running sequences have yet to import.
func (s *Scheduler[T]) awaitedTokens() (tokens int) {
	for _, q := range s.running {
		if q.state == AwaitingKV {
			tokens += max(0, q.target()-q.Computed)
		}
	}
	return tokens
}

func (s *Scheduler[T]) planCatchUp() {
	if !s.config.DraftModel || s.iteration.prefilled || s.iteration.restoredWhole || s.holdsBack() {
		return
	}
	for _, q := range s.running {
		if q.state == Decoding {
			s.work = append(s.work, q.work(q.Computed, q.Computed))
		}
	}
}

// ExportTime returns how many more seconds the worker may spend on exports before its streams need their next step.
// Streams for which exempt returns true do not mind the delay. exempt may be nil.
func (s *Scheduler[T]) ExportTime(now time.Time, exempt func(T) bool) float64 {
	minds := func(q *Sequence[T]) bool { return q.state != Finished && (exempt == nil || !exempt(q.Owner)) }
	if !slices.ContainsFunc(s.streams, minds) {
		return math.Inf(1)
	}
	costs := s.config.Costs()
	_, step, itl := pace(costs, s.streams, minds)
	return ExportLimit(costs, step, itl) - s.gapSpent - now.Sub(s.started).Seconds()
}

func (s *Scheduler[T]) prefillTime(from, end int) float64 {
	return cost.PrefillTime(s.config.Costs(), from, end, int(s.config.Capacity.GetBatchTokens()))
}

// Report describes the worker's load to gateways. It may be called during an action, and leaves out finished sequences.
func (s *Scheduler[T]) Report(now time.Time) (*batonv1.Load, *batonv1.Work) {
	r := newReport(s.totals, s.config.External)
	costs := s.config.Costs()
	for _, q := range s.all {
		if q.state != Finished {
			count(r, q, now, costs, s.config.Capacity)
		}
	}
	r.finish(s.prefillAge(now))
	r.work.PrefillDemand = float32(s.prefillDemand.at(now))
	r.work.HandOffRate = float32(s.handOffRate.at(now))
	return r.load, r.work
}

// prefillAge returns for how many seconds the engine has been working on the prefill that is under way.
func (s *Scheduler[T]) prefillAge(now time.Time) float64 {
	if s.current == Prefill {
		return now.Sub(s.started).Seconds()
	}
	if !s.config.External {
		return 0
	}
	// An external engine does not show its chunks, so the whole time since admission counts.
	for _, q := range s.running {
		if q.state != Finished && q.prefillsHere() && q.Generated == 0 {
			return now.Sub(q.admitted).Seconds()
		}
	}
	return 0
}

// emptied readies a buffer for reuse. It zeroes the elements, or they would keep finished sequences in memory.
func emptied[E any](buffer []E) []E {
	clear(buffer)
	return buffer[:0]
}
