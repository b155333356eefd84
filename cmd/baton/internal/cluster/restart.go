package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/supervisor"
)

const (
	// The pause before a restart doubles from firstPause to longestPause, until a worker has lasted for steadyTime.
	firstPause   = 200 * time.Millisecond
	longestPause = 10 * time.Second
	steadyTime   = 30 * time.Second
	// maxFailedStarts is how often in a row a worker may end before it is warm.
	maxFailedStarts = 5
	// A warm worker that the gateway has forgotten for lostBeats is frozen. Counting beats keeps a pause of this process from being held against it.
	lostBeats = 10
)

// arrivals knows which workers' processes have become warm.
type arrivals struct {
	mu sync.Mutex
	// restarts has the count of each worker's latest warm process.
	restarts map[string]int32
	present  []*batonv1.Worker
}

// unseen stands for the count of a process that is not yet warm.
const unseen = -1

func (a *arrivals) see(workers []*batonv1.Worker) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.present = workers
	for _, w := range workers {
		if _, own := a.restarts[w.GetId()]; own {
			a.restarts[w.GetId()] = w.GetRestarts()
		}
	}
}

// lost reports whether a worker's process was warm, and is no longer known.
func (a *arrivals) lost(id string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.restarts[id] != unseen && !slices.ContainsFunc(a.present, func(w *batonv1.Worker) bool { return w.GetId() == id })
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
	k.arrivals.swap(w.ID, unseen)
	args, pause, failedStarts := child.Args, firstPause, 0
	for restarts := int32(0); ; restarts++ {
		started := time.Now()
		err := k.run(w, child)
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
		failedStarts++
		if k.arrivals.swap(w.ID, unseen) == restarts {
			failedStarts = 0
			if time.Since(started) > steadyTime {
				pause = firstPause
			}
		}
		if w.Role == roles.Decode {
			k.gateway.Expect(w.Model, failedStarts < maxFailedStarts)
		}
		k.gateway.Forget(w.ID)
		if failedStarts == maxFailedStarts {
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

// run returns when a worker's process has ended, and ends one that is frozen.
func (k keeper) run(w Worker, child supervisor.Child) error {
	ctx, end := context.WithCancelCause(k.needed)
	frozen := fmt.Errorf("%s was frozen: it gave no sign of life, and was stopped", w.ID)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer end(nil)
	watching.Go(func() {
		for lost := 0; lost < lostBeats; {
			select {
			case <-time.After(bus.Heartbeat):
			case <-ctx.Done():
				return
			}
			lost++
			if !k.arrivals.lost(w.ID) {
				lost = 0
			}
		}
		end(frozen)
	})
	err := supervisor.Run(ctx, child)
	if errors.Is(context.Cause(ctx), frozen) {
		return frozen
	}
	return err
}
