package workers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

const (
	drainPoll = 20 * time.Millisecond
	// linger lets the workers that take over this one's streams begin to fetch their blocks.
	linger = time.Second

	// By default an engine call has hung after hangFactor times the longest that is predicted, or leastHangLimit.
	hangFactor     = 10
	leastHangLimit = 30 * time.Second
	hangTicks      = 10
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

// awaitHang returns an error once one engine call has taken too long, or nil when ctx is done.
// It counts ticks and not time, so that a pause of the whole process is no hang.
func (p *parts) awaitHang(ctx context.Context, c Config, self *batonv1.Worker) error {
	limit := func() time.Duration {
		known := &batonv1.Worker{Capacity: self.GetCapacity(), Costs: p.Engine.Costs()}
		return cmp.Or(c.HangLimit, max(leastHangLimit, policy.Duration(hangFactor*policy.LongestCall(known, int(self.GetCapacity().GetContextTokens())))))
	}
	var watched, spent = int64(0), time.Duration(0)
	for {
		allowed := limit()
		pause := min(time.Second, allowed/hangTicks)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pause):
		}
		if call := p.Engine.Call(); call == 0 || call != watched {
			watched, spent = call, 0
		} else if spent += pause; spent >= allowed {
			return fmt.Errorf("an engine call has hung for %s; check the device, or raise --hang-timeout", allowed.Round(time.Millisecond))
		}
	}
}
