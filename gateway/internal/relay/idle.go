package relay

import (
	"context"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
)

// defaultStallLimit is long, to allow for delays that no prediction knows of.
const defaultStallLimit = 30 * time.Minute

// newStallTimer returns a timer that ends a request once it has had no token for the limit.
func newStallTimer(limit time.Duration, cancel context.CancelCauseFunc) *idleTimer {
	return newIdleTimer(limit, func(limit time.Duration) {
		message := fmt.Sprintf("no token came for %s; add workers, or raise --stall-timeout", limit)
		cancel(&api.Error{Code: codes.DeadlineExceeded, Message: message})
	})
}

// idleTimer calls a function each time that its limit passes without a restart. Every token restarts one, so a restart only notes
// the time, and leaves the runtime's timer alone. It is safe for concurrent use.
type idleTimer struct {
	onIdle func(limit time.Duration)

	mu      sync.Mutex
	timer   *time.Timer
	limit   time.Duration
	since   time.Time
	stopped bool
}

func newIdleTimer(limit time.Duration, onIdle func(limit time.Duration)) *idleTimer {
	t := &idleTimer{onIdle: onIdle, limit: limit, since: time.Now()}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(limit, t.check)
	return t
}

func (t *idleTimer) check() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if limit := t.limit; !t.stopped && time.Since(t.since) >= limit {
		// The function may restart this timer, so it runs without the lock.
		t.mu.Unlock()
		t.onIdle(limit)
		t.mu.Lock()
		t.since = time.Now()
	}
	if !t.stopped {
		t.timer.Reset(t.limit - time.Since(t.since))
	}
}

// restart starts the wait anew, and raises the limit to atLeast if that is longer.
func (t *idleTimer) restart(atLeast time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.limit = max(t.limit, atLeast.Round(time.Second))
	t.startAt(time.Now())
}

// postpone leaves the time until then out of the wait.
func (t *idleTimer) postpone(until time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.startAt(until)
}

func (t *idleTimer) startAt(start time.Time) {
	if start.After(t.since) {
		t.since = start
	}
}

func (t *idleTimer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	t.timer.Stop()
}
