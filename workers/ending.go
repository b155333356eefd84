package workers

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
)

const (
	drainPoll = 20 * time.Millisecond
	// linger lets the workers that take over this one's streams begin to fetch their blocks.
	linger = time.Second
)

// drain takes no new work, and returns once the rest has finished or moved, or the limit has passed.
func (p *parts) drain(ctx context.Context, c Config, worker role, server *grpc.Server) {
	if c.DrainLimit <= 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, c.DrainLimit)
	defer cancel()
	p.beginDraining(errors.New("it is shutting down"))
	p.Changed()
	for lastBusy := (time.Time{}); ctx.Err() == nil; time.Sleep(drainPoll) {
		if worker.Busy() {
			if lastBusy.IsZero() {
				c.Log.Info("draining; a second signal stops the worker at once", "limit", c.DrainLimit)
			}
			lastBusy = time.Now()
		} else if time.Since(lastBusy) > linger {
			break
		}
	}
	// This also waits for blocks that are still on their way.
	defer context.AfterFunc(ctx, server.Stop)()
	server.GracefulStop()
}
