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

// stall ends a request that has been without a token for its limit.
type stall struct {
	timer *time.Timer

	mu    sync.Mutex
	limit time.Duration
}

func newStall(limit time.Duration, end context.CancelCauseFunc) *stall {
	s := &stall{limit: limit}
	s.timer = time.AfterFunc(limit, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		end(&Error{Code: codes.DeadlineExceeded, Message: fmt.Sprintf("no token came for %s; add workers, or raise --stall-timeout", s.limit)})
	})
	return s
}

// raise starts the wait anew, with the longer of its limit and this one.
func (s *stall) raise(limit time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limit = max(s.limit, limit.Round(time.Second))
	s.timer.Reset(s.limit)
}
