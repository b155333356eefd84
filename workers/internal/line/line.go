// Package line keeps a worker's sequences in the order of their deadlines, seats them in the
// engine as far as its slots and KV space allow, and gets them their KV: from the block
// store, the disk, other workers, or by computing it.
package line

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/meter"
)

// Signal wakes one goroutine. Raising it never blocks, and raises do not add up.
type Signal chan struct{}

// NewSignal returns a lowered signal.
func NewSignal() Signal { return make(Signal, 1) }

// Raise wakes the waiter, now or at its next wait.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Kit is what a line works with.
type Kit struct {
	Engine *meter.Engine
	Store  *kvtransfer.Store
	Puller kvtransfer.Puller
	Peers  *rpc.Pool
	GPUs   *gpu.Monitor
	// Draining is done once the worker takes no new work, and its cause says why.
	Draining context.Context
	// Wake must also be raised when Store changes.
	Wake Signal
	// Changed is told when the load may differ.
	Changed func()
}

// Line is the members of one engine. Join and Report are safe for concurrent use.
type Line[M Member] struct {
	Kit
	capacity *batonv1.Capacity
	free     []int
	// slack is the KV space that no member has reserved.
	slack int
	feeds sync.WaitGroup

	mu      sync.Mutex
	members []M
	// These count from the start.
	prompts int64
	seconds float64
}

// New returns an empty line.
func New[M Member](kit Kit) *Line[M] {
	l := &Line[M]{Kit: kit, capacity: kit.Engine.Info().Capacity}
	for slot := range int(l.capacity.GetSlots()) {
		l.free = append(l.free, slot)
	}
	return l
}

// Join takes in the members of one request. If the line is full, a waiting request
// of a lower class is shed for them; if there is none, they are refused. A request that
// another worker began is taken in by a full or draining line too.
func (l *Line[M]) Join(members ...M) error {
	if err := CheckDraining(l.Draining, members[0].Begun()); err != nil {
		return err
	}
	first := members[0]
	seat, chain := first.seat(), first.Chain()
	cached := l.Store.ReachWithDisk(chain, 0, len(chain.Tokens()))
	for _, source := range seat.Sources {
		cached = max(cached, min(int(source.GetEnd()), len(chain.Tokens())))
	}
	due := time.Now().Add(cost.Duration(sched.Due(seat.Urgency.GetTtftLeft().AsDuration().Seconds(), l.prefillTime(cached, first.Needs()))))

	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.makeRoom(seat.class(), first.Begun()); err != nil {
		return err
	}
	seat.expected = cached
	if first.Computes() {
		for _, other := range l.members {
			seat.expected = max(seat.expected, chain.Marked(other.seat().marks))
		}
		seat.marks = route.Marks(chain, cached)
		l.prompts, l.seconds = l.prompts+1, l.seconds+l.prefillTime(seat.expected, first.Needs())
	}
	stir := func() {
		l.Wake.Raise()
		l.Changed()
	}
	for _, m := range members {
		m.seat().place, m.seat().shown = sched.Place{Due: due, Batch: seat.batch()}, show(m, false)
		context.AfterFunc(m.Context(), stir)
	}
	l.members = append(l.members, members...)
	stir()
	return nil
}

func (l *Line[M]) prefillTime(from, end int) float64 {
	return cost.PrefillTime(l.Engine.Costs(), from, end, int(l.capacity.GetBatchTokens()))
}

func (l *Line[M]) makeRoom(newcomer batonv1.Class, begun bool) error {
	var sheddable []M
	var classes []batonv1.Class
	waiting := 0
	for _, m := range l.members {
		if m.seat().shown.seated || m.Context().Err() != nil {
			continue
		}
		waiting++
		if !m.Begun() {
			sheddable, classes = append(sheddable, m), append(classes, m.seat().class())
		}
	}
	if CheckRoom(len(l.members), waiting, begun) == nil {
		return nil
	}
	i, ok := sched.Shed(classes, newcomer)
	if !ok || len(l.members) >= maxMembers {
		return errFull
	}
	sheddable[i].Shed(fmt.Errorf("a more urgent request took its place: %w", errFull))
	return nil
}

