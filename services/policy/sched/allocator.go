package sched

import (
	"math"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// RecheckInterval is how often the slots are divided anew while the passing of time alone can change who gets them.
	RecheckInterval = 20 * time.Millisecond
	// resumeGuard is how many times as long as a sequence took to resume it then keeps its slot against other tenants.
	// Preemption so wastes a bounded part of the worker.
	resumeGuard = 4
)

// allocator is a Scheduler's queue, slots and KV space. admission.go has the rules that it applies.
type allocator[T any] struct {
	capacity   *batonv1.Capacity
	external   bool
	swapTokens int

	// all has every sequence that has not been freed. running has those with a slot, the most urgent first.
	all, running []*Sequence[T]
	// toAdmit carries the result of an allocation from the Preempt action to the Admit action.
	toAdmit []*Sequence[T]
	// eligible is the buffer for the sequences that may have a slot.
	eligible []*Sequence[T]
	// freedSlots can be used again. The slots from unusedSlot on have never been used.
	freedSlots []int
	unusedSlot int
	freeTokens int
	// stale is set when something has changed that allocation depends on. While it is clear, no iteration needs to sort.
	stale bool
	// dependsOnTime is set if the latest allocation, made at allocated, holds only for RecheckInterval.
	dependsOnTime bool
	allocated     time.Time
	// batchSequences and realtimeSequences count those of the two classes.
	batchSequences, realtimeSequences int
	// engineCalls counts the steps and the chunks.
	arrivals, engineCalls int

	slotShares shares
	// claims are the tenants of the latest allocation, waiting those of them that it left without a slot, and held what it gave each.
	claims, waiting claims
	held            []holding
}

// makeRoom finishes a waiting request if the queue is full and the newcomer has the better right to a place.
func (a *allocator[T]) makeRoom(newcomer *group) (shed *Sequence[T], err error) {
	if len(a.all) >= maxSequences {
		return nil, ErrFull
	}
	waiting := 0
	for _, q := range a.all {
		if q.state == Waiting {
			waiting++
		}
	}
	if waiting < MaxWaiting || newcomer.started {
		return nil, nil
	}
	shed = shedFor(newcomer, a.all)
	if shed == nil {
		shed = shedForTenant(newcomer, a.all)
	}
	if shed == nil {
		if waiting < maxOverflow && mayOverflow(newcomer, a.all) {
			return nil, nil
		}
		return nil, ErrFull
	}
	for _, q := range a.all {
		if q.group == shed.group {
			a.Finish(q)
		}
	}
	return shed, nil
}

func (a *allocator[T]) enqueue(g *group, sequences []*Sequence[T]) {
	for _, q := range sequences {
		a.arrivals++
		q.group = g
		q.arrival = a.arrivals
		q.slot = NoSlot
		a.refresh(q)
	}
	a.countClass(g, len(sequences))
	a.all = append(a.all, sequences...)
	a.stale = true
}

func (a *allocator[T]) countClass(g *group, change int) {
	if g.isBatch() {
		a.batchSequences += change
	}
	if g.isRealtime() {
		a.realtimeSequences += change
	}
}

// Finish ends a sequence, for whatever reason. It may be called more than once, and during an action.
func (a *allocator[T]) Finish(q *Sequence[T]) {
	if q.state != Finished {
		q.state = Finished
		a.stale = true
	}
}

// SetFlow tells the scheduler what the gateway lets the request of a sequence do. It may be called during an action.
func (a *allocator[T]) SetFlow(now time.Time, of *Sequence[T], flow Flow) {
	g := of.group
	g.lag.set(now, flow.Paused)
	g.maxRunning = flow.MaxRunning
	for _, q := range a.running {
		if q.group == g {
			q.refreshState()
		}
	}
	a.stale = true
}

// refresh derives a sequence's state and its claim on the engine from its slot and its progress.
func (a *allocator[T]) refresh(q *Sequence[T]) {
	q.refreshState()
	reserved := Reservation(q.PromptTokens, q.Generated, q.MaxTokens) - q.SharedTokens
	// A prefill job is cheap to preempt, as long as the store can hold its KV. Preempting a stream would stall its client.
	nonPreemptible := q.slot != NoSlot && (!q.isPrefillJob() || q.unblocks || q.Computed > a.swapTokens)
	// A request leaves an external engine only by the gateway's resuming it, which must find it further on each time.
	pinned := q.slot != NoSlot && a.external && (q.Generated == 0 || !q.group.resumable)
	if reserved != q.reserved || nonPreemptible != q.nonPreemptible || pinned != q.pinned {
		q.reserved = reserved
		q.nonPreemptible = nonPreemptible
		q.pinned = pinned
		a.stale = true
	}
}

func (a *allocator[T]) hasFinished() bool {
	return a.stale && slices.ContainsFunc(a.all, func(q *Sequence[T]) bool { return q.state == Finished })
}

// free drops the finished sequences, and appends them to work.
func (a *allocator[T]) free(work []Work[T]) []Work[T] {
	if !a.stale {
		return work
	}
	for _, q := range a.all {
		if q.state == Finished {
			work = append(work, q.work(0, 0))
			a.releaseSlot(q)
			a.countClass(q.group, -1)
		}
	}
	a.all = slices.DeleteFunc(a.all, func(q *Sequence[T]) bool { return q.state == Finished })
	return work
}

