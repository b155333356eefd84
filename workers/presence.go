package workers

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/workers/internal/notify"
)

// reportDelay keeps a presence message from competing for cores and sockets with the messages of the request that has caused it.
const reportDelay = 5 * time.Millisecond

// reportPause returns the least time between two presence messages, which gathers a burst of changes into one. Every gateway reads
// every worker's messages, so the pause grows with the fleet: up to 125 workers send at most 500 a second together.
// A gateway counts its own requests meanwhile.
func reportPause(workers int32) time.Duration {
	const shortest, forEachWorker, longest = 15 * time.Millisecond, 2 * time.Millisecond, 250 * time.Millisecond
	return min(max(shortest, time.Duration(workers)*forEachWorker), longest)
}

// reporter tells the gateways about the worker, and keeps the latest presence for pings and for the worker's own metrics.
type reporter struct {
	// changed asks for a presence message ahead of the next heartbeat, and snapshotWanted for one that lists the whole cache.
	changed, snapshotWanted notify.Signal
	// latest has no cache report. It is nil while the worker loads.
	latest atomic.Pointer[batonv1.Presence]
	rates  rateMeter
	// fleetSize is from the latest heartbeat of a gateway.
	fleetSize atomic.Int32
	// heardGateway is raised by each such heartbeat.
	heardGateway notify.Signal
}

func newReporter() *reporter {
	return &reporter{changed: notify.New(), snapshotWanted: notify.New(), heardGateway: notify.New()}
}

func (r *reporter) onGateway(heartbeat *batonv1.GatewayPresence) {
	r.fleetSize.Store(heartbeat.GetWorkers())
	r.heardGateway.Raise()
}

// announce publishes a presence at every heartbeat and change, until ctx is done.
// It runs apart from the engine's loop, so that a long engine call does not look like a dead worker.
func (r *reporter) announce(ctx context.Context, b *bus.Bus, presence func() *batonv1.Presence) {
	heartbeat := time.NewTicker(bus.Heartbeat)
	defer heartbeat.Stop()
	for ctx.Err() == nil {
		b.Announce(presence())
		time.Sleep(reportPause(r.fleetSize.Load()))
		select {
		case <-r.changed:
			time.Sleep(reportDelay)
		case <-heartbeat.C:
		case <-ctx.Done():
		}
	}
}

// presence builds a message of at most maxBytes. Changes to the cache that do not fit follow in the next messages.
// drainReason is nil unless the worker is draining.
func (r *reporter) presence(fixed *batonv1.Worker, b backend, drainReason error, maxBytes int) *batonv1.Presence {
	const hintBytes, envelopeBytes, maxHints = 8, 64, 8192
	services := b.services()
	self := proto.CloneOf(fixed)
	work := b.report(self)
	self.Gpus, _ = services.gpus.State()
	if drainReason != nil {
		self.Draining = drainReason.Error()
	}
	self.Counters.GeneratedTokens = work.GetTotals().GetGeneratedTokens()
	self.Rates = r.rates.update(time.Now(), self, max(len(self.GetGpus()), services.gpuCount))

	presence := &batonv1.Presence{Worker: self, Work: work}
	// The least urgent pending prompts are left out, so that an eighth of the message remains for the cache.
	for len(work.GetPending()) > 0 && proto.Size(presence) > maxBytes*7/8 {
		work.Pending = work.GetPending()[:len(work.GetPending())/2]
	}
	r.latest.Store(&batonv1.Presence{Worker: self, Work: work})

	select {
	case <-r.snapshotWanted:
		services.store.Snapshot()
	default:
	}
	cache, more := services.store.Report(min(maxHints, (maxBytes-proto.Size(presence)-envelopeBytes)/hintBytes))
	presence.Cache = cache
	if more {
		r.changed.Raise()
	}
	return presence
}
