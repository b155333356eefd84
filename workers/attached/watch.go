package attached

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/workers/engine/remote"
)

const (
	// A check can run the model, so checks are rarer than readings.
	checkPause = 3 * time.Second
	// recheckPause lies between a failed check and the one that decides.
	recheckPause = 250 * time.Millisecond
)

// Watch reads the server's load, and returns an error once it has failed two checks in a row, or nil when ctx is done.
func (w *Worker) Watch(ctx context.Context, limit time.Duration) error {
	var reading sync.WaitGroup
	defer reading.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	reading.Go(func() { w.read(ctx) })
	check := func() error {
		ctx, cancel := context.WithTimeoutCause(ctx, limit/2, fmt.Errorf("it did not answer within %s", limit))
		defer cancel()
		return w.server.Check(ctx)
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-w.doubt:
		case <-time.After(checkPause):
		}
		if check() == nil {
			continue
		}
		time.Sleep(recheckPause)
		if err := check(); err != nil && ctx.Err() == nil {
			// It may come back with other weights and an empty cache, so this process does not wait for it.
			return fmt.Errorf("the server is not healthy: %w; read its log, and start this worker again", err)
		}
	}
}

func (w *Worker) read(ctx context.Context) {
	for warned := false; ctx.Err() == nil; {
		reading, err := w.server.Read(ctx)
		if err != nil {
			reading = new(batonv1.EngineServer)
		}
		if err != nil && !warned && ctx.Err() == nil {
			w.config.Log.Warn("the server's load cannot be read, so only this worker's own count is used", "error", err)
		}
		warned = err != nil
		w.reading.Store(reading)
		select {
		case <-ctx.Done():
		case <-time.After(bus.Heartbeat):
		}
	}
}

// suspect has the server checked at once, if it failed without a word.
func (w *Worker) suspect(err error) {
	if failure, ok := errors.AsType[*remote.Error](err); ok && failure.Status == 0 {
		select {
		case w.doubt <- struct{}{}:
		default:
		}
	}
}
