// Package gateway takes requests over gRPC, REST and OpenAI's API, and has the
// workers serve them. It needs no model files and no engine.
package gateway

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/test/bufconn"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/rpc"
	"github.com/baton/baton/services/telemetry"
)

const (
	// farewell is how long clients get to read the error that ends their streams at shutdown.
	farewell        = 2 * time.Second
	selfBufferBytes = 1 << 20
	selfWindowBytes = 64 << 10
)

// Gateway is idle until Serve.
type Gateway struct {
	config     Config
	fleet      *fleet.Fleet
	health     *health.Server
	ready      atomic.Bool
	firstReady chan struct{}
	markReady  func()
	readyTime  *prometheus.GaugeVec
}

// New returns a gateway that knows no worker yet.
func New(c Config) *Gateway {
	c.Patience = c.Patience.orDefault()
	g := &Gateway{config: c, health: health.NewServer(), firstReady: make(chan struct{}), readyTime: newReadyTime()}
	started := time.Now()
	g.markReady = sync.OnceFunc(func() {
		g.readyTime.WithLabelValues().Set(time.Since(started).Seconds())
		close(g.firstReady)
	})
	g.fleet = fleet.New(fleet.Config{Log: c.Log, Expected: c.Expected, Split: c.Split, Objectives: c.Objectives, Changed: g.judgeReadiness})
	g.judgeReadiness(nil)
	return g
}

func (g *Gateway) judgeReadiness(workers []*batonv1.Worker) {
	ready := len(workers) >= g.config.Workers &&
		slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return w.GetRole() == bus.Decode && w.GetDraining() == "" })
	g.ready.Store(ready)
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if ready {
		status = healthpb.HealthCheckResponse_SERVING
		defer g.markReady()
	}
	g.health.SetServingStatus("", status)
	g.health.SetServingStatus(batonv1.InferenceService_ServiceDesc.ServiceName, status)
}

// Ready is closed when the gateway is first ready.
func (g *Gateway) Ready() <-chan struct{} { return g.firstReady }

// Workers returns the workers' latest accounts, which must not be changed.
func (g *Gateway) Workers() []*batonv1.Worker { return g.fleet.Workers() }

// Forget drops a worker that is known to have ended, without waiting for its silence.
func (g *Gateway) Forget(id string) { g.fleet.Forget(id) }

// Serve works until ctx is done, and closes the listeners.
func (g *Gateway) Serve(ctx context.Context) error {
	c := g.config
	defer func() { _, _ = c.HTTP.Close(), c.GRPC.Close() }()
	b, err := bus.Connect(c.NATS, "gateway", c.Log)
	if err != nil {
		return err
	}
	defer b.Close()
	incarnation := rand.Text()
	if err := g.watch(b, incarnation); err != nil {
		return fmt.Errorf("subscribe to presence: %w", err)
	}
	workers := rpc.NewPool()
	defer workers.Close()

	// grpc-gateway streams only over a real connection.
	inMemory := bufconn.Listen(selfBufferBytes)
	self, err := grpc.NewClient("passthrough:///gateway",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		// A window that grew would buffer megabytes for each slow reader.
		grpc.WithStaticStreamWindowSize(selfWindowBytes), grpc.WithStaticConnWindowSize(selfBufferBytes),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return inMemory.DialContext(ctx) }))
	if err != nil {
		return err
	}
	defer func() { _ = self.Close() }()

	fallbacks, release := c.fallbacks()
	defer release()

	registry := g.newRegistry()
	group, ctx := errgroup.WithContext(ctx)
	r := relay.New(ctx, relay.Config{
		Observer: c.observer(registry), Fleet: g.fleet, Bus: b, Workers: workers, Keys: keys.NewRing(c.Keys, c.OpenLimits),
		Router: c.Router, Split: c.Split, Objectives: c.Objectives, DefaultClass: c.DefaultClass, Sharing: c.Sharing,
		Aliases: c.Aliases, Fallbacks: fallbacks, StallLimit: c.StallLimit, ColdStartLimit: c.ColdStartLimit, KeepAlive: c.KeepAlive,
	})
	rest, err := newREST(ctx, self, r)
	if err != nil {
		return err
	}
	grpcServer, httpServer := newGRPCServer(r, c.Patience, g.health), newHTTPServer(c, r, rest, telemetry.Handler(registry), g.ready.Load)
	serve := func(run func(net.Listener) error, listener net.Listener) {
		group.Go(func() error {
			if err := run(listener); err != nil && !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, grpc.ErrServerStopped) {
				return fmt.Errorf("serve on %s: %w", listener.Addr(), err)
			}
			return nil
		})
	}
	serve(httpServer.Serve, c.HTTP)
	serve(grpcServer.Serve, c.GRPC)
	serve(grpcServer.Serve, inMemory)

	g.beat(ctx, b, incarnation)
	g.health.Shutdown()
	stop(context.WithoutCancel(ctx), httpServer, grpcServer)
	return group.Wait()
}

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

// beat lasts until ctx is done. Silence counts only while heartbeats could arrive.
func (g *Gateway) beat(ctx context.Context, b *bus.Bus, incarnation string) {
	beats := time.NewTicker(bus.Heartbeat)
	defer beats.Stop()
	for {
		b.AnnounceGateway(incarnation)
		select {
		case <-ctx.Done():
			return
		case <-beats.C:
		}
		if b.Connected() {
			g.fleet.Beat()
		}
	}
}

func stop(ctx context.Context, httpServer *http.Server, grpcServer *grpc.Server) {
	ctx, cancel := context.WithTimeout(ctx, farewell)
	defer cancel()
	defer context.AfterFunc(ctx, grpcServer.Stop)()
	if httpServer.Shutdown(ctx) != nil {
		_ = httpServer.Close()
	}
	grpcServer.GracefulStop()
}
