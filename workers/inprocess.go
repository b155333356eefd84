package workers

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/batch"
	"github.com/baton/baton/workers/internal/chat"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/kvload"
	"github.com/baton/baton/workers/internal/meter"
	"github.com/baton/baton/workers/internal/runqueue"
)

// By default, an engine call has hung after hangFactor times the longest predicted call, but not before leastHangLimit.
const (
	hangFactor     = 10
	leastHangLimit = 30 * time.Second
	// hangChecks is how often, at least, a call is looked at before it counts as hung.
	hangChecks = 10
)

// inProcess is the backend of an engine in the worker's own process.
type inProcess struct {
	*batch.Worker
	config   Config
	engine   *meter.Engine
	capacity *batonv1.Capacity
	served   backendServices
	loader   *kvload.Loader
	// stopDisk returns once the disk tier has written its last blocks. It is nil without a disk tier.
	stopDisk func()
	// speculation says how the worker drafts tokens. It is empty if it does not.
	speculation string
}

// openInProcess makes an engine the backend of a process. It opens any draft model, measures both, and opens the block store.
// twin, if set, is an equally fast engine that has already been measured.
func openInProcess(ctx context.Context, p *process, e engine.Engine, twin *meter.Engine) (*inProcess, error) {
	c := p.config
	info := e.Info()
	for _, warning := range info.Warnings {
		c.Log.Warn(warning)
	}
	if c.Quantized && !info.Fingerprint.GetKvConvertible() && info.Fingerprint.GetKvType() == "f16" {
		c.Log.Warn("this model's KV cannot be converted, so it travels as f16 in spite of --kv-wire")
	}
	b := &inProcess{config: c, engine: meter.New(e)}
	if twin != nil {
		b.engine = meter.NewTwin(e, twin)
	}
	draftModel, err := b.openSpeculation(ctx)
	if err != nil {
		return nil, fmt.Errorf("--draft-model: %w", err)
	}
	if twin == nil {
		if err := meter.Calibrate(ctx, b.engine, c.CalibrationTime, c.decodes()); err != nil {
			return nil, err
		}
	}
	gpus, err := openGPUs(c, info.GPUs)
	if err != nil {
		return nil, err
	}
	blocks, err := b.openStore(p.signals)
	if err != nil {
		return nil, err
	}

	b.capacity = proto.CloneOf(info.Capacity)
	b.capacity.StoreBytes = blocks.Capacity()
	b.capacity.DiskBytes = c.Cache.DiskBytes
	b.capacity.KvTokenBytes = tokenBytes(info)
	if c.decodes() {
		b.capacity.LocalChunkTokens = int32(c.Chunk)
	}
	model := kvtransfer.Model{
		Fingerprint: info.Fingerprint, BlockBytes: info.BlockBytes, CheckpointSize: info.CheckpointSize, Convert: e.Convert,
	}
	sender := &kvtransfer.Sender{Model: model, Incarnation: p.self.GetIncarnation(), Cache: blocks, Link: newLink(c.Link, info)}
	puller := kvtransfer.Puller{Model: model, Quantized: c.Quantized, Link: newLink(c.Link, info)}
	tokenizer := chat.New(e.Vocabulary(), c.ChatTemplate)
	tokenizer.Checkpoints = info.Fingerprint.GetCheckpoints()
	b.served = backendServices{tokenizer: tokenizer, kv: sender, store: blocks, gpus: gpus, gpuCount: len(info.GPUs)}
	b.loader = &kvload.Loader{Engine: b.engine, Store: blocks, Puller: puller, Peers: p.peers, Wake: p.signals.Wake.Raise}
	b.Worker = batch.New(p.working, batch.Config{
		Signals:    p.signals,
		Capacity:   b.capacity,
		Loader:     b.loader,
		Sender:     sender,
		GPUs:       gpus,
		Speculate:  b.speculation != "",
		DraftModel: draftModel,
		Log:        c.Log,
	})
	p.backend = b
	return b, nil
}

// openSpeculation settles how the worker drafts tokens, and returns its draft model, if it has one.
func (b *inProcess) openSpeculation(ctx context.Context) (*draft.Model, error) {
	c := b.config
	if c.Role != roles.Decode || !c.Speculate {
		return nil, nil
	}
	if b.engine.Info().Rollback != engine.NeverRollsBack {
		b.speculation = "prompt lookup"
	}
	if c.OpenDraft == nil {
		return nil, nil
	}
	e, err := c.OpenDraft(b.engine.Info())
	if err != nil {
		return nil, err
	}
	small := meter.New(e)
	model, err := draft.NewModel(small, b.engine)
	if err != nil {
		return nil, err
	}
	b.speculation += " and a draft model"
	return model, meter.Calibrate(ctx, small, c.CalibrationTime/2, true)
}

