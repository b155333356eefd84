package gateway

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/rpc"
)

func (g *Gateway) watch(b *bus.Bus, incarnation string) error {
	return errors.Join(b.WatchGateways(func(other string) {
		if other != incarnation {
			g.fleet.SeeRival(other)
		}
	}), b.WatchPresence(func(presence *batonv1.Presence) {
		if g.fleet.See(presence) {
			b.AskSnapshot(presence.GetWorker().GetIncarnation())
		}
	}))
}

// beat lasts until ctx is done. It pings new and suspect workers, and those that NATS tells nothing of, so the fleet outlasts a broker.
func (g *Gateway) beat(ctx context.Context, b *bus.Bus, workers *rpc.Pool, incarnation string) {
	beats := time.NewTicker(bus.Heartbeat)
	defer beats.Stop()
	var pinging sync.WaitGroup
	defer pinging.Wait()
	for {
		b.AnnounceGateway(incarnation)
		select {
		case <-ctx.Done():
			return
		case <-beats.C:
		}
		for _, w := range g.fleet.Beat() {
			pinging.Go(func() {
				ctx, cancel := context.WithTimeout(ctx, bus.Heartbeat)
				defer cancel()
				if presence, err := workers.Ping(ctx, relay.Peer(w)); err == nil {
					g.fleet.Reached(w.GetIncarnation(), presence)
				} else if !errors.Is(ctx.Err(), context.Canceled) {
					g.fleet.Suspect(w.GetIncarnation(), err)
				}
			})
		}
	}
}
