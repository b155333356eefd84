package cluster

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/supervisor"
)

const (
	// The pause before a restart doubles from firstPause to longestPause, until a worker has lasted for steadyTime.
	firstPause   = 200 * time.Millisecond
	longestPause = 10 * time.Second
	steadyTime   = 30 * time.Second
	// maxFailedStarts is how often in a row a worker may end before it is warm.
	maxFailedStarts = 5
)

// arrivals knows which workers' processes have become warm.
type arrivals struct {
	mu sync.Mutex
	// restarts has the count of each worker's latest warm process.
	restarts map[string]int32
}

func (a *arrivals) see(workers []*batonv1.Worker) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, w := range workers {
		if _, own := a.restarts[w.GetId()]; own {
			a.restarts[w.GetId()] = w.GetRestarts()
		}
	}
}

func (a *arrivals) swap(id string, restarts int32) int32 {
	a.mu.Lock()
	defer a.mu.Unlock()
	was := a.restarts[id]
	a.restarts[id] = restarts
	return was
}

// keeper keeps worker processes running.
type keeper struct {
	gateway  *gateway.Gateway
	arrivals *arrivals
	log      *slog.Logger
	// Workers run while needed lasts, and are restarted while running does.
	needed, running context.Context
}

// keep returns the worker's last error if it is given up. That is at once, while the gateway has never been ready.
func (k keeper) keep(w Worker, child supervisor.Child) error {
	const unseen = -1
	k.arrivals.swap(w.ID, unseen)
	args, pause, failedStarts := child.Args, firstPause, 0
	for restarts := int32(0); ; restarts++ {
		started := time.Now()
		err := supervisor.Run(k.needed, child)
		select {
		case <-k.gateway.Ready():
		default:
			return err
		}
		select {
		case <-k.running.Done():
			return nil
		default:
		}
		if failedStarts++; k.arrivals.swap(w.ID, unseen) == restarts {
			if failedStarts = 0; time.Since(started) > steadyTime {
				pause = firstPause
			}
		}
		if w.Role == bus.Decode {
			k.gateway.Expect(w.Model, failedStarts < maxFailedStarts)
		}
		if k.gateway.Forget(w.ID); failedStarts == maxFailedStarts {
			return fmt.Errorf("%w; it failed to start %d times in a row", err, failedStarts)
		}
		k.log.Error("restarting a worker", "after", pause, "error", err)
		select {
		case <-time.After(pause):
		case <-k.running.Done():
			return nil
		}
		pause = min(2*pause, longestPause)
		child.Args = slices.Concat(args, []string{fmt.Sprint("--restarts=", restarts+1), "--last-error=" + strings.ReplaceAll(err.Error(), "\x00", "")})
	}
}
