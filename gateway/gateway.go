// Package gateway takes requests over gRPC, REST, and OpenAI's and Anthropic's APIs, and has the workers serve them. It needs no model
// files and no engine.
//
// This package starts the servers and connects the parts under internal/. The front ends (grpc.go, rest.go, internal/openai,
// internal/responses and internal/anthropic) translate each request into the types of internal/api, once it has passed
// guard.go. Package internal/relay serves it, and its serve.go is the place to start reading.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/baton/baton/gateway/internal/admission"
	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/observe"
	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/telemetry"
)

const (
	// shutdownGrace is how long clients get to read the error that ends their streams at shutdown.
	shutdownGrace = 2 * time.Second
	drainPoll     = 20 * time.Millisecond
)

// Gateway is idle until Serve.
type Gateway struct {
	config       Config
	registry     *fleet.Registry
	reservations *fleet.Reservations
	autoscaler   *fleet.Autoscaler
	metrics      *prometheus.Registry
	// observer is nil if telemetry is off.
	observer  *observe.Observer
	ring      *keys.Ring
	admission *admission.Controller

	health          *health.Server
	ready, draining atomic.Bool
	// markReady closes firstReady and sets readyTime, the first time that it is called.
	markReady  func()
	firstReady chan struct{}
	readyTime  *prometheus.GaugeVec
}

// New returns a gateway that knows no worker yet.
func New(c Config) *Gateway {
	c.Timeouts = c.Timeouts.orDefault()
	g := &Gateway{config: c, health: health.NewServer(), firstReady: make(chan struct{}), readyTime: newReadyTime()}
	g.metrics = telemetry.NewRegistry()
	g.observer = c.observer(g.metrics)
	g.ring = keys.NewRing(c.Keys, c.OpenLimits)
	g.admission = admission.NewController(cmp.Or(c.RequestMemory, admission.DefaultMemory))
	started := time.Now()
	g.markReady = sync.OnceFunc(func() {
		g.readyTime.WithLabelValues().Set(time.Since(started).Seconds())
		close(g.firstReady)
	})
	g.registry = fleet.NewRegistry(c.Log, c.Expected, g.updateReadiness)
	g.registry.Lends = c.Roles.Lends(c.Router, c.Split)
	g.registry.Restarts = c.Restarts
	g.registry.Observer = g.observer.Fleet()
	g.reservations = fleet.NewReservations(g.registry)
	g.autoscaler = fleet.NewAutoscaler(g.registry, c.Split, c.Objectives)
	g.metrics.MustRegister(replicaCollector{g.autoscaler}, telemetry.Workers(g.registry.Workers), g.readyTime)
	g.updateReadiness(nil)
	return g
}

func (g *Gateway) updateReadiness(workers []*batonv1.Worker) {
	if g.config.Changed != nil {
		g.config.Changed(workers)
	}
	for _, w := range workers {
		g.observer.Expect(w.GetModel())
	}
	hasDecoder := slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return g.registry.CanDecode(w) && w.GetDraining() == "" })
	ready := hasDecoder && len(workers) >= g.config.Workers
	g.ready.Store(ready)
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if ready {
		status = healthpb.HealthCheckResponse_SERVING
		defer g.markReady()
	}
	g.health.SetServingStatus("", status)
	g.health.SetServingStatus(batonv1.InferenceService_ServiceDesc.ServiceName, status)
}

func (g *Gateway) takesRequests() bool { return g.ready.Load() && !g.draining.Load() }

// Ready is closed when the gateway is first ready.
func (g *Gateway) Ready() <-chan struct{} { return g.firstReady }

// Workers returns the latest description of every warm worker. The descriptions must not be changed.
func (g *Gateway) Workers() []*batonv1.Worker { return g.registry.Workers() }

// Forget drops a worker whose process is known to have ended, without waiting for it to fall silent.
func (g *Gateway) Forget(id string) { g.registry.Forget(id) }

// Expect says whether a decode worker of a model is about to be started, so that requests wait for it.
func (g *Gateway) Expect(model string, coming bool) { g.registry.Expect(model, coming) }

// SetKeys replaces the keys of a gateway that was started with some. A key that stays keeps what it has used of its limits, and
// the requests of a key that is gone are ended. It returns how many keys are new, and how many are gone.
func (g *Gateway) SetKeys(all []Key) (added, revoked int, err error) {
	if g.ring.IsOpen() || len(all) == 0 {
		return 0, 0, errors.New("only a restart can give keys to a gateway without any, or take all of them away")
	}
	added, revoked = g.ring.Replace(all)
	return added, revoked, nil
}