func (b *inProcess) openStore(signals runqueue.Signals) (*store.Store, error) {
	c := b.config
	blocks := store.New(store.Config{
		Capacity:    c.Cache.memoryBytes(b.engine.Info()),
		RetainShare: c.Cache.RetainShare,
		// These are about the size of a block's entry, and of a page of the disk.
		MinBlockBytes: 1 << 10,
		MinFileBytes:  4 << 10,
		Changed: func() {
			signals.Wake.Raise()
			signals.LoadChanged()
		},
	})
	if c.Cache.DiskBytes <= 0 {
		return blocks, nil
	}
	name := fmt.Sprintf("%s-%.4x", c.Role, sha256.Sum256([]byte(c.Model)))
	disk, err := store.OpenDisk(blocks, c.Cache.DiskDir, name, c.Cache.DiskBytes, b.engine.Info().Fingerprint)
	if err != nil {
		return nil, fmt.Errorf("open the disk tier: %w; check --kv-disk-dir", err)
	}
	var writing sync.WaitGroup
	ctx, stopWriting := context.WithCancel(context.Background())
	writing.Go(func() {
		disk.Run(ctx, func(err error) { c.Log.Warn("cannot write to the disk tier; check --kv-disk-dir", "error", err) })
	})
	b.stopDisk = func() {
		stopWriting()
		writing.Wait()
	}
	return blocks, nil
}

// tokenBytes returns the size of one token's KV. For a simulated engine, that is the size in the model that it stands for.
func tokenBytes(info engine.Info) int32 {
	return cmp.Or(info.Capacity.GetKvTokenBytes(), int32(max(1, info.BlockBytes/kvtransfer.BlockTokens)))
}

// newLink scales the rate down for a simulated engine, which moves fewer bytes than it stands for.
func newLink(rate kvtransfer.Rate, info engine.Info) *kvtransfer.Link {
	movedPerToken := kvtransfer.Rate(info.BlockBytes) / kvtransfer.BlockTokens
	return kvtransfer.NewLink(rate * movedPerToken / kvtransfer.Rate(tokenBytes(info)))
}

func (b *inProcess) services() backendServices { return b.served }

// close leaves the engine open, since that belongs to Serve's caller.
func (b *inProcess) close() {
	if b.stopDisk != nil {
		b.stopDisk()
	}
}

func (b *inProcess) describe(self *batonv1.Worker) {
	info := b.engine.Info()
	self.Engine = info.Name
	self.Placement = info.Placement
	if b.config.Cores != "" {
		self.Placement += " on " + b.config.Cores
	}
	self.Fingerprint = info.Fingerprint
	self.Capacity = b.capacity
	self.VocabularySize = int32(b.engine.Vocabulary().Size())
	self.Simulated = info.Simulated
	self.RandomWeights = info.RandomWeights
	self.KvTypeReason = info.KVTypeReason
	self.Speculation = b.speculation
	self.Elastic = b.config.Elastic
	self.MigratesLive = true
	self.FormatVersion = formats.Version
	self.SamplingDefaults = info.SamplingDefaults
}

func (b *inProcess) report(self *batonv1.Worker) *batonv1.Work {
	load, work := b.Report()
	usage := b.served.store.Usage()
	load.StoreBytes = usage.Pinned
	load.CachedBytes = usage.Memory
	load.DiskBytes = usage.Disk
	self.Load = load
	self.Costs = b.engine.Costs()
	self.Counters = b.engine.Counters()
	if b.config.Role == roles.Prefill {
		load.Borrowed = load.GetRunning() + load.GetWaiting() - work.GetJobs()
		self.Counters.BorrowedSequences = work.GetTotals().GetChoices()
	} else {
		load.Borrowed = work.GetJobs()
		self.Counters.BorrowedSequences = work.GetTotals().GetJobs()
	}
	return work
}

// watch returns an error once one engine call has taken too long. It adds up its own
// pauses and does not read the clock, so that a pause of the whole process does not count as a hang.
func (b *inProcess) watch(ctx context.Context) error {
	var watchedCall int64
	var elapsed time.Duration
	for {
		limit := b.hangLimit()
		pause := min(time.Second, limit/hangChecks)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pause):
		}
		call := b.engine.Call()
		if call == 0 || call != watchedCall {
			watchedCall = call
			elapsed = 0
			continue
		}
		elapsed += pause
		if elapsed >= limit {
			return fmt.Errorf("an engine call has hung for %s; check the device, or raise --hang-timeout", limit.Round(time.Millisecond))
		}
	}
}

func (b *inProcess) hangLimit() time.Duration {
	self := &batonv1.Worker{Capacity: b.capacity, Costs: b.engine.Costs()}
	longest := cost.LongestCall(self, int(b.capacity.GetContextTokens()))
	return cmp.Or(b.config.HangLimit, max(leastHangLimit, cost.Duration(hangFactor*longest)))
}
