// Package workers serves an engine to the cluster, as a prefill or a decode worker.
package workers

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/baton/baton/services/cluster/auth"

	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/chat"
	"github.com/baton/baton/workers/internal/line"
)

const (
	defaultLeaseTime = 30 * time.Second
	// DefaultSeedTime is about how long a worker measures its engine before it serves.
	DefaultSeedTime = 2500 * time.Millisecond
)

// Config says how to serve an engine.
type Config struct {
	Role  string // roles.Prefill or roles.Decode
	ID    string // by default, the role and a random suffix
	Model string // the name that clients ask for
	// Listener takes gRPC calls, and Advertise is how others reach it; by default, its own address.
	Listener  net.Listener
	Advertise string
	NATS      string
	Members   *auth.Cluster
	// Cores is shown with the engine's placement.
	Cores string
	Cache Cache
	// Quantized asks other workers for q8_0 on the wire, even if both compute in f16.
	Quantized bool
	// Link caps the KV that it sends, and that which it receives.
	Link kvtransfer.Rate
	// Chunk is the most prompt tokens that a decode worker computes between two steps, as policy.ChunkLimit takes it.
	Chunk int
	// Speculate lets a decode worker guess tokens ahead. OpenDraft, if set, opens a small model to guess with.
	Speculate bool
	OpenDraft func(target engine.Info) (engine.Engine, error)
	SeedTime  time.Duration
	// ChatTemplate, if set, is Jinja that takes the place of the model's own.
	ChatTemplate string
	LeaseTime    time.Duration
	Log          *slog.Logger
	// Metrics, if set, takes scrapes. Tracer may be nil.
	Metrics net.Listener
	Tracer  trace.Tracer
	// GPUs are watched through NVML in place of the engine's, by UUID or PCI bus id.
	GPUs []string
	// DrainLimit is how long work may go on once the worker is told to stop.
	DrainLimit time.Duration
	// An engine call of HangLimit ends the worker; 0 goes by its costs. Hung, if set, is then
	// called, since Serve cannot return before the engine does.
	HangLimit time.Duration
	Hung      func(error)
	// Restarts and LastError are from whoever started it.
	Restarts  int
	LastError string
}

// role is a prefill or a decode worker.
type role interface {
	Run()
	Busy() bool
	Report() (*batonv1.Load, *batonv1.Work)
}

// driver is where a worker with an engine inside differs from one beside a server.
type driver interface {
	// describe fills in what never changes, and account what does, after the load.
	describe(self *batonv1.Worker, c Config)
	account(self *batonv1.Worker)
	newRole(ctx context.Context, c Config, b *bus.Bus, self *batonv1.Worker, server *grpc.Server) (role, error)
	// awaitFault returns an error once the engine cannot go on, or nil when ctx is done.
	awaitFault(ctx context.Context, c Config, self *batonv1.Worker) error
}

// CheckTemplate says why a chat template does not compile.
func CheckTemplate(source string) error { return chat.CheckTemplate(source) }

// Serve opens an engine, telling gateways meanwhile that it is loading, and works until ctx is done and it has drained.
// It closes the listeners. It calls open and the engine on the caller's goroutine.
func Serve(ctx context.Context, open func() (engine.Engine, error), c Config) error {
	return live(ctx, c, func(p *parts, _ *batonv1.Worker) error { return p.openEngine(ctx, open, c) })
}