// Serve serves until stopping is done and the requests in flight have drained. It closes the listeners.
func (g *Gateway) Serve(stopping context.Context) error {
	// Requests go on during the drain, so their context outlasts stopping.
	ctx, stopServing := context.WithCancel(context.WithoutCancel(stopping))
	defer stopServing()
	c := g.config
	defer func() { _ = c.HTTP.Close() }()
	defer func() { _ = c.GRPC.Close() }()

	nats, err := c.connect()
	if err != nil {
		return err
	}
	defer nats.Close()
	pool := rpc.NewPool(c.Members)
	defer pool.Close()
	workers := relay.GRPCWorkers{Pool: pool}
	beats := newHeartbeat(g, nats, workers)
	if err := beats.subscribe(); err != nil {
		return fmt.Errorf("subscribe to presence: %w", err)
	}
	fallbacks, closeEndpoints := c.fallbacks()
	defer closeEndpoints()

	group, ctx := errgroup.WithContext(ctx)
	r := g.newRelay(ctx, workers, nats, fallbacks)
	rest, err := newREST(ctx, r)
	if err != nil {
		return err
	}
	defer rest.close()
	guard := guard{ring: g.ring, admission: g.admission, backend: r, timeouts: c.Timeouts}
	httpServer := newHTTPServer(c, guard, rest, metricsHandler(g.metrics, g.ring), g.takesRequests)
	grpcServer := newGRPCServer(guard, rest.callers, g.health)
	grpcServer.RegisterService(guardedInference(guard),
		inference{relay: r, registry: g.registry, autoscaler: g.autoscaler, timeouts: c.Timeouts})
	batonv1.RegisterOperatorServiceServer(grpcServer,
		operator{relay: r, ring: g.ring, started: time.Now(), observer: g.observer, writeLimit: c.Timeouts.Write})

	group.Go(func() error { return serve(httpServer.Serve, c.HTTP) })
	group.Go(func() error { return serve(grpcServer.Serve, c.GRPC) })
	group.Go(func() error { return serve(grpcServer.Serve, rest.listener) })
	group.Go(func() error {
		defer stopServing()
		select {
		case <-stopping.Done():
		case <-ctx.Done():
		}
		g.drain(ctx)
		return nil
	})

	beats.run(ctx)
	shutDown(context.WithoutCancel(ctx), httpServer, grpcServer)
	r.Wait()
	return group.Wait()
}

func (g *Gateway) newRelay(serving context.Context, workers relay.Workers, jobs relay.Jobs, fallbacks []relay.Fallback) *relay.Relay {
	c := g.config
	return relay.New(serving, relay.Config{
		Catalog:       relay.NewCatalog(g.registry, c.Aliases, fallbacks),
		Admission:     g.admission,
		Registry:      g.registry,
		Reservations:  g.reservations,
		Workers:       workers,
		Jobs:          jobs,
		Observer:      g.observer,
		Router:        c.Router,
		Split:         c.Split,
		Sharing:       c.Sharing,
		ModelSampling: c.ModelSampling,
		Objectives:    c.Objectives,
		DefaultClass:  c.DefaultClass,
		Retry:         retry.Limits{Migrations: c.Migrations, ColdStart: c.ColdStartLimit},
		StallLimit:    c.StallLimit,
		KeepAlive:     c.KeepAlive,

		PrefillNextTurn: c.PrefillNextTurn,
	})
}

// drain refuses new requests, and returns once the requests in flight have ended or the drain limit has passed.
func (g *Gateway) drain(serving context.Context) {
	g.draining.Store(true)
	g.health.Shutdown()
	ctx, cancel := context.WithTimeout(serving, g.config.DrainLimit)
	defer cancel()
	inFlight := g.admission.Drain()
	if inFlight > 0 && ctx.Err() == nil {
		g.config.Log.Warn("finishing the requests in flight; a second signal stops at once", "requests", inFlight, "limit", g.config.DrainLimit)
	}
	for g.admission.Drain() > 0 && ctx.Err() == nil {
		time.Sleep(drainPoll)
	}
}

// serve runs a server on a listener. It returns nil if the server was shut down.
func serve(run func(net.Listener) error, listener net.Listener) error {
	err := run(listener)
	if err == nil || errors.Is(err, http.ErrServerClosed) || errors.Is(err, grpc.ErrServerStopped) {
		return nil
	}
	return fmt.Errorf("serve on %s: %w", listener.Addr(), err)
}

func shutDown(ctx context.Context, httpServer *http.Server, grpcServer *grpc.Server) {
	ctx, cancel := context.WithTimeout(ctx, shutdownGrace)
	defer cancel()
	defer context.AfterFunc(ctx, grpcServer.Stop)()
	if err := httpServer.Shutdown(ctx); err != nil {
		_ = httpServer.Close()
	}
	grpcServer.GracefulStop()
}
