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
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/telemetry"
)

const (
	// farewell is how long clients get to read the error that ends their streams at shutdown.
	farewell        = 2 * time.Second
	drainPoll       = 20 * time.Millisecond
	selfBufferBytes = 1 << 20
	selfWindowBytes = 64 << 10
)

// Gateway is idle until Serve.
type Gateway struct {
	config          Config
	fleet           *fleet.Fleet
	health          *health.Server
	ready, draining atomic.Bool
	firstReady      chan struct{}
	markReady       func()
	readyTime       *prometheus.GaugeVec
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
	if g.config.Changed != nil {
		g.config.Changed(workers)
	}
	ready := len(workers) >= g.config.Workers &&
		slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return w.GetRole() == roles.Decode && w.GetDraining() == "" })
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

// Expect says whether a decode worker of a model is about to be started, so that requests wait for it.
func (g *Gateway) Expect(model string, coming bool) { g.fleet.Expect(model, coming) }

// Serve works until wanted is done and it has drained, and closes the listeners.
func (g *Gateway) Serve(wanted context.Context) error {
	ctx, end := context.WithCancel(context.WithoutCancel(wanted))
	defer end()
	c := g.config
	defer func() { _, _ = c.HTTP.Close(), c.GRPC.Close() }()
	b, err := bus.Connect(c.NATS, "gateway", c.Members, c.Log)
	if err != nil {
		return err
	}
	defer b.Close()
	incarnation := rand.Text()
	if err := g.watch(b, incarnation); err != nil {
		return fmt.Errorf("subscribe to presence: %w", err)
	}
	workers := rpc.NewPool(c.Members)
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
		Aliases: c.Aliases, Fallbacks: fallbacks, StallLimit: c.StallLimit, ColdStartLimit: c.ColdStartLimit, KeepAlive: c.KeepAlive, Migrations: c.Migrations,
	})
	rest, err := newREST(ctx, self, r)
	if err != nil {
		return err
	}
	grpcServer, httpServer := newGRPCServer(r, c.Patience, g.health), newHTTPServer(c, r, rest, telemetry.Handler(registry), func() bool { return g.ready.Load() && !g.draining.Load() })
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

	group.Go(func() error {
		defer end()
		select {
		case <-wanted.Done():
		case <-ctx.Done():
		}
		g.drain(ctx, r)
		return nil
	})

	g.beat(ctx, b, workers, incarnation)
	stop(context.WithoutCancel(ctx), httpServer, grpcServer)
	return group.Wait()
}

// drain takes no new requests, and returns once the others have ended or the limit has passed.
func (g *Gateway) drain(serving context.Context, r *relay.Relay) {
	g.draining.Store(true)
	g.health.Shutdown()
	ctx, cancel := context.WithTimeout(serving, g.config.DrainLimit)
	defer cancel()
	if left := r.Drain(); left > 0 && ctx.Err() == nil {
		g.config.Log.Warn("finishing the requests in flight; a second signal stops at once", "requests", left, "limit", g.config.DrainLimit)
	}
	for r.Drain() > 0 && ctx.Err() == nil {
		time.Sleep(drainPoll)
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
