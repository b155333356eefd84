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

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/rpc"
	"github.com/baton/baton/workers/decode"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/line"
	"github.com/baton/baton/workers/internal/prompts"
	"github.com/baton/baton/workers/prefill"
)

const (
	defaultLeaseTime = 30 * time.Second
	// reportPause gathers a burst of changes into one report.
	reportPause = 20 * time.Millisecond
	gpuChunk    = 512
)

// Config says how to serve an engine.
type Config struct {
	Role  string // bus.Prefill or bus.Decode
	ID    string // by default, the role and a random suffix
	Model string // the name that clients ask for
	// Listener takes gRPC calls, and Advertise is how others reach it; by default, its own address.
	Listener  net.Listener
	Advertise string
	NATS      string
	// Cores is shown with the engine's placement.
	Cores      string
	StoreBytes int64
	// Chunk is the most prompt tokens that a decode worker computes between two steps; 0 picks by device.
	Chunk int
	// ChatTemplate, if set, is Jinja that takes the place of the model's own.
	ChatTemplate string
	LeaseTime    time.Duration
	Log          *slog.Logger
}

// role is a prefill or a decode worker.
type role interface {
	Run()
	Load() *batonv1.Load
}

// CheckTemplate says why a chat template does not compile.
func CheckTemplate(source string) error { return prompts.CheckTemplate(source) }

// Serve opens an engine, telling gateways meanwhile that it is loading, and works until ctx is done.
// It closes the listener. It calls open and the engine on the caller's goroutine.
func Serve(ctx context.Context, open func() (engine.Engine, error), c Config) error {
	defer func() { _ = c.Listener.Close() }()
	incarnation := strings.ToLower(rand.Text())
	self := &batonv1.Worker{
		Id: cmp.Or(c.ID, c.Role+"-"+incarnation[:6]), Role: c.Role, Pid: int32(os.Getpid()), Incarnation: incarnation,
		Address: cmp.Or(c.Advertise, c.Listener.Addr().String()), Model: c.Model,
	}
	b, err := bus.Connect(c.NATS, self.GetId(), c.Log)
	if err != nil {
		return err
	}
	defer b.Close()
	changed := line.NewSignal()
	if err := b.OnRollCall(changed.Raise); err != nil {
		return fmt.Errorf("subscribe to roll calls: %w", err)
	}

	var announcing sync.WaitGroup
	loading, loaded := context.WithCancel(ctx)
	announcing.Go(func() {
		announce(loading, b, changed, func() *batonv1.Presence { return &batonv1.Presence{Worker: self, Loading: true} })
	})
	e, err := open()
	loaded()
	announcing.Wait()
	if err != nil {
		b.Announce(&batonv1.Presence{Worker: self, Leaving: true})
		return err
	}
	describe(self, e, c)
	return serve(ctx, e, c, b, self, changed)
}

func serve(ctx context.Context, e engine.Engine, c Config, b *bus.Bus, self *batonv1.Worker, changed line.Signal) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	wake := line.NewSignal()
	store := kvtransfer.NewStore(c.StoreBytes, func() {
		wake.Raise()
		changed.Raise()
	})
	info := e.Info()
	model := kvtransfer.Model{Fingerprint: info.Fingerprint, WholeState: info.WholeState, BlockBytes: info.BlockBytes}
	server := rpc.NewServer()
	batonv1.RegisterTokenizerServiceServer(server, prompts.New(e.Vocabulary(), c.ChatTemplate))

	var worker role
	if c.Role == bus.Prefill {
		kv := kvtransfer.NewServer(store, model, self.GetIncarnation(), cmp.Or(c.LeaseTime, defaultLeaseTime))
		batonv1.RegisterKVServiceServer(server, kv)
		prefiller := prefill.New(ctx, e, kv, self.GetAddress(), wake, changed.Raise)
		if err := b.ServeJobs(self.GetIncarnation(), prefiller); err != nil {
			return fmt.Errorf("subscribe to jobs: %w", err)
		}
		worker = prefiller
	} else {
		peers := rpc.NewBulkPool()
		defer peers.Close()
		chunk := kvtransfer.BlockTokens
		if info.OnGPU {
			chunk = gpuChunk
		}
		decoder := decode.New(ctx, decode.Config{
			Engine: e, Model: model, Store: store, Peers: peers, Incarnation: self.GetIncarnation(),
			Chunk: cmp.Or(c.Chunk, chunk), Wake: wake, Changed: changed.Raise,
		})
		batonv1.RegisterDecodeServiceServer(server, decoder)
		worker = decoder
	}

	c.Log.Info("warm and serving", "id", self.GetId(), "model", c.Model, "address", self.GetAddress(), "placement", self.GetPlacement(),
		"context", info.Capacity.GetContextTokens(), "kv_tokens", info.Capacity.GetKvTokens(), "kv_type", info.Fingerprint.GetKvType(),
		"slots", info.Capacity.GetSlots(), "batch", info.Capacity.GetBatchTokens())
	var running errgroup.Group
	running.Go(func() error {
		defer server.Stop()
		self := proto.CloneOf(self)
		announce(ctx, b, changed, func() *batonv1.Presence {
			self.Load = worker.Load()
			self.Load.StoreBytes = store.Bytes()
			return &batonv1.Presence{Worker: self}
		})
		b.Announce(&batonv1.Presence{Worker: self, Leaving: true})
		return nil
	})
	running.Go(func() error {
		defer stop()
		if err := server.Serve(c.Listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			return fmt.Errorf("serve on %s: %w", c.Listener.Addr(), err)
		}
		return nil
	})
	worker.Run()
	return running.Wait()
}

func describe(self *batonv1.Worker, e engine.Engine, c Config) {
	info := e.Info()
	if c.Cores != "" {
		info.Placement += " on " + c.Cores
	}
	self.Engine, self.Placement, self.Fingerprint, self.Capacity = info.Name, info.Placement, info.Fingerprint, info.Capacity
	self.VocabularySize = int32(e.Vocabulary().Size())
}

// announce runs apart from the engine, so that a long call does not look like death.
func announce(ctx context.Context, b *bus.Bus, changed line.Signal, presence func() *batonv1.Presence) {
	heartbeat := time.NewTicker(bus.Heartbeat)
	defer heartbeat.Stop()
	for ctx.Err() == nil {
		b.Announce(presence())
		time.Sleep(reportPause)
		select {
		case <-changed:
		case <-heartbeat.C:
		case <-ctx.Done():
		}
	}
}
