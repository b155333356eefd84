package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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
	// The backoff before a restart doubles from minBackoff to maxBackoff. It is reset once a process has run for stableTime.
	minBackoff = 200 * time.Millisecond
	maxBackoff = 10 * time.Second
	stableTime = 30 * time.Second
	// maxFailedStarts is how many times in a row a worker may end before it is ready.
	maxFailedStarts = 5
	// A worker is frozen if it was ready, and has then been missing from the gateway's list for frozenHeartbeats. If requests
	// have no other worker to go to, one heartbeat is enough.
	// Heartbeats are counted and not timed, so that a pause of this process is not blamed on the worker.
	frozenHeartbeats = 10
)

// readiness tracks which worker processes the gateway has seen ready. A process is known by its worker's id and its restart count.
type readiness struct {
	mu sync.Mutex
	// lastReady has, for each local worker, the restart count of its latest process that became ready, or notReady.
	lastReady map[string]int32
	// listed are the workers that the gateway knows now.
	listed []*batonv1.Worker
}

const notReady = -1

func newReadiness() *readiness { return &readiness{lastReady: map[string]int32{}} }

// update takes the gateway's list of ready workers, which may include workers of other machines.
func (r *readiness) update(workers []*batonv1.Worker) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listed = workers
	for _, w := range workers {
		if _, local := r.lastReady[w.GetId()]; local {
			r.lastReady[w.GetId()] = w.GetRestarts()
		}
	}
}

// workerState is what the gateway's list says about one local worker.
type workerState struct {
	// missing is set if the worker's process was ready, and is no longer in the list.
	missing      bool
	shuttingDown bool
	// hasStandIn is set if another worker of the model can decode, and takes new work.
	hasStandIn bool
}

// stateOf describes the worker's process of so many restarts. The list may still have the process before it.
func (r *readiness) stateOf(w Worker, restarts int32, canDecode func(*batonv1.Worker) bool) workerState {
	r.mu.Lock()
	defer r.mu.Unlock()
	state := workerState{missing: r.lastReady[w.ID] == restarts}
	for _, listed := range r.listed {
		if listed.GetId() == w.ID {
			state.missing = false
			state.shuttingDown = listed.GetRestarts() == restarts && listed.GetDraining() == bus.ShuttingDown
		} else if listed.GetModel() == w.Model && listed.GetDraining() == "" && canDecode(listed) {
			state.hasStandIn = true
		}
	}
	return state
}

// reset marks a worker as not ready, before a new process starts. It returns the worker's former entry in lastReady.
func (r *readiness) reset(id string) int32 {
	r.mu.Lock()
	defer r.mu.Unlock()
	former := r.lastReady[id]
	r.lastReady[id] = notReady
	return former
}

// restarter keeps worker processes running.
type restarter struct {
	gateway   *gateway.Gateway
	readiness *readiness
	log       *slog.Logger
	// lends is set if elastic prefill workers take streams, and resumes if a stream outlives its worker.
	lends, resumes bool
	// Workers are restarted until gatewayCtx ends, and are stopped when workersCtx ends, which is later.
	gatewayCtx, workersCtx context.Context
}

// keepRunning runs a worker, and restarts it whenever it ends. It returns nil at shutdown, and the worker's last error if it gives up.
// Before the gateway has ever been ready it gives up at once, since the cause is then most likely a wrong setting.
func (r restarter) keepRunning(w Worker, child supervisor.Child) error {
	r.readiness.reset(w.ID)
	backoff := minBackoff
	failedStarts := 0
	lastError := ""
	for restarts := 0; ; restarts++ {
		child.Args = w.Args(restarts, lastError)
		started := time.Now()
		err := r.runOnce(w, int32(restarts), child)
		select {
		case <-r.gateway.Ready():
		default:
			return err
		}
		select {
		case <-r.gatewayCtx.Done():
			return nil
		default:
		}
		failedStarts++
		becameReady := r.readiness.reset(w.ID) == int32(restarts)
		if becameReady {
			failedStarts = 0
			if time.Since(started) > stableTime {
				backoff = minBackoff
			}
		}
		if w.Role == roles.Decode {
			// Requests for the model wait for the restart, unless there will be none.
			r.gateway.Expect(w.Model, failedStarts < maxFailedStarts)
		}
		r.gateway.Forget(w.ID)
		if w.Partner != "" {
			r.gateway.Forget(w.Partner)
		}
		if failedStarts == maxFailedStarts {
			return fmt.Errorf("%w; it failed to start %d times in a row", err, failedStarts)
		}
		r.log.Error("restarting a worker", "after", backoff, "error", err)
		select {
		case <-time.After(backoff):
		case <-r.gatewayCtx.Done():
			return nil
		}
		backoff = min(2*backoff, maxBackoff)
		// The error quotes the process's output, and an argument cannot hold a NUL.
		lastError = strings.ReplaceAll(err.Error(), "\x00", "")
	}
}

// runOnce returns when a worker's process has ended. It kills the process if that is the quickest way to serve again.
func (r restarter) runOnce(w Worker, restarts int32, child supervisor.Child) error {
	ctx, stop := context.WithCancelCause(r.workersCtx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer stop(nil)
	watching.Go(func() {
		if reason := r.awaitReasonToKill(ctx, w, restarts); reason != "" {
			stop(fmt.Errorf("%s %s, and was %w", w.ID, reason, supervisor.ErrKill))
		}
	})
	err := supervisor.Run(ctx, child)
	if cause := context.Cause(ctx); errors.Is(cause, supervisor.ErrKill) {
		return cause
	}
	return err
}

// awaitReasonToKill returns words that follow the worker's id, or the empty string once ctx is done.
func (r restarter) awaitReasonToKill(ctx context.Context, w Worker, restarts int32) string {
	// A drain must be noticed soon, so the list is checked, and a missing worker counted, several times in each heartbeat.
	const checksInAHeartbeat = 10
	canDecode := func(other *batonv1.Worker) bool {
		return other.GetRole() == roles.Decode || r.lends && other.GetElastic()
	}
	for missed := 0; ; {
		select {
		case <-time.After(bus.Heartbeat / checksInAHeartbeat):
		case <-ctx.Done():
			return ""
		}
		state := r.readiness.stateOf(w, restarts, canDecode)
		isLast := w.Role == roles.Decode && !state.hasStandIn
		missed++
		if !state.missing {
			missed = 0
		}
		switch {
		case missed >= frozenHeartbeats*checksInAHeartbeat || isLast && missed >= checksInAHeartbeat:
			return "was frozen: it gave no sign of life"
		case isLast && state.shuttingDown && r.resumes && r.gatewayCtx.Err() == nil:
			// A drain would keep new requests waiting, and would move no stream. After the restart the streams resume.
			return "was told to stop while no other worker could take its requests"
		}
	}
}
