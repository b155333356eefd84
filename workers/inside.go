package workers

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/decode"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/chat"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/meter"
	"github.com/baton/baton/workers/prefill"
)

// By default an engine call has hung after hangFactor times the longest that is predicted, or leastHangLimit.
const (
	hangFactor     = 10
	leastHangLimit = 30 * time.Second
	hangTicks      = 10
)

// inside drives an engine in the worker's own process.
type inside struct{ *parts }

// openEngine opens the engines and measures them.
func (p *parts) openEngine(ctx context.Context, open func() (engine.Engine, error), c Config) error {
	e, err := open()
	if err != nil {
		return err
	}
	info := e.Info()
	for _, warning := range info.Warnings {
		c.Log.Warn(warning)
	}
	p.driver, p.Engine, p.devices = inside{p}, meter.New(e), len(info.GPUs)
	p.Puller = kvtransfer.Puller{Model: kvtransfer.Model{Fingerprint: info.Fingerprint, BlockBytes: info.BlockBytes, Convert: e.Convert}, Quantized: c.Quantized, Link: c.newLink(info)}
	if c.Quantized && !info.Fingerprint.GetKvConvertible() && info.Fingerprint.GetKvType() == "f16" {
		c.Log.Warn("this model's KV cannot be converted, so it travels as f16 in spite of --kv-wire")
	}
	if c.Role == roles.Decode && c.Speculate {
		if err := p.prepareSpeculation(ctx, c); err != nil {
			return fmt.Errorf("--draft-model: %w", err)
		}
	}
	if err := p.Engine.Seed(ctx, c.SeedTime, c.Role == roles.Decode); err != nil {
		return err
	}
	p.Store = kvtransfer.NewStore(c.Cache.size(info), c.Cache.RetainShare, func() {
		p.Wake.Raise()
		p.Changed()
	})
	if c.Cache.DiskBytes > 0 {
		name := fmt.Sprintf("%s-%.4x", c.Role, sha256.Sum256([]byte(c.Model)))
		p.disk, err = p.Store.OpenDisk(c.Cache.DiskDir, name, c.Cache.DiskBytes, info.Fingerprint)
		if err != nil {
			return fmt.Errorf("open the disk tier: %w; check --kv-disk-dir", err)
		}
	}
	p.GPUs, err = openGPUs(c, info.GPUs)
	return err
}

func (p *parts) prepareSpeculation(ctx context.Context, c Config) error {
	if !p.Engine.Info().WholeState {
		p.speculation = "prompt lookup"
	}
	if c.OpenDraft == nil {
		return nil
	}
	e, err := c.OpenDraft(p.Engine.Info())
	if err != nil {
		return err
	}
	small := meter.New(e)
	p.draft, err = draft.NewModel(small, p.Engine)
	if err != nil {
		return err
	}
	p.speculation += " and a draft model"
	return small.Seed(ctx, c.SeedTime/2, true)
}

func (p inside) describe(self *batonv1.Worker, c Config) {
	info := p.Engine.Info()
	if c.Cores != "" {
		info.Placement += " on " + c.Cores
	}
	self.Engine, self.Placement, self.Fingerprint, self.Capacity = info.Name, info.Placement, info.Fingerprint, proto.CloneOf(info.Capacity)
	self.Capacity.StoreBytes, self.Capacity.DiskBytes, self.Capacity.KvTokenBytes = p.Store.Capacity(), c.Cache.DiskBytes, tokenBytes(info)
	self.VocabularySize, self.Simulated, self.KvTypeReason, self.Speculation = int32(p.Engine.Vocabulary().Size()), info.Simulated, info.KVTypeReason, p.speculation
	self.RandomWeights = info.RandomWeights
}

func (p inside) account(self *batonv1.Worker) {
	usage := p.Store.Usage()
	self.Load.StoreBytes, self.Load.CachedBytes, self.Load.DiskBytes = usage.Pinned, usage.Memory, usage.Disk
	self.Costs, self.Counters = p.Engine.Costs(), p.Engine.Counters()
}

func (p inside) newRole(ctx context.Context, c Config, b *bus.Bus, self *batonv1.Worker, server *grpc.Server) (role, error) {
	kv := kvtransfer.NewServer(p.Store, p.Puller.Model, self.GetIncarnation(), cmp.Or(c.LeaseTime, defaultLeaseTime))
	kv.Link = c.newLink(p.Engine.Info())
	batonv1.RegisterKVServiceServer(server, kv)
	batonv1.RegisterTokenizerServiceServer(server, chat.New(p.Engine.Vocabulary(), c.ChatTemplate))
	if c.Role == roles.Decode {
		decoder := decode.New(ctx, decode.Config{
			Kit: p.Kit, Incarnation: self.GetIncarnation(), Chunk: c.Chunk, Speculate: p.speculation != "", Draft: p.draft, Log: c.Log,
		})
		batonv1.RegisterDecodeServiceServer(server, decoder)
		return decoder, nil
	}
	prefiller := prefill.New(ctx, p.Kit, kv, self.GetAddress(), c.Tracer)
	if err := b.ServeJobs(self.GetIncarnation(), prefiller); err != nil {
		return nil, fmt.Errorf("subscribe to jobs: %w", err)
	}
	return prefiller, nil
}

// awaitFault returns an error once one engine call has taken too long, or nil when ctx is done.
// It counts ticks and not time, so that a pause of the whole process is no hang.
func (p inside) awaitFault(ctx context.Context, c Config, self *batonv1.Worker) error {
	limit := func() time.Duration {
		known := &batonv1.Worker{Capacity: self.GetCapacity(), Costs: p.Engine.Costs()}
		return cmp.Or(c.HangLimit, max(leastHangLimit, cost.Duration(hangFactor*cost.LongestCall(known, int(self.GetCapacity().GetContextTokens())))))
	}
	var watched, spent = int64(0), time.Duration(0)
	for {
		allowed := limit()
		pause := min(time.Second, allowed/hangTicks)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pause):
		}
		if call := p.Engine.Call(); call == 0 || call != watched {
			watched, spent = call, 0
		} else if spent += pause; spent >= allowed {
			return fmt.Errorf("an engine call has hung for %s; check the device, or raise --hang-timeout", allowed.Round(time.Millisecond))
		}
	}
}
