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
	// A tenant with fewer than fewWaiting of those may pass a queue that others have filled, until that has maxOverflow.
	fewWaiting  = 8
	maxOverflow = 4 * MaxWaiting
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

// RealtimeWait returns for how many seconds a realtime request waits for a slot to come free, before it preempts interactive work.
// That is half of the time that its prefill leaves, so the other half covers the preemption and errors of prediction.
func RealtimeWait(ttftLeft, prefill float64) float64 { return max(0, ttftLeft-prefill) / 2 }

// byUrgency orders sequences for the engine's time: by class, and then by deadline.
func byUrgency[T any](a, b *Sequence[T]) int {
	return cmp.Or(
		cmp.Compare(classRank(a.group), classRank(b.group)),
		a.group.deadline.Compare(b.group.deadline),
		cmp.Compare(a.arrival, b.arrival),
	)
}

// The ranks. Work of a higher one yields to all work of a lower one.
const (
	pinnedRank = iota - 2
	realtimeRank
	interactiveRank
	batchRank
	aheadRank
)

func classRank(g *group) int {
	rank := interactiveRank
	switch {
	case g.ahead:
		rank = aheadRank
	case g.isBatch():
		rank = batchRank
	case g.isRealtime():
		rank = realtimeRank
	}
	if g.promoted {
		rank--
	}
	return rank
}

// byAdmission orders one tenant's sequences for slots and KV space. It is byUrgency, except that a non-preemptible
// sequence keeps its slot against earlier deadlines of its own rank.
func byAdmission[T any](a, b *Sequence[T]) int {
	switch {
	case a.admissionRank() != b.admissionRank():
		return cmp.Compare(a.admissionRank(), b.admissionRank())
	case a.nonPreemptible == b.nonPreemptible:
		return byUrgency(a, b)
	case a.nonPreemptible:
		return -1
	default:
		return 1
	}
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
	// An interactive job passes realtime hand-offs too, since a running interactive hand-off on another worker may be what they wait for.
	jobRank := classRank(job.group)
	blocksJob := func(s *Sequence[T]) bool {
		return s.Awaits == HandOff && max(classRank(s.group), interactiveRank) >= jobRank
	}
	if slices.ContainsFunc(sequences[:i], blocksJob) {
		job.unblocks = true
		copy(sequences[1:], sequences[:i])
		sequences[0] = job
	}
}

// promote lets the most overdue batch request queue as an interactive one that has just arrived, and reports whether there was one.
// Only one is promoted at a time, so batch work never starves, and a backlog of it never buries the other classes.
// A pinned request keeps its slot anyway, so it does not count.
func promote[T any](now time.Time, sequences []*Sequence[T]) bool {
	var oldest *group
	for _, s := range sequences {
		g := s.group
		if s.pinned || !g.isBatch() {
			continue
		}
		if g.promoted {
			return false
		}
		if !g.ahead && g.deadline.Before(now) && (oldest == nil || g.deadline.Before(oldest.deadline)) {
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

// starvationLimit is how long realtime work may keep an interactive request from all progress, beyond that request's deadline.
const starvationLimit = 2 * time.Second

// applyRealtimeRules lets realtime requests preempt once their time has come. So that realtime work cannot shut the interactive
// class out, it also lets one starved request of each tenant queue as a realtime one, for as long as there is realtime work.
func applyRealtimeRules[T any](now time.Time, sequences []*Sequence[T], anyRealtime bool) {
	var interactiveRuns, realtimeRuns, realtimePrefills bool
	var tenantsPromoted []uint64
	for _, s := range sequences {
		switch g := s.group; {
		case g.isRealtime():
			g.preempts = g.started || !now.Before(g.preemptsAt)
			realtimeRuns = realtimeRuns || s.slot != NoSlot
			realtimePrefills = realtimePrefills || s.state == Prefilling
		case g.isBatch():
			// Batch work has a promotion of its own.
		case !anyRealtime:
			g.promoted = false
		case g.promoted:
			tenantsPromoted = append(tenantsPromoted, g.tenant.GetId())
		default:
			interactiveRuns = interactiveRuns || s.slot != NoSlot
		}
	}
	if !anyRealtime {
		return
	}
	for _, s := range sequences {
		g := s.group
		// Realtime work starves a request by holding every slot that is in use, or by always having a prompt to compute.
		starvedOfSlots := s.state == Waiting && !s.heldBack && realtimeRuns && !interactiveRuns
		starvedOfPrefill := s.state == Prefilling && realtimePrefills
		starved := starvedOfSlots || starvedOfPrefill
		overdue := g.class == batonv1.Class_CLASS_INTERACTIVE && now.Sub(g.stalledSince) > starvationLimit
		if starved && overdue && !slices.Contains(tenantsPromoted, g.tenant.GetId()) {
			g.promoted = true
			tenantsPromoted = append(tenantsPromoted, g.tenant.GetId())
		}
	}
}

// shedFor returns the sequence whose request gives up its place in a full queue to a newcomer: the latest
// of the least urgent class that has not started. It returns nil unless that class is less urgent than the newcomer's.
// Another tenant keeps its first few places, or a flood in a higher class would shut it out.
func shedFor[T any](newcomer *group, sequences []*Sequence[T]) (victim *Sequence[T]) {
	waiting := map[uint64]int{}
	for _, s := range sequences {
		if s.state == Waiting {
			waiting[s.group.tenant.GetId()]++
		}
	}
	for _, s := range sequences {
		tenant := s.group.tenant.GetId()
		keepsPlace := tenant != newcomer.tenant.GetId() && waiting[tenant] <= fewWaiting
		if s.state != Waiting || s.group.started || s.group.class <= newcomer.class || keepsPlace {
			continue
		}
		if victim == nil || cmp.Or(cmp.Compare(s.group.class, victim.group.class), cmp.Compare(s.arrival, victim.arrival)) > 0 {
			victim = s
		}
	}
	return victim
}

// shedForTenant is shedFor within the newcomer's class: it returns the latest request that has not started, of the tenant with the most
// waiting sequences for its weight. It returns nil unless that tenant would still have more than the newcomer's.
func shedForTenant[T any](newcomer *group, sequences []*Sequence[T]) (victim *Sequence[T]) {
	waiting := map[uint64]float64{}
	for _, s := range sequences {
		if s.state == Waiting && s.group.class == newcomer.class {
			waiting[s.group.tenant.GetId()] += 1 / policy.Weight(s.group.tenant)
		}
	}
	most := waiting[newcomer.tenant.GetId()] + 1/policy.Weight(newcomer.tenant)
	for _, s := range sequences {
		g := s.group
		if s.state != Waiting || g.started || g.class != newcomer.class {
			continue
		}
		own := waiting[g.tenant.GetId()]
		if own > most || victim != nil && own == most && s.arrival > victim.arrival {
			victim = s
			most = own
		}
	}
	return victim
}

// mayOverflow reports whether a newcomer may pass a full queue in which no request can give up its place.
func mayOverflow[T any](newcomer *group, sequences []*Sequence[T]) bool {
	own := 0
	for _, s := range sequences {
		g := s.group
		if s.state == Waiting && g.tenant.GetId() == newcomer.tenant.GetId() && g.class <= newcomer.class {
			own++
		}
	}
	return own < fewWaiting
}
