// Package runqueue connects the pure scheduler to a running worker: it adds the lock, the clock, and the wake-ups.
// Requests are added and cancelled from any goroutine, and one goroutine, the worker's loop, takes the actions.
package runqueue

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/notify"
)

// ErrDraining is the cause of every refusal by a worker that is draining.
var ErrDraining = errors.New("the worker is draining")

// Sequence is a worker's own type for a sequence.
type Sequence interface {
	// Context is done once nobody waits for the sequence any more.
	Context() context.Context
	// Shed ends the sequence's request, whose place has gone to a more urgent one.
	Shed(reason error)
}

// Signals connect a Queue to the rest of its worker.
type Signals struct {
	// Draining is done once the worker takes no new work. Its cause says why.
	Draining context.Context
	// Wake is what the loop waits on while it is idle.
	Wake notify.Signal
	// LoadChanged asks for a new presence message. It must not block.
	LoadChanged func()
}

// Queue is a sched.Scheduler that is safe for concurrent use.
type Queue[T Sequence] struct {
	signals Signals
	// recheck wakes an idle loop whose scheduler depends on the time. Only the loop uses it.
	recheck *time.Timer

	mu        sync.Mutex
	scheduler *sched.Scheduler[T]
}

// New returns an empty queue.
func New[T Sequence](config sched.Config[T], signals Signals) *Queue[T] {
	recheck := time.AfterFunc(sched.RecheckInterval, signals.Wake.Raise)
	recheck.Stop()
	return &Queue[T]{signals: signals, recheck: recheck, scheduler: sched.New(config)}
}

// Add queues the sequences of one request, each until it is finished or its context is done.
// It fails with ErrDraining, sched.ErrFull or sched.ErrBusy, except for a request that another worker began.
func (q *Queue[T]) Add(r sched.Request, sequences ...*sched.Sequence[T]) error {
	if reason := context.Cause(q.signals.Draining); reason != nil && !r.Resumed {
		return fmt.Errorf("%w, since %w", ErrDraining, reason)
	}
	q.mu.Lock()
	shed, err := q.scheduler.Add(time.Now(), r, sequences...)
	if err != nil {
		q.mu.Unlock()
		return err
	}
	dropped := q.scheduler.DropAhead(sequences[0])
	q.mu.Unlock()
	for _, s := range dropped {
		s.Owner.Shed(sched.ErrBusy)
	}
	if shed != nil {
		shed.Owner.Shed(fmt.Errorf("a more urgent request, or another tenant's, took its place: %w", sched.ErrFull))
	}
	for _, s := range sequences {
		context.AfterFunc(s.Owner.Context(), func() { q.Finish(s) })
	}
	q.signals.Wake.Raise()
	q.signals.LoadChanged()
	return nil
}

// Next returns the scheduler's next action. Only the worker's loop may call it.
func (q *Queue[T]) Next() sched.Action[T] {
	q.mu.Lock()
	action := q.scheduler.Next(time.Now())
	q.mu.Unlock()
	if action.Kind == sched.Free || action.Kind == sched.Preempt || action.Kind == sched.Admit {
		q.signals.LoadChanged()
	}
	if action.Recheck {
		q.recheck.Reset(sched.RecheckInterval)
	}
	return action
}

// SetFlow tells the scheduler what the gateway lets the request of a sequence do.
func (q *Queue[T]) SetFlow(of *sched.Sequence[T], flow sched.Flow) {
	q.mu.Lock()
	q.scheduler.SetFlow(time.Now(), of, flow)
	q.mu.Unlock()
	q.signals.Wake.Raise()
}

// Update tells the scheduler a sequence's progress.
func (q *Queue[T]) Update(s *sched.Sequence[T], p sched.Progress) {
	q.mu.Lock()
	loadChanged := q.scheduler.Update(s, p)
	q.mu.Unlock()
	if loadChanged {
		q.signals.LoadChanged()
	}
}

// Finish ends a sequence. The next Free action lists it.
func (q *Queue[T]) Finish(s *sched.Sequence[T]) {
	q.mu.Lock()
	q.scheduler.Finish(s)
	q.mu.Unlock()
	q.signals.Wake.Raise()
	q.signals.LoadChanged()
}

// ExportTime is the scheduler's ExportTime.
func (q *Queue[T]) ExportTime(exempt func(T) bool) float64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.scheduler.ExportTime(time.Now(), exempt)
}

// Report returns the worker's load at once, also during an engine call.
func (q *Queue[T]) Report() (*batonv1.Load, *batonv1.Work) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.scheduler.Report(time.Now())
}

// SetPause is the scheduler's SetPause.
func (q *Queue[T]) SetPause(p *sched.Pause) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.scheduler.SetPause(p)
}

// SetChunkTime is the scheduler's SetChunkTime.
func (q *Queue[T]) SetChunkTime(seconds float64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.scheduler.SetChunkTime(seconds)
}

// TimeBetweenSteps is the scheduler's TimeBetweenSteps.
func (q *Queue[T]) TimeBetweenSteps() float64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.scheduler.TimeBetweenSteps()
}

// Priority is the scheduler's Priority.
func (q *Queue[T]) Priority() sched.Priority {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.scheduler.Priority()
}
