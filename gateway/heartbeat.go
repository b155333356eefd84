package gateway

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"time"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
)

// heartbeat keeps the gateway's picture of the fleet current. It feeds in what NATS brings, and pings the workers about which NATS says
// nothing, so that the known workers go on serving while the broker is down.
type heartbeat struct {
	nats         *bus.Bus
	workers      relay.Workers
	registry     *fleet.Registry
	reservations *fleet.Reservations
	autoscaler   *fleet.Autoscaler
	// incarnation names this gateway to its peers.
	incarnation string
}

func newHeartbeat(g *Gateway, nats *bus.Bus, workers relay.Workers) *heartbeat {
	return &heartbeat{
		nats: nats, workers: workers, incarnation: rand.Text(),
		registry: g.registry, reservations: g.reservations, autoscaler: g.autoscaler,
	}
}

// subscribe listens to the other gateways and to the workers, until the connection to NATS is closed.
func (h *heartbeat) subscribe() error {
	return errors.Join(h.nats.WatchGateways(h.onGateway), h.nats.WatchPresence(h.onPresence))
}

func (h *heartbeat) onGateway(peer *batonv1.GatewayPresence) {
	if peer.GetIncarnation() != h.incarnation {
		h.reservations.SeePeer(peer.GetIncarnation())
	}
}

func (h *heartbeat) onPresence(presence *batonv1.Presence) {
	askSnapshot := h.registry.Update(presence)
	if askSnapshot {
		h.nats.AskSnapshot(presence.GetWorker().GetIncarnation())
	}
}

// run beats until ctx is done.
func (h *heartbeat) run(ctx context.Context) {
	ticker := time.NewTicker(bus.Heartbeat)
	defer ticker.Stop()
	var pings sync.WaitGroup
	defer pings.Wait()
	for {
		h.nats.AnnounceGateway(&batonv1.GatewayPresence{Incarnation: h.incarnation, Workers: int32(len(h.registry.Workers()))})
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		for _, w := range h.registry.Tick() {
			pings.Go(func() { h.ping(ctx, w) })
		}
		h.reservations.Tick()
		h.autoscaler.Tick(time.Now())
	}
}

func (h *heartbeat) ping(ctx context.Context, w *batonv1.Worker) {
	limited, cancel := context.WithTimeout(ctx, bus.Heartbeat)
	defer cancel()
	presence, err := h.workers.Ping(limited, w)
	switch {
	case err == nil:
		h.registry.Pinged(w.GetIncarnation(), presence)
	case ctx.Err() == nil:
		h.registry.Suspect(w.GetIncarnation(), err)
	}
}
