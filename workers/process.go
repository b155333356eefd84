package workers

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/workers/internal/chat"
	"github.com/baton/baton/workers/internal/notify"
	"github.com/baton/baton/workers/internal/runqueue"
	"github.com/baton/baton/workers/internal/session"
)

const (
	drainPoll = 20 * time.Millisecond
	// drainLinger gives the workers that take over this one's streams time to start fetching their blocks.
	drainLinger = time.Second
)

// process is a worker's life: it loads its backend, serves, drains, and says goodbye.
type process struct {
	config Config
	// self has the parts of the worker's presence that never change.
	self    *batonv1.Worker
	started time.Time
	// backend is nil until it has been opened, and kv is its KVService once that is registered.
	backend  backend
	kv       batonv1.KVServiceServer
	bus      *bus.Bus
	peers    *rpc.Pool
	reporter *reporter
	signals  runqueue.Signals
	// beginDraining makes signals.Draining done.
	beginDraining context.CancelCauseFunc
	// working is done when the worker stops for good: after the drain, or at a fault.
	working     context.Context
	stopWorking context.CancelFunc
	stopMetrics func()
}

// run works until ctx is done and the workers have drained. There are two workers if they share a device, and otherwise one.
// open gives each process its backend, and returns their loop, which ends once all have stopped working.
func run(ctx context.Context, configs []Config, open func([]*process) (loop func(), err error)) error {
	var all []*process
	for _, c := range configs {
		p := newProcess(ctx, c)
		defer p.close()
		all = append(all, p)
	}
	for _, p := range all {
		if err := p.join(); err != nil {
			return err
		}
	}
	loop, err := load(ctx, all, open)
	if err != nil {
		return err
	}

	stopping, stopAll := context.WithCancel(ctx)
	defer stopAll()
	// The watchers go on until the loop has returned, since its last engine call can hang too.
	looping, loopEnded := context.WithCancel(context.WithoutCancel(ctx))
	var running errgroup.Group
	for _, p := range all {
		context.AfterFunc(p.working, stopAll)
		p.serve(stopping, looping, &running)
	}
	loop()
	loopEnded()
	return running.Wait()
}

// load calls open, and meanwhile tells the gateways that the workers are on their way.
func load(ctx context.Context, all []*process, open func([]*process) (func(), error)) (loop func(), err error) {
	var announcing sync.WaitGroup
	loading, loaded := context.WithCancel(ctx)
	for _, p := range all {
		// A worker that takes the model's name from its server does not know it yet.
		if p.config.Model != "" {
			presence := &batonv1.Presence{Worker: proto.CloneOf(p.self), Loading: true}
			announcing.Go(func() { p.reporter.announce(loading, p.bus, func() *batonv1.Presence { return presence }) })
		}
	}
	loop, err = open(all)
	loaded()
	announcing.Wait()
	if err != nil {
		for _, p := range all {
			p.announceLeaving()
		}
	}
	return loop, err
}

// newProcess returns a process that the caller must close.
func newProcess(ctx context.Context, c Config) *process {
	p := &process{config: c, self: identify(c), started: time.Now(), peers: rpc.NewBulkPool(c.Members), reporter: newReporter()}
	p.stopMetrics = serveMetrics(ctx, c, p.reporter)
	p.working, p.stopWorking = context.WithCancel(context.WithoutCancel(ctx))
	p.signals = runqueue.Signals{Wake: notify.New(), LoadChanged: p.reporter.changed.Raise}
	p.signals.Draining, p.beginDraining = context.WithCancelCause(context.WithoutCancel(ctx))
	return p
}

// join connects the process to NATS.
func (p *process) join() (err error) {
	p.bus, err = bus.Connect(p.config.NATS, p.self.GetId(), p.config.Members, p.config.Log)
	if err != nil {
		return err
	}
	if err := p.bus.OnRollCall(p.self.GetIncarnation(), p.reporter.changed.Raise, p.reporter.snapshotWanted.Raise); err != nil {
		return fmt.Errorf("subscribe to roll calls: %w", err)
	}
	if err := p.bus.WatchGateways(p.reporter.onGateway); err != nil {
		return fmt.Errorf("subscribe to the gateways' heartbeats: %w", err)
	}
	return nil
}

func (p *process) close() {
	p.stopWorking()
	if p.backend != nil {
		p.backend.close()
	}
	if p.bus != nil {
		p.bus.Close()
	}
	p.stopMetrics()
	p.peers.Close()
	_ = p.config.Listener.Close()
}

func (p *process) asPartner() *kvtransfer.Partner {
	return &kvtransfer.Partner{Incarnation: p.self.GetIncarnation(), Service: p.kv}
}

func identify(c Config) *batonv1.Worker {
	incarnation := strings.ToLower(rand.Text())
	self := &batonv1.Worker{
		Id:          cmp.Or(c.ID, c.Role+"-"+incarnation[:6]),
		Role:        c.Role,
		Pid:         int32(os.Getpid()),
		Incarnation: incarnation,
		Address:     cmp.Or(c.Advertise, c.Listener.Addr().String()),
		Model:       c.Model,
		Resumes:     true,
		Restarts:    int32(c.Restarts),
		LastError:   strings.ToValidUTF8(c.LastError, "?"),
	}
	if c.Metrics != nil {
		self.MetricsAddress = c.Metrics.Addr().String()
	}
	return self
}

