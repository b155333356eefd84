package workers

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"

	"github.com/shirou/gopsutil/v4/mem"
	"google.golang.org/protobuf/proto"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/rpc"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/line"
	"github.com/baton/baton/workers/internal/meter"
)

// Cache sizes a worker's block store.
type Cache struct {
	// Bytes of 0 goes by the engine's KV space and by HostShare of the host's free memory.
	Bytes     int64
	HostShare float64
	// RetainShare is how much of it one tenant can have kept for longer.
	RetainShare float64
	// DiskBytes above 0 adds a disk tier under DiskDir.
	DiskBytes int64
	DiskDir   string
}

const (
	leastDefaultStore = 512 << 20
	hostPartForStore  = 0.125
)

func (c Cache) size(info engine.Info) int64 {
	if c.Bytes > 0 {
		return c.Bytes
	}
	var free uint64
	if host, err := mem.VirtualMemory(); err == nil && !info.Simulated {
		free = host.Available
	}
	if limit, err := memlimit.FromCgroup(); err == nil {
		free = min(free, limit)
	}
	space := int64(info.Capacity.GetKvTokens()) / kvtransfer.BlockTokens * int64(info.BlockBytes)
	return max(leastDefaultStore, min(space, int64(float64(free)*c.HostShare*hostPartForStore)))
}

func tokenBytes(info engine.Info) int32 {
	return cmp.Or(info.Capacity.GetKvTokenBytes(), int32(max(1, info.BlockBytes/kvtransfer.BlockTokens)))
}

// newLink allows for a simulation that moves fewer bytes than it stands for.
func (c Config) newLink(info engine.Info) *kvtransfer.Link {
	return kvtransfer.NewLink(c.Link * kvtransfer.Rate(info.BlockBytes) / kvtransfer.BlockTokens / kvtransfer.Rate(tokenBytes(info)))
}

// parts is what a worker of either role works with.
type parts struct {
	line.Kit
	disk  *kvtransfer.DiskTier // nil without one
	draft *draft.Model         // nil without one
	// speculation is empty if the worker does not guess ahead.
	speculation   string
	speed         speedometer
	latest        *account
	beginDraining context.CancelCauseFunc
}

// prepare opens the engines and measures them.
func prepare(ctx context.Context, open func() (engine.Engine, error), c Config, changed line.Signal) (*parts, error) {
	e, err := open()
	if err != nil {
		return nil, err
	}
	info := e.Info()
	p := &parts{Kit: line.Kit{Engine: meter.New(e), Wake: line.NewSignal(), Changed: changed.Raise}}
	p.Puller = kvtransfer.Puller{Model: kvtransfer.Model{Fingerprint: info.Fingerprint, BlockBytes: info.BlockBytes, Convert: e.Convert}, Quantized: c.Quantized, Link: c.newLink(info)}
	if c.Quantized && !info.Fingerprint.GetKvConvertible() && info.Fingerprint.GetKvType() == "f16" {
		c.Log.Warn("this model's KV cannot be converted, so it travels as f16 in spite of --kv-wire")
	}
	if c.Role == bus.Decode && c.Speculate {
		if err := p.prepareSpeculation(ctx, c); err != nil {
			return nil, fmt.Errorf("--draft-model: %w", err)
		}
	}
	if err := p.Engine.Seed(ctx, c.SeedTime, c.Role == bus.Decode); err != nil {
		return nil, err
	}
	p.Store = kvtransfer.NewStore(c.Cache.size(info), c.Cache.RetainShare, func() {
		p.Wake.Raise()
		changed.Raise()
	})
	if c.Cache.DiskBytes > 0 {
		name := fmt.Sprintf("%s-%.4x", c.Role, sha256.Sum256([]byte(c.Model)))
		if p.disk, err = p.Store.OpenDisk(c.Cache.DiskDir, name, c.Cache.DiskBytes, kvtransfer.FormatOf(info.Fingerprint)); err != nil {
			return nil, fmt.Errorf("open the disk tier: %w; check --kv-disk-dir", err)
		}
	}
	if p.GPUs, err = openGPUs(c, info); err != nil {
		return nil, fmt.Errorf("--nvml-gpus: %w", err)
	}
	p.Peers = rpc.NewBulkPool(c.Members)
	p.Draining, p.beginDraining = context.WithCancelCause(context.WithoutCancel(ctx))
	return p, nil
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
	if p.draft, err = draft.NewModel(small, p.Engine); err != nil {
		return err
	}
	p.speculation += " and a draft model"
	return small.Seed(ctx, c.SeedTime/2, true)
}

func (p *parts) describe(self *batonv1.Worker, c Config) {
	info := p.Engine.Info()
	if c.Cores != "" {
		info.Placement += " on " + c.Cores
	}
	self.Engine, self.Placement, self.Fingerprint, self.Capacity = info.Name, info.Placement, info.Fingerprint, proto.CloneOf(info.Capacity)
	self.Capacity.StoreBytes, self.Capacity.DiskBytes, self.Capacity.KvTokenBytes = p.Store.Capacity(), c.Cache.DiskBytes, tokenBytes(info)
	self.VocabularySize, self.Simulated, self.KvTypeReason, self.Speculation = int32(p.Engine.Vocabulary().Size()), info.Simulated, info.KVTypeReason, p.speculation
}
