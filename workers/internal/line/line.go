// Package line keeps a worker's sequences in order of arrival, and seats the
// oldest in the engine as far as its slots and KV space allow.
package line

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/workers/engine"
)

// MaxWaiting bounds the members without a slot.
const MaxWaiting = 256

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

// Seat is a member's place in the engine. Only the worker's loop touches its exported fields.
type Seat struct {
	Slot int
	// Cached counts the tokens whose KV is in the slot.
	Cached int

	reserved atomic.Int32 // zero without a slot
	backlog  atomic.Int32
}

func (s *Seat) seat() *Seat { return s } //nolint:unused // Called through a type parameter.

// Member is a sequence or a job. It embeds a Seat.
type Member interface {
	seat() *Seat
	// Context ends when nobody waits for the member any more.
	Context() context.Context
	// Gone members are removed.
	Gone() bool
	// Wants returns the KV space that it needs now, which is at least 1.
	Wants() int
	// Backlog returns the prompt tokens that this worker has yet to compute for it.
	Backlog() int
}

// Line is the members of one engine. Join and Load are safe for concurrent use.
type Line[M Member] struct {
	engine  engine.Engine
	wake    Signal
	changed func()
	free    []int

	mu      sync.Mutex
	members []M
}

// New returns an empty line. Run waits on wake, and changed is told when Load may differ.
func New[M Member](e engine.Engine, wake Signal, changed func()) *Line[M] {
	l := &Line[M]{engine: e, wake: wake, changed: changed}
	for slot := range int(e.Info().Capacity.GetSlots()) {
		l.free = append(l.free, slot)
	}
	return l
}

// Join puts members at the end, together, unless the line is full.
func (l *Line[M]) Join(members ...M) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	waiting := 0
	for _, other := range l.members {
		if other.seat().reserved.Load() == 0 {
			waiting++
		}
	}
	if waiting >= MaxWaiting {
		return fmt.Errorf("%d requests are already waiting; retry later, or add workers", MaxWaiting)
	}
	stir := func() {
		l.wake.Raise()
		l.changed()
	}
	for _, m := range members {
		m.seat().backlog.Store(int32(m.Backlog()))
		context.AfterFunc(m.Context(), stir)
	}
	l.members = append(l.members, members...)
	stir()
	return nil
}

// Load answers at once, also during an engine call. It leaves out those who go when that call ends.
func (l *Line[M]) Load() *batonv1.Load {
	l.mu.Lock()
	defer l.mu.Unlock()
	load := new(batonv1.Load)
	for _, m := range l.members {
		if m.Context().Err() != nil {
			continue
		}
		load.BacklogTokens += m.seat().backlog.Load()
		if reserved := m.seat().reserved.Load(); reserved > 0 {
			load.Running++
			load.ReservedKvTokens += reserved
		} else {
			load.Waiting++
		}
	}
	return load
}

// Turn is the line after it has been put in order.
type Turn[M Member] struct {
	Seated, Admitted, Preempted []M
}

// Run calls work turn after turn until ctx is done. After a turn in which work
// did nothing, it sleeps until it is woken.
func (l *Line[M]) Run(ctx context.Context, work func(Turn[M]) (did bool)) {
	for ctx.Err() == nil {
		if !work(l.arrange()) {
			select {
			case <-l.wake:
			case <-ctx.Done():
			}
		}
	}
}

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
	members := slices.Clone(l.members)
	l.mu.Unlock()

	changed := len(gone) > 0
	set := func(counter *atomic.Int32, value int) {
		changed = counter.Swap(int32(value)) != int32(value) || changed
	}
	wants := make([]int, len(members))
	for i, m := range members {
		wants[i] = m.Wants()
	}
	capacity := l.engine.Info().Capacity
	count := policy.Fit(int(capacity.GetSlots()), int(capacity.GetKvTokens()), wants)
	for _, m := range gone {
		l.unseat(m.seat())
	}
	for _, m := range members[count:] {
		if l.unseat(m.seat()) {
			turn.Preempted = append(turn.Preempted, m)
		}
	}
	turn.Seated = members[:count]
	for i, m := range turn.Seated {
		if m.seat().reserved.Load() == 0 {
			m.seat().Slot, l.free = l.free[0], l.free[1:]
			turn.Admitted = append(turn.Admitted, m)
		}
		set(&m.seat().reserved, wants[i])
	}
	for _, m := range members {
		set(&m.seat().backlog, m.Backlog())
	}
	if changed {
		l.changed()
	}
	return turn
}

func (l *Line[M]) unseat(s *Seat) (wasSeated bool) {
	if s.reserved.Swap(0) == 0 {
		return false
	}
	l.engine.Clear(s.Slot)
	l.free = append(l.free, s.Slot)
	s.Cached = 0
	return true
}
