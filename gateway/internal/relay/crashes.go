package relay

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/retry"
)

const (
	// shortestIsolation allows for the delays that a predicted TTFT does not know of.
	shortestIsolation = 2 * time.Second
	// longestIsolationWait bounds how long other suspects can stall a stream. After it the stream runs, and proves nothing.
	longestIsolationWait = 5 * time.Second
)

// crashes is the gateway's retry.CrashLog, and lets the suspects in it run one at a time. It is safe for concurrent use.
type crashes struct {
	// isolated has an element while a suspect runs.
	isolated chan struct{}

	mu  sync.Mutex
	log retry.CrashLog
}

func newCrashes() *crashes { return &crashes{isolated: make(chan struct{}, 1)} }

func (c *crashes) add(w *batonv1.Worker, request uint64, hitOthers bool) *retry.Crash {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.log.Add(time.Now(), w.GetIncarnation(), request, hitOthers)
}

// decide is History.Decide, which reads the crashes that other requests are adding to.
func (c *crashes) decide(history *retry.History, limits retry.Limits) retry.Decision {
	c.mu.Lock()
	defer c.mu.Unlock()
	return history.Decide(limits)
}

// isolate returns once no other suspect is running, and the latest crash has had time to be followed by others with the same cause.
// The caller ends the isolation, which is nil if the wait was too long.
func (c *crashes) isolate(ctx context.Context) (*isolation, error) {
	select {
	case c.isolated <- struct{}{}:
	case <-time.After(longestIsolationWait):
		return nil, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	i := &isolation{of: c}
	for range retry.MaxQuietWaits {
		c.mu.Lock()
		wait := c.log.UntilQuiet(time.Now())
		c.mu.Unlock()
		if wait <= 0 || !sleep(ctx, wait) {
			break
		}
	}
	return i, nil
}

// isolation is one suspect's turn. It is for one goroutine.
type isolation struct {
	of    *crashes
	ended atomic.Bool
	timer *time.Timer
}

// holds reports whether the suspect is still the only one that runs. It is false for a nil isolation.
func (i *isolation) holds() bool { return i != nil && !i.ended.Load() }

// endAfter keeps a suspect that waits for a slot from holding up the others.
func (i *isolation) endAfter(limit time.Duration) {
	if i.timer == nil {
		i.timer = time.AfterFunc(max(limit, shortestIsolation), i.release)
	}
}

func (i *isolation) end() {
	if i.timer != nil {
		i.timer.Stop()
	}
	i.release()
}

func (i *isolation) release() {
	if i.ended.CompareAndSwap(false, true) {
		<-i.of.isolated
	}
}