// Turn is the line after it has been put in order.
type Turn[M Member] struct {
	// Seated is by deadline, with batch work last.
	Seated, Admitted, Preempted []M
}

// Run calls work turn after turn until ctx is done. After a turn in which work
// did nothing, it sleeps until it is woken.
func (l *Line[M]) Run(ctx context.Context, work func(Turn[M]) (did bool)) {
	var turn Turn[M]
	for ctx.Err() == nil {
		turn = l.arrange()
		if !work(turn) {
			l.sleep(ctx)
		}
	}
	for _, m := range turn.Seated {
		l.unseat(m)
	}
	l.feeds.Wait()
}

// sleep returns when the line is woken. Meanwhile the engine prepares for later calls, with
// pauses in which the worker's other goroutines can send the last tokens and take in new requests.
func (l *Line[M]) sleep(ctx context.Context) {
	const pause = 5 * time.Millisecond
	for idle := time.After(pause); ; {
		select {
		case <-l.Wake:
			return
		case <-ctx.Done():
			return
		case <-idle:
			if l.Engine.Prepare() {
				idle = time.After(pause)
			}
		}
	}
}

// arrange is the only writer of shown once a member has joined, so it reads that without the lock.
func (l *Line[M]) arrange() (turn Turn[M]) {
	var gone []M
	l.mu.Lock()
	l.members = slices.DeleteFunc(l.members, func(m M) bool {
		if !m.Gone() {
			return false
		}
		gone = append(gone, m)
		return true
	})
	members, places, now := slices.Clone(l.members), make([]*sched.Place, len(l.members)), time.Now()
	for i, m := range members {
		places[i] = &m.seat().place
	}
	sched.Promote(now, places)
	l.mu.Unlock()
	for _, m := range gone {
		l.unseat(m)
		m.seat().Hold.Close()
	}

	slices.SortStableFunc(members, func(a, b M) int {
		return sched.Ahead(a.seat().standing(a.seat().shown.seated && a.Settled()), b.seat().standing(b.seat().shown.seated && b.Settled()))
	})
	wants := make([]sched.Want, len(members))
	for i, m := range members {
		wants[i] = sched.Want{Tokens: m.Wants(), Seated: m.seat().shown.seated}
	}
	seated := sched.Seats(int(l.capacity.GetSlots()), int(l.capacity.GetKvTokens()), wants)
	for i, m := range members {
		if !seated[i] && l.unseat(m) {
			turn.Preempted = append(turn.Preempted, m)
		}
	}
	l.slack = int(l.capacity.GetKvTokens())
	for i, m := range members {
		if !seated[i] {
			continue
		}
		l.slack, turn.Seated = l.slack-wants[i].Tokens, append(turn.Seated, m)
		if s := m.seat(); !s.shown.seated {
			s.Slot, l.free, s.Tally.Ready = l.free[0], l.free[1:], time.Now()
			turn.Admitted = append(turn.Admitted, m)
		}
	}
	if l.publish(members, seated) || len(gone) > 0 {
		l.Changed()
	}
	slices.SortStableFunc(turn.Seated, func(a, b M) int { return sched.Ahead(a.seat().place, b.seat().place) })
	return turn
}

func (l *Line[M]) unseat(m M) (wasSeated bool) {
	s := m.seat()
	if !s.shown.seated {
		return false
	}
	m.Leaving()
	if s.Fed() && s.feed.handoff {
		s.Tally.limitHits(s.expected, s.Cached)
	}
	s.endFeed()
	l.Engine.Clear(s.Slot)
	l.free = append(l.free, s.Slot)
	s.Cached, s.Saved, s.gathered = 0, 0, false
	return true
}
