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

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/host/gpu"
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
	self     *batonv1.Worker
	bus      *bus.Bus
	peers    *rpc.Pool
	reporter *reporter
	signals  runqueue.Signals
	// beginDraining makes signals.Draining done.
	beginDraining context.CancelCauseFunc
	// working is done when the worker stops for good: after the drain, or at a fault.
	working     context.Context
	stopWorking context.CancelFunc
}

// run works until ctx is done and the worker has drained.
func run(ctx context.Context, c Config, open func(*process) (backend, error)) error {
	defer func() { _ = c.Listener.Close() }()
	started := time.Now()
	p := &process{config: c, self: identify(c), peers: rpc.NewBulkPool(c.Members), reporter: newReporter()}
	defer p.peers.Close()
	stopMetrics := serveMetrics(ctx, c, p.reporter)
	defer stopMetrics()
	p.working, p.stopWorking = context.WithCancel(context.WithoutCancel(ctx))
	defer p.stopWorking()
	p.signals = runqueue.Signals{Wake: notify.New(), LoadChanged: p.reporter.changed.Raise}
	p.signals.Draining, p.beginDraining = context.WithCancelCause(context.WithoutCancel(ctx))

	var err error
	p.bus, err = bus.Connect(c.NATS, p.self.GetId(), c.Members, c.Log)
	if err != nil {
		return err
	}
	defer p.bus.Close()
	if err := p.bus.OnRollCall(p.self.GetIncarnation(), p.reporter.changed.Raise, p.reporter.snapshotWanted.Raise); err != nil {
		return fmt.Errorf("subscribe to roll calls: %w", err)
	}

	b, err := p.load(ctx, open)
	if err != nil {
		p.announceLeaving()
		return err
	}
	defer b.close()
	b.describe(p.self)
	p.self.ReadySeconds = time.Since(started).Seconds()
	return p.serve(ctx, b)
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

// load opens the backend, and meanwhile tells the gateways that a worker of the model is on its way.
func (p *process) load(ctx context.Context, open func(*process) (backend, error)) (backend, error) {
	var announcing sync.WaitGroup
	defer announcing.Wait()
	loading, loaded := context.WithCancel(ctx)
	defer loaded()
	// A worker that takes the model's name from its server does not know it yet.
	if p.config.Model != "" {
		announcing.Go(func() {
			p.reporter.announce(loading, p.bus, func() *batonv1.Presence { return &batonv1.Presence{Worker: p.self, Loading: true} })
		})
	}
	return open(p)
}

// serve runs the backend's loop on this goroutine, and everything else beside it.
func (p *process) serve(ctx context.Context, b backend) error {
	c := p.config
	server := rpc.NewServer(c.Members, c.Tracer)
	busy, err := p.register(server, b)
	if err != nil {
		// The loop returns at once, and releases what the backend holds.
		p.stopWorking()
		b.run()
		return err
	}
	capacity := p.self.GetCapacity()
	c.Log.Info("warm and serving",
		"id", p.self.GetId(), "model", p.self.GetModel(), "address", p.self.GetAddress(), "placement", p.self.GetPlacement(),
		"context", capacity.GetContextTokens(), "kv_tokens", capacity.GetKvTokens(), "kv_type", p.self.GetFingerprint().GetKvType(),
		"slots", capacity.GetSlots(), "batch", capacity.GetBatchTokens(), "metrics", p.self.GetMetricsAddress())

	// The watchers go on until the loop has returned, since its last engine call can hang too.
	looping, loopEnded := context.WithCancel(context.WithoutCancel(ctx))
	var running errgroup.Group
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
	b.run()
	loopEnded()
	return running.Wait()
}

// register offers the services of the worker's role. busy reports whether any of their requests is unfinished.
func (p *process) register(server *grpc.Server, b backend) (busy func() bool, err error) {
	services := b.services()
	incarnation := p.self.GetIncarnation()
	batonv1.RegisterPeerServiceServer(server, peerService{incarnation: incarnation, reporter: p.reporter, peers: p.peers})
	batonv1.RegisterTokenizerServiceServer(server, services.tokenizer)
	if p.config.Role == roles.Decode {
		decode := &session.DecodeService{
			Backend:       b,
			Incarnation:   incarnation,
			ContextTokens: int(p.self.GetCapacity().GetContextTokens()),
			Draining:      p.signals.Draining,
		}
		batonv1.RegisterDecodeServiceServer(server, decode)
		batonv1.RegisterKVServiceServer(server, services.kv)
		return decode.Busy, nil
	}
	leases := session.NewLeases(p.working, session.LeaseConfig{
		Backend:    b,
		Self:       p.self,
		TimeToLive: cmp.Or(p.config.LeaseTime, defaultLeaseTime),
		External:   services.external,
		Tracer:     p.config.Tracer,
	})
	batonv1.RegisterKVServiceServer(server, leases.Serving(services.kv))
	if err := p.bus.ServeJobs(incarnation, leases); err != nil {
		return nil, fmt.Errorf("subscribe to jobs: %w", err)
	}
	return leases.Busy, nil
}

// drain takes no new work. It returns once the rest has finished or migrated, or the limit has passed.
func (p *process) drain(server *grpc.Server, busy func() bool) {
	limit := p.config.DrainLimit
	if limit <= 0 {
		return
	}
	ctx, cancel := context.WithTimeout(p.working, limit)
	defer cancel()
	p.beginDraining(errors.New("it is shutting down"))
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
