package sched

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

const (
	// MaxWaiting bounds a worker's sequences that have no slot.
	MaxWaiting = 256
	// maxSequences bounds all of a worker's sequences, including resumed ones, which may pass a full queue.
	maxSequences = 16 * MaxWaiting
)

// ErrFull refuses a request for which the queue has no room.
var ErrFull = fmt.Errorf("%d requests are already waiting; retry later, or add workers", MaxWaiting)

// deadlineStretch is how many times its own prefill a prompt waits, at most, for shorter prompts of its class.
const deadlineStretch = 4

// Due returns the seconds until a prompt's deadline, from what is left of its TTFT objective and its predicted prefill.
// A longer prompt gets a later deadline, so short prompts overtake it. The deadline is set only once, so they do that only for a while.
func Due(ttftLeft, prefill float64) float64 { return ttftLeft + deadlineStretch*prefill }

// byUrgency orders sequences for the engine's time: batch work last, and otherwise by deadline.
func byUrgency[T any](a, b *Sequence[T]) int {
	return cmp.Or(
		cmp.Compare(classRank(a.group), classRank(b.group)),
		a.group.deadline.Compare(b.group.deadline),
		cmp.Compare(a.arrival, b.arrival),
	)
}

// classRank is higher for work that yields to all other work.
func classRank(g *group) int {
	switch {
	case g.ahead:
		return 2
	case g.isBatch() && !g.promoted:
		return 1
	default:
		return 0
	}
}

// byAdmission orders sequences for slots and KV space. It is byUrgency, except that a non-preemptible
// sequence keeps its slot against earlier deadlines of its own class.
func byAdmission[T any](a, b *Sequence[T]) int {
	if a.nonPreemptible == b.nonPreemptible || classRank(a.group) != classRank(b.group) {
		return byUrgency(a, b)
	}
	if a.nonPreemptible {
		return -1
	}
	return 1
}

// allocate divides slots and KV space among sequences, which are in the order of byAdmission.
//
// No sequence is admitted past the first one that does not fit, so a large one never starves.
// Running sequences behind that one stay if they fit, because preempting them would not make enough room for it.
func allocate[T any](sequences []*Sequence[T], slots, tokens int) (admit, preempt []*Sequence[T], freeTokens int) {
	blocked := false
	for _, s := range sequences {
		running := s.slot != NoSlot
		fits := slots > 0 && s.reserved <= tokens
		blocked = blocked || !fits
		switch {
		case running && !fits:
			preempt = append(preempt, s)
			continue
		case !running && blocked:
			continue
		case !running:
			admit = append(admit, s)
		}
		slots--
		tokens -= s.reserved
	}
	return admit, preempt, tokens
}

// unblockJob prevents a deadlock between elastic workers, in which all slots of each await KV from jobs that are queued on the other.
// If no running sequence can get on without a hand-off, the most urgent waiting job goes first, and keeps its slot.
// The sequences are in the order of byAdmission.
func unblockJob[T any](sequences []*Sequence[T]) {
	i := slices.IndexFunc(sequences, (*Sequence[T]).isPrefillJob)
	getsOn := func(s *Sequence[T]) bool { return s.slot != NoSlot && s.prefillsHere() }
	if i < 0 || slices.ContainsFunc(sequences, getsOn) {
		return
	}
	job := sequences[i]
	blocksJob := func(s *Sequence[T]) bool { return s.Awaits == HandOff && classRank(s.group) >= classRank(job.group) }
	if slices.ContainsFunc(sequences[:i], blocksJob) {
		job.unblocks = true
		copy(sequences[1:], sequences[:i])
		sequences[0] = job
	}
}

// allocateFreeSlots is allocate for an external engine, which manages its own KV space and cannot be told to preempt.
func allocateFreeSlots[T any](sequences []*Sequence[T], free int) (admit []*Sequence[T]) {
	for _, s := range sequences {
		if s.slot == NoSlot && len(admit) < free {
			admit = append(admit, s)
		}
	}
	return admit
}

// promote lets the most overdue batch request queue as an interactive one that has just arrived, and reports whether there was one.
// Only one is promoted at a time, so batch work never starves, and a backlog of it never buries the other classes.
// On an external engine a request with a slot keeps it anyway, so only waiting requests count there.
func promote[T any](now time.Time, sequences []*Sequence[T], external bool) bool {
	var oldest *group
	for _, s := range sequences {
		if external && s.slot != NoSlot {
			continue
		}
		g := s.group
		if g.promoted {
			return false
		}
		if g.isBatch() && !g.ahead && g.deadline.Before(now) && (oldest == nil || g.deadline.Before(oldest.deadline)) {
			oldest = g
		}
	}
	if oldest == nil {
		return false
	}
	oldest.promoted = true
	oldest.deadline = now.Add(policy.Objectives{}.Of(policy.Interactive).TTFT)
	return true
}

// shedFor returns the sequence whose request gives up its place in a full queue to a newcomer: the latest
// of the least urgent class that has not started. It returns nil unless that class is less urgent than the newcomer's.
func shedFor[T any](newcomer batonv1.Class, sequences []*Sequence[T]) (victim *Sequence[T]) {
	for _, s := range sequences {
		if s.state != Waiting || s.group.started || s.group.class <= newcomer {
			continue
		}
		if victim == nil || cmp.Or(cmp.Compare(s.group.class, victim.group.class), cmp.Compare(s.arrival, victim.arrival)) > 0 {
			victim = s
		}
	}
	return victim
}
