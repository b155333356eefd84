package external

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/workers/internal/external/engineclient"
	"github.com/baton/baton/workers/internal/notify"
)

const (
	// checkInterval is longer than the interval of load readings, because a health check can run the model.
	checkInterval = 3 * time.Second
	// recheckDelay lies between a failed check and the one that decides.
	recheckDelay = 250 * time.Millisecond
)

// Health watches a server: whether it still works, and how loaded it is.
type Health struct {
	server *engineclient.Server
	log    *slog.Logger
	latest atomic.Pointer[batonv1.EngineServer]
	// checkNow asks for a check ahead of time.
	checkNow notify.Signal
}

func newHealth(server *engineclient.Server, log *slog.Logger) *Health {
	h := &Health{server: server, log: log, checkNow: notify.New()}
	h.latest.Store(new(batonv1.EngineServer))
	return h
}

// Watch returns an error once the server has failed two checks in a row, or nil when ctx is done.
// limit is how long the two checks may take together.
func (h *Health) Watch(ctx context.Context, limit time.Duration) error {
	var reading sync.WaitGroup
	defer reading.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	reading.Go(func() { h.readLoad(ctx) })
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-h.checkNow:
		case <-time.After(checkInterval):
		}
		if h.check(ctx, limit) == nil {
			continue
		}
		time.Sleep(recheckDelay)
		if err := h.check(ctx, limit); err != nil && ctx.Err() == nil {
			// The server may come back with other weights and an empty cache, so this process does not wait for it.
			return fmt.Errorf("the server is not healthy: %w; read its log, and start this worker again", err)
		}
	}
}

func (h *Health) check(ctx context.Context, limit time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit/2, fmt.Errorf("it did not answer within %s", limit))
	defer cancel()
	return h.server.CheckHealth(ctx)
}

// readLoad reads the server's metrics at every heartbeat, and warns at the first of each run of failures.
func (h *Health) readLoad(ctx context.Context) {
	failing := false
	for ctx.Err() == nil {
		reading, err := h.server.ReadLoad(ctx)
		if err != nil {
			reading = new(batonv1.EngineServer)
		}
		if err != nil && !failing && ctx.Err() == nil {
			h.log.Warn("the server's load cannot be read, so only this worker's own count is used", "error", err)
		}
		failing = err != nil
		h.latest.Store(reading)
		select {
		case <-ctx.Done():
		case <-time.After(bus.Heartbeat):
		}
	}
}

// reading returns a copy of the latest load reading, which is empty if there is none.
func (h *Health) reading() *batonv1.EngineServer { return proto.CloneOf(h.latest.Load()) }

// checkAfter has the server checked at once if a request to it failed without an HTTP status, as it does when the server has died.
func (h *Health) checkAfter(err error) {
	if failure, ok := errors.AsType[*engineclient.Error](err); ok && failure.Status == 0 {
		h.checkNow.Raise()
	}
}