// reallocate divides the slots and the KV space anew, if anything has changed. It appends the preempted sequences to work.
func (a *allocator[T]) reallocate(now time.Time, work []Work[T]) []Work[T] {
	if a.batchSequences > 0 && promote(now, a.all) {
		a.stale = true
	}
	if !a.stale && (!a.dependsOnTime || now.Sub(a.allocated) < RecheckInterval) {
		return work
	}
	a.chargeHoldings(now)
	applyRealtimeRules(now, a.all, a.realtimeSequences > 0)
	slices.SortFunc(a.all, byAdmission)
	var heldBack []*Sequence[T]
	a.eligible, heldBack = selectEligible(now, a.all, emptied(a.eligible))

	capacity := holding{int(a.capacity.GetSlots()), int(a.capacity.GetKvTokens())}
	a.claims = a.claims[:0]
	for _, q := range a.eligible {
		a.claims.add(q.slotClaim())
	}
	if len(a.claims) > 1 {
		interleave(a.eligible, &a.slotShares, a.claims, capacity, func(q *Sequence[T]) bool { return a.isResuming(now, q) })
	}
	if a.external {
		// The engine manages its own KV space.
		capacity.tokens = math.MaxInt
	} else {
		unblockJob(a.eligible)
	}
	var preempt []*Sequence[T]
	a.toAdmit, preempt, a.freeTokens = allocate(a.eligible, capacity.slots, capacity.tokens)
	a.stale = false

	for _, q := range append(preempt, heldBack...) {
		work = append(work, q.work(0, 0))
		a.releaseSlot(q)
		q.lost = max(q.lost, q.Computed)
		q.Computed = 0
		q.LacksCheckpoint = false
		q.wasPreempted = true
		q.group.stalledSince = now
		a.refresh(q)
	}
	a.running = slices.DeleteFunc(a.running, func(q *Sequence[T]) bool { return q.slot == NoSlot })
	a.running = append(a.running, a.toAdmit...)
	slices.SortFunc(a.running, byUrgency)
	a.noteHoldings()
	return work
}

// isResuming reports whether a sequence that was preempted is getting its KV back, or has yet to make that worth the time.
func (a *allocator[T]) isResuming(now time.Time, q *Sequence[T]) bool {
	switch {
	case !q.wasPreempted || q.slot == NoSlot:
		return false
	case q.state != AwaitingKV && q.admittedAfter == a.engineCalls:
		// The engine has made no call since the sequence got its slot, so it has had no chance yet.
		return true
	case q.regained.IsZero():
		return q.Computed > 0
	default:
		return now.Sub(q.regained) < resumeGuard*q.regained.Sub(q.admitted)
	}
}

// chargeHoldings counts what each tenant has held since the latest allocation.
func (a *allocator[T]) chargeHoldings(now time.Time) {
	seconds := now.Sub(a.allocated).Seconds()
	a.allocated = now
	capacity := holding{int(a.capacity.GetSlots()), int(a.capacity.GetKvTokens())}
	for i, c := range a.claims {
		a.slotShares.add(c, seconds*a.held[i].of(capacity), a.claims)
	}
	for rank := realtimeRank; rank <= aheadRank; rank++ {
		a.slotShares.advance(rank, a.waiting)
	}
}

// noteHoldings follows an allocation.
func (a *allocator[T]) noteHoldings() {
	a.held = append(a.held[:0], make([]holding, len(a.claims))...)
	indexOf := func(q *Sequence[T]) int {
		of := q.slotClaim().tenantRank
		return slices.IndexFunc(a.claims, func(c claim) bool { return c.tenantRank == of })
	}
	anyPaused := false
	for _, q := range a.running {
		held := &a.held[indexOf(q)]
		held.slots++
		held.tokens += q.reserved
		anyPaused = anyPaused || q.group.lag.paused
	}
	a.waiting = a.waiting[:0]
	// allocate admits in order, so the admitted sequences are the first of those without a slot.
	admitted := len(a.toAdmit)
	for _, q := range a.eligible {
		if q.slot == NoSlot {
			admitted--
			if admitted < 0 {
				a.waiting.add(q.slotClaim())
			}
		}
	}
	contested := len(a.waiting) > 0 && (len(a.claims) > 1 || a.realtimeSequences > 0)
	mixesClasses := a.realtimeSequences > 0 && a.realtimeSequences < len(a.all)
	a.dependsOnTime = contested || anyPaused || mixesClasses
}

// admit gives their slots to the sequences that the latest allocation chose, and returns them.
func (a *allocator[T]) admit(now time.Time) []*Sequence[T] {
	// Admission follows from the allocation that was just made, so it does not call for another one.
	stale := a.stale
	admitted := a.toAdmit
	a.toAdmit = nil
	for _, q := range admitted {
		q.slot = a.takeSlot()
		q.admitted = now
		q.admittedAfter = a.engineCalls
		q.regained = time.Time{}
		q.group.started = true
		a.refresh(q)
	}
	a.stale = stale
	return admitted
}

func (a *allocator[T]) takeSlot() int {
	if last := len(a.freedSlots) - 1; last >= 0 {
		slot := a.freedSlots[last]
		a.freedSlots = a.freedSlots[:last]
		return slot
	}
	a.unusedSlot++
	return a.unusedSlot - 1
}

func (a *allocator[T]) releaseSlot(q *Sequence[T]) {
	if q.slot != NoSlot {
		a.freedSlots = append(a.freedSlots, q.slot)
		q.slot = NoSlot
	}
}
