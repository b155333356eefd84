package relay

import (
	"context"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
)

// leastStallLimit is the default, and allows for what no prediction knows of.
const leastStallLimit = 30 * time.Minute

// newStall ends a request that has been without a token for its limit.
func newStall(limit time.Duration, end context.CancelCauseFunc) *silence {
	return newSilence(limit, func(limit time.Duration) {
		end(&Error{Code: codes.DeadlineExceeded, Message: fmt.Sprintf("no token came for %s; add workers, or raise --stall-timeout", limit)})
	})
}

// silence calls back each time that it has lasted for its limit. Every token breaks it, so that only notes the time.
type silence struct {
	lasted func(limit time.Duration)

	mu      sync.Mutex
	timer   *time.Timer
	limit   time.Duration
	since   time.Time
	stopped bool
}

func newSilence(limit time.Duration, lasted func(limit time.Duration)) *silence {
	s := &silence{lasted: lasted, limit: limit, since: time.Now()}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(limit, s.check)
	return s
}

func (s *silence) check() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if limit := s.limit; !s.stopped && time.Since(s.since) >= limit {
		s.mu.Unlock()
		s.lasted(limit)
		s.mu.Lock()
		s.since = time.Now()
	}
	if !s.stopped {
		s.timer.Reset(s.limit - time.Since(s.since))
	}
}

// restart begins the wait anew, with the longer of its limit and this one.
func (s *silence) restart(limit time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limit, s.since = max(s.limit, limit.Round(time.Second)), time.Now()
}

func (s *silence) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.timer.Stop()
}