// serve starts, in running, everything that goes on beside the backend's loop. The worker drains when ctx is done.
// looping is done once that loop has returned.
func (p *process) serve(ctx, looping context.Context, running *errgroup.Group) {
	c := p.config
	b := p.backend
	b.describe(p.self)
	p.self.ReadySeconds = time.Since(p.started).Seconds()
	server := rpc.NewServer(c.Members, c.Tracer)
	busy, err := p.register(server)
	if err != nil {
		p.stopWorking()
		running.Go(func() error { return err })
		return
	}
	running.Go(func() error {
		p.logWhenJoined()
		return nil
	})
	running.Go(func() error {
		defer server.Stop()
		p.reporter.announce(p.working, p.bus, func() *batonv1.Presence {
			return p.reporter.presence(p.self, b, context.Cause(p.signals.Draining), p.bus.MaxBytes())
		})
		p.announceLeaving()
		return nil
	})
	running.Go(func() error {
		if err := server.Serve(c.Listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			p.stopWorking()
			return fmt.Errorf("serve on %s: %w", c.Listener.Addr(), err)
		}
		return nil
	})
	running.Go(func() error {
		defer p.stopWorking()
		select {
		case <-ctx.Done():
			p.drain(server, busy)
		case <-p.working.Done():
		}
		return nil
	})
	running.Go(func() error {
		p.watchGPUs(looping, b.services().gpus)
		return nil
	})
	running.Go(func() error {
		err := b.watch(looping)
		p.stopWorking()
		if err != nil && c.Hung != nil {
			c.Hung(err)
		}
		return err
	})
}

// logWhenJoined says that the worker serves only once it has heard a gateway, which proves its NATS address and its cluster secret.
func (p *process) logWhenJoined() {
	capacity := p.self.GetCapacity()
	log := p.config.Log.With(
		"id", p.self.GetId(), "model", p.self.GetModel(), "address", p.self.GetAddress(), "placement", p.self.GetPlacement(),
		"context", capacity.GetContextTokens(), "kv_tokens", capacity.GetKvTokens(), "kv_type", p.self.GetFingerprint().GetKvType(),
		"slots", capacity.GetSlots(), "batch", capacity.GetBatchTokens(), "metrics", p.self.GetMetricsAddress())
	patience := time.After(2 * bus.Heartbeat)
	for {
		select {
		case <-p.reporter.heardGateway:
			log.Info("warm and serving")
			return
		case <-patience:
			log.Warn("warm, but no gateway is heard; start one, or check --nats and the cluster secret")
		case <-p.working.Done():
			return
		}
	}
}

// register offers the services of the phases that the worker runs. busy reports whether any of their requests is unfinished.
func (p *process) register(server *grpc.Server) (busy func() bool, err error) {
	services := p.backend.services()
	incarnation := p.self.GetIncarnation()
	decode := &session.DecodeService{
		Backend:       p.backend,
		Incarnation:   incarnation,
		ContextTokens: int(p.self.GetCapacity().GetContextTokens()),
		Draining:      p.signals.Draining,
		Wake:          p.signals.Wake,
	}
	leases := session.NewLeases(p.working, session.LeaseConfig{
		Backend:    p.backend,
		Self:       p.self,
		TimeToLive: cmp.Or(p.config.LeaseTime, defaultLeaseTime),
		External:   services.external,
		Tracer:     p.config.Tracer,
	})
	p.kv = leases.Serving(services.kv)
	batonv1.RegisterPeerServiceServer(server, peerService{
		incarnation: incarnation, reporter: p.reporter, peers: p.peers, store: services.store, model: p.self.GetFingerprint(),
	})
	batonv1.RegisterTokenizerServiceServer(server, chat.NewBounded(services.tokenizer))
	batonv1.RegisterKVServiceServer(server, p.kv)
	if p.config.decodes() {
		batonv1.RegisterDecodeServiceServer(server, decode)
	}
	if p.config.takesJobs() {
		if err := p.bus.ServeJobs(incarnation, leases); err != nil {
			return nil, fmt.Errorf("subscribe to jobs: %w", err)
		}
	}
	return func() bool { return decode.Busy() || leases.Busy() }, nil
}

// drain takes no new work. It returns once the rest has finished or migrated, or the limit has passed.
func (p *process) drain(server *grpc.Server, busy func() bool) {
	limit := p.config.DrainLimit
	if limit <= 0 {
		return
	}
	ctx, cancel := context.WithTimeout(p.working, limit)
	defer cancel()
	p.beginDraining(errors.New(bus.ShuttingDown))
	p.signals.LoadChanged()
	var lastBusy time.Time
	for ; ctx.Err() == nil; time.Sleep(drainPoll) {
		if busy() {
			if lastBusy.IsZero() {
				p.config.Log.Info("draining; a second signal stops the worker at once", "limit", limit)
			}
			lastBusy = time.Now()
		} else if time.Since(lastBusy) > drainLinger {
			break
		}
	}
	// GracefulStop waits for blocks that are still being fetched, but not beyond the limit.
	cancelStop := context.AfterFunc(ctx, server.Stop)
	defer cancelStop()
	server.GracefulStop()
}

// watchGPUs passes on each reading until ctx is done, and drains the worker if a GPU has a fault.
func (p *process) watchGPUs(ctx context.Context, gpus *gpu.Monitor) {
	var faulted sync.Once
	gpus.Run(ctx, func() {
		if _, fault := gpus.State(); fault != "" {
			faulted.Do(func() {
				p.config.Log.Error("draining: no new work is taken; reset or replace the GPU, and restart this worker", "reason", fault)
				p.beginDraining(errors.New(fault))
			})
		}
		p.signals.LoadChanged()
	})
}

func (p *process) announceLeaving() { p.bus.Announce(&batonv1.Presence{Worker: p.self, Leaving: true}) }