// live is a worker's life. prepare gives the parts their driver and their store.
func live(ctx context.Context, c Config, prepare func(*parts, *batonv1.Worker) error) error {
	defer func() { _ = c.Listener.Close() }()
	started, incarnation, latest := time.Now(), strings.ToLower(rand.Text()), new(account)
	defer latest.serveMetrics(ctx, c)()
	self := &batonv1.Worker{
		Id: cmp.Or(c.ID, c.Role+"-"+incarnation[:6]), Role: c.Role, Pid: int32(os.Getpid()), Incarnation: incarnation,
		Address: cmp.Or(c.Advertise, c.Listener.Addr().String()), Model: c.Model,
		Resumes: true, Restarts: int32(c.Restarts), LastError: strings.ToValidUTF8(c.LastError, "?"),
	}
	if c.Metrics != nil {
		self.MetricsAddress = c.Metrics.Addr().String()
	}
	b, err := bus.Connect(c.NATS, self.GetId(), c.Members, c.Log)
	if err != nil {
		return err
	}
	defer b.Close()
	changed, snapshot := line.NewSignal(), line.NewSignal()
	if err := b.OnRollCall(incarnation, changed.Raise, snapshot.Raise); err != nil {
		return fmt.Errorf("subscribe to roll calls: %w", err)
	}

	var announcing sync.WaitGroup
	loading, loaded := context.WithCancel(ctx)
	// A worker that takes its server's name for the model has none yet.
	if c.Model != "" {
		announcing.Go(func() {
			announce(loading, b, changed, func() *batonv1.Presence { return &batonv1.Presence{Worker: self, Loading: true} })
		})
	}
	p := &parts{Kit: line.Kit{Wake: line.NewSignal(), Changed: changed.Raise, Peers: rpc.NewBulkPool(c.Members)}}
	defer p.Peers.Close()
	p.Draining, p.beginDraining = context.WithCancelCause(context.WithoutCancel(ctx))
	err = prepare(p, self)
	loaded()
	announcing.Wait()
	if err != nil {
		b.Announce(&batonv1.Presence{Worker: self, Leaving: true})
		return err
	}
	p.describe(self, c)
	self.ReadySeconds, p.latest = time.Since(started).Seconds(), latest
	return p.serve(ctx, c, b, self, changed, snapshot)
}

func (p *parts) serve(wanted context.Context, c Config, b *bus.Bus, self *batonv1.Worker, changed, snapshot line.Signal) error {
	ctx, stop := context.WithCancel(context.WithoutCancel(wanted))
	defer stop()
	var running errgroup.Group
	// The disk goes on until the loop has saved its last blocks.
	working, finished := context.WithCancel(context.WithoutCancel(ctx))
	if p.disk != nil {
		running.Go(func() error {
			p.disk.Run(working, func(err error) { c.Log.Warn("cannot write to the disk tier; check --kv-disk-dir", "error", err) })
			return nil
		})
	}
	running.Go(func() error {
		p.watchGPUs(working, c)
		return nil
	})
	server := rpc.NewServer(c.Members, c.Tracer)
	batonv1.RegisterPeerServiceServer(server, peer{incarnation: self.GetIncarnation(), latest: p.latest, peers: p.Peers})
	worker, err := p.newRole(ctx, c, b, self, server)
	if err != nil {
		finished()
		return errors.Join(err, running.Wait())
	}

	c.Log.Info("warm and serving", "id", self.GetId(), "model", self.GetModel(), "address", self.GetAddress(), "placement", self.GetPlacement(),
		"context", self.GetCapacity().GetContextTokens(), "kv_tokens", self.GetCapacity().GetKvTokens(), "kv_type", self.GetFingerprint().GetKvType(),
		"slots", self.GetCapacity().GetSlots(), "batch", self.GetCapacity().GetBatchTokens(), "metrics", self.GetMetricsAddress())
	running.Go(func() error {
		defer server.Stop()
		announce(ctx, b, changed, func() *batonv1.Presence {
			select {
			case <-snapshot:
				p.Store.Snapshot()
			default:
			}
			presence := p.presence(self, worker, b.MaxBytes())
			p.latest.Store(&batonv1.Presence{Worker: presence.GetWorker(), Work: presence.GetWork()})
			return presence
		})
		b.Announce(&batonv1.Presence{Worker: self, Leaving: true})
		return nil
	})
	running.Go(func() error {
		if err := server.Serve(c.Listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			stop()
			return fmt.Errorf("serve on %s: %w", c.Listener.Addr(), err)
		}
		return nil
	})
	running.Go(func() error {
		defer stop()
		select {
		case <-wanted.Done():
			p.drain(ctx, c, worker, server)
		case <-ctx.Done():
		}
		return nil
	})
	running.Go(func() error {
		err := p.awaitFault(working, c, self)
		stop()
		if err != nil && c.Hung != nil {
			c.Hung(err)
		}
		return err
	})
	worker.Run()
	finished()
	return running.Wait()
}
