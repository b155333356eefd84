// Package kvload moves a sequence's KV between the block store and an in-process engine.
//
// KV that need not be computed comes from one of four places: the store's memory tier, its disk tier, a peer's
// cache, or a prefill worker's hand-off. Memory is read directly. For the other three, a goroutine fills a queue
// while the worker's loop goes on (transfer.go). Either way, the loop imports the blocks from a source.
//
// A slot of a model with checkpoints cannot be computed after it has imported blocks, until it has imported their checkpoint too.
// If that does not come, the slot goes back to the last checkpoint that the store has, or else to its start.
package kvload

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/meter"
)

// minPartialReuse is how many tokens it must save to import a block that the sequence matches only in part.
const minPartialReuse = 4

// Loader is what the sequences of one worker share.
type Loader struct {
	Engine *meter.Engine
	Store  *store.Store
	Puller kvtransfer.Puller
	Peers  *rpc.Pool
	// Wake is called when a transfer ends, so that an idle loop notices. It must not block.
	// The loop learns of each single block from the Store's own change notification.
	Wake func()

	transfers sync.WaitGroup
}

// Wait returns when every transfer's goroutine has ended. KV.Detach ends a sequence's transfer.
func (l *Loader) Wait() { l.transfers.Wait() }

// New returns the KV of a sequence that has no slot yet. No transfer for it outlasts ctx. Its Refs must be closed.
func (l *Loader) New(ctx context.Context, plan *batonv1.CachePlan, promptTokens int) *KV {
	kv := &KV{Refs: l.Store.NewRefs(plan), Slot: sched.NoSlot, loader: l, ctx: ctx, peers: plan.GetSources(), transient: plan.GetTransient()}
	if l.Engine.Info().Fingerprint.GetCheckpoints() {
		kv.marks = checkpointMarks(plan, promptTokens)
	}
	return kv
}

// checkpointMarks returns the positions at which a request expects later prompts to diverge from its own, in ascending order.
// Unless it is a chat, that is the end of the prompt. A prompt's last token has no KV in the cache.
func checkpointMarks(plan *batonv1.CachePlan, promptTokens int) (marks []int) {
	end := promptTokens - 1
	for _, position := range plan.GetCheckpoints() {
		marks = append(marks, min(int(position), end))
	}
	if len(marks) == 0 {
		marks = append(marks, end)
	}
	for _, retention := range plan.GetRetentions() {
		marks = append(marks, min(int(retention.GetTokens()), end))
	}
	slices.Sort(marks)
	return slices.DeleteFunc(slices.Compact(marks), func(mark int) bool { return mark <= 0 })
}

// checkpoints returns the policy that places this worker's checkpoints.
func (l *Loader) checkpoints() sched.Checkpoints {
	info := l.Engine.Info()
	return sched.Checkpoints{
		Costs: l.Engine.Costs(), BatchTokens: int(info.Capacity.GetBatchTokens()), Size: info.CheckpointSize, Budget: l.Store.CheckpointBudget(),
	}
}

// KV is one sequence's KV in the engine and in the store. Only the worker's loop may use it.
type KV struct {
	// Chain has the tokens whose KV the sequence needs, with the prefix hashes that are the keys of their blocks.
	// Those are all its tokens but the last, which the next decode step runs.
	Chain kvtransfer.Chain
	Refs  *store.Refs
	// Slot is the engine's slot, and Length counts the tokens whose KV is in it.
	Slot, Length int
	// LacksCheckpoint is set while the slot has only those tokens' blocks, and so cannot be computed.
	LacksCheckpoint bool
	// Corrupt is set after a failed engine call, when the slot's content must not be saved.
	Corrupt bool
	Stats   Stats

	loader *Loader
	ctx    context.Context
	// peers are the workers that the router found to have more of the prompt cached.
	peers []*batonv1.CacheSource
	// transient is set if no later request can use the sequence's KV.
	transient bool
	// marks are where the request wants checkpoints, and lastCheckpoint is the position of the last one that the slot gave or took.
	marks          []int
	lastCheckpoint int
	// saved is the position up to which the full blocks have been in the store.
	saved int
	// importFailed is set once the engine has refused a block. The sequence then uses no cached blocks any more.
	importFailed bool
	// transfer is nil unless blocks are on their way.
	transfer *transfer
	// expectedHits is the result of ExpectHits.
	expectedHits int
}

// source yields blocks that continue a slot's KV, in order.
type source interface {
	// peek returns the next block, or false if it is not there yet or at all.
	peek() (kvtransfer.Block, bool)
	// pop moves on from that block, which the engine has imported.
	pop(kvtransfer.Block)
}

// ExpectHits returns how many of the chain's tokens the store and the peers seem to have, and remembers that for Stats.
// The store keeps its part while the sequence waits.
func (kv *KV) ExpectHits() int {
	kv.Refs.Hold(kv.Chain)
	kv.expectedHits = kv.loader.Store.Match(store.InMemoryOrOnDisk, kv.Chain, 0, kv.Chain.Len())
	for _, peer := range kv.peers {
		kv.expectedHits = max(kv.expectedHits, min(int(peer.GetEnd()), kv.Chain.Len()))
	}
	return kv.expectedHits
}

// Attach gives the sequence an empty slot.
func (kv *KV) Attach(slot int) {
	kv.Slot = slot
	kv.Stats.LastGrowth = time.Now()
}

// Detach ends any transfer, and clears the slot.
func (kv *KV) Detach() {
	if kv.transfer != nil && kv.transfer.isHandOff {
		kv.Stats.capHits(kv.expectedHits, kv.Length)
	}
	kv.endTransfer()
	kv.clear()
	kv.Slot = sched.NoSlot
}

func (kv *KV) clear() {
	kv.loader.Engine.Clear(kv.Slot)
	kv.Length = 0
	kv.LacksCheckpoint = false
	kv.lastCheckpoint = 0
	kv.saved = 0
}

// IsComplete reports whether the slot has all the KV that the sequence needs.
func (kv *KV) IsComplete() bool { return kv.Length == kv.Chain.Len() && !kv.LacksCheckpoint }

// awaitsCheckpoint is LacksCheckpoint, except for the target of a live migration, which copies only blocks at first.
func (kv *KV) awaitsCheckpoint() bool { return kv.LacksCheckpoint && kv.Chain.HasCheckpoints() }

// Match returns the length from which the slot can be computed, with the blocks and checkpoints in memory.
func (kv *KV) Match() int {
	if kv.importFailed && kv.awaitsCheckpoint() {
		return 0
	}
	if kv.importFailed {
		return kv.Length
	}
	return kv.matchIn(store.InMemory)
}

func (kv *KV) matchIn(tiers store.Tiers) int {
	cached := kv.loader.Store.Match(tiers, kv.Chain, kv.Chain.Boundary(kv.Length), kv.Chain.Len())
	switch {
	case !kv.awaitsCheckpoint():
		return max(kv.Length, cached)
	case cached > kv.Length:
		return cached
	default:
		return kv.loader.Store.LastCheckpoint(tiers, kv.Chain, kv.Length)
	}
}

// Restore takes the slot to a position that Match has returned, while the budget of bytes lasts.
func (kv *KV) Restore(end int, budget *int) {
	defer kv.Stats.addLoading(time.Now())
	if end == 0 && kv.Length > 0 {
		kv.clear()
	}
	if err := kv.importFrom(memorySource{kv, end}, budget); err != nil {
		kv.Stats.addFailure(err)
	}
}

// memorySource yields the blocks of the store's memory tier that take a slot up to end, and any checkpoint there.
type memorySource struct {
	kv  *KV
	end int
}

func (m memorySource) peek() (b kvtransfer.Block, ok bool) {
	switch {
	case m.kv.Length < m.end:
		b.Extent = m.kv.Chain.Block(m.kv.Length, m.end)
	case m.kv.awaitsCheckpoint():
		b.Extent = m.kv.Chain.Checkpoint(m.end)
	default:
		return b, false
	}
	b.Data, ok = m.kv.Refs.Get(b.Key)
	return b, ok
}

func (memorySource) pop(kvtransfer.Block) {}

// ReusePartialBlock continues the slot with the beginning of another prompt's block, if enough of that matches.
// The whole block is imported before the rest is cut off, so it must end within maxLength.
func (kv *KV) ReusePartialBlock(maxLength int) {
	if kv.Chain.HasCheckpoints() {
		return
	}
	block, divergence := kv.loader.Store.PartialMatch(kv.Chain, kv.Chain.Boundary(kv.Length))
	if kv.importFailed || divergence < kv.Length+minPartialReuse || block.End > maxLength {
		return
	}
	data, ok := kv.Refs.Get(block.Key)
	if !ok {
		return
	}
	defer kv.Stats.addLoading(time.Now())
	// The block is not this sequence's own, which therefore still has to be saved.
	saved := min(kv.saved, block.Start)
	err := kv.importBlock(block, data)
	kv.saved = saved
	if err != nil {
		kv.Stats.addFailure(err)
		return
	}
	if err := kv.Truncate(divergence); err != nil {
		kv.importFailed = true
		kv.Stats.addFailure(err)
		kv.clear()
	}
}

// Extend lengthens the chain by the tokens that a live migration's source has generated meanwhile. That source is the sequence's
// peer, and has their blocks and any checkpoint too.
// The slot is cut back to whole blocks, since nothing can be imported after a partial one.
func (kv *KV) Extend(tokens []int32) error {
	kv.Chain = kv.Chain.Extended(tokens).WithCheckpoints(kv.loader.Engine.Info().Fingerprint.GetCheckpoints())
	for _, peer := range kv.peers {
		peer.End = int32(len(tokens))
	}
	return kv.Truncate(kv.Chain.Boundary(kv.Length))
}

// Truncate drops the slot's KV from a position on. The slot may then lack its checkpoint.
func (kv *KV) Truncate(length int) error {
	if length == kv.Length {
		return nil
	}
	if err := kv.loader.Engine.Truncate(kv.Slot, length); err != nil {
		return err
	}
	kv.Length = length
	kv.LacksCheckpoint = kv.loader.Engine.NeedsCheckpoint(kv.Slot)
	return nil
}

// importFrom imports a source's blocks until it has none left, the budget of bytes is spent, or the engine refuses one.
func (kv *KV) importFrom(from source, budget *int) error {
	for *budget > 0 && kv.ctx.Err() == nil {
		block, ok := from.peek()
		if !ok {
			return nil
		}
		*budget -= len(block.Data)
		if err := kv.importBlock(block.Extent, block.Data); err != nil {
			return err
		}
		from.pop(block)
	}
	return nil
}

// importBlock puts a block or a checkpoint into the slot, in place of any KV from its start on.
// A block that the engine refuses is deleted from the store, so that it is computed anew.
func (kv *KV) importBlock(block kvtransfer.Extent, data []byte) error {
	started := time.Now()
	err := kv.Truncate(block.Start)
	if err == nil {
		err = engine.ImportBlock(kv.loader.Engine, kv.Slot, block, data)
	}
	if err != nil {
		kv.importFailed = true
		// The transfer's queue pins the block, and a pinned block cannot be deleted.
		kv.endTransfer()
		kv.loader.Store.Delete(block.Key)
		if kv.LacksCheckpoint || block.IsCheckpoint() {
			kv.clear()
		}
		return fmt.Errorf("import KV: %w", err)
	}
	if kv.saved == block.Start && block.Tokens() == kvtransfer.BlockTokens {
		kv.saved = block.End
	}
	if block.IsCheckpoint() {
		kv.lastCheckpoint = block.End
	}
	kv.Length = block.End
	kv.LacksCheckpoint = kv.loader.Engine.NeedsCheckpoint(kv.Slot)
	kv.Stats.LastGrowth = time.Now()
	kv.Stats.Importing += kv.Stats.LastGrowth.Sub(started)
	return nil
}

// StartPrefetch starts a transfer if the disk or a peer has more of the prompt than memory does, and reports whether it did.
func (kv *KV) StartPrefetch() bool {
	end := kv.Chain.Len()
	if kv.Length != kv.Chain.Boundary(kv.Length) {
		return false
	}
	inMemory := kv.matchIn(store.InMemory)
	onDisk := kv.matchIn(store.InMemoryOrOnDisk)
	batch := int(kv.loader.Engine.Info().Capacity.GetBatchTokens())
	useDisk := sched.DiskBeatsPrefill(kv.loader.Engine.Costs(), batch, inMemory, onDisk, end)

	diskHasMore := useDisk && onDisk > inMemory
	peerHasMore := slices.ContainsFunc(kv.peers, func(peer *batonv1.CacheSource) bool { return int(peer.GetEnd()) > inMemory })
	if !diskHasMore && !peerHasMore {
		return false
	}
	peers := kv.peers
	refs := kv.Refs
	marks := kv.marks
	kv.startTransfer(useDisk, func(ctx context.Context, f *fetcher) { f.prefetch(ctx, peers, refs, marks) })
	return true
}

// StartHandOff starts a transfer from the prefill worker whose lease comes on a channel. With a nil lease, the transfer
// ends after the blocks that this worker has cached.
func (kv *KV) StartHandOff(leaseReply <-chan *batonv1.Lease) {
	useDisk := sched.DiskBeatsLink(kv.loader.Engine.Costs())
	kv.startTransfer(useDisk, func(ctx context.Context, f *fetcher) { f.handOff(ctx, leaseReply) })
	kv.transfer.isHandOff = true
}

// startTransfer runs fill in the fetcher's goroutine.
// Each block that it queues changes the store, which wakes the loop to import it with Load.
func (kv *KV) startTransfer(useDisk bool, fill func(context.Context, *fetcher)) {
	ctx, cancel := context.WithCancel(kv.ctx)
	f := &fetcher{loader: kv.loader, chain: kv.Chain, tiers: store.InMemory, into: kv.Refs.NewQueue(), position: kv.Length}
	if useDisk {
		f.tiers = store.InMemoryOrOnDisk
	}
	t := &transfer{fetcher: f, cancel: cancel, started: time.Now(), done: make(chan struct{}), stats: &kv.Stats}
	kv.transfer = t
	kv.loader.transfers.Go(func() {
		fill(ctx, f)
		close(t.done)
		f.loader.Wake()
	})
}

// Outcome says how far a transfer has got.
type Outcome struct {
	// Ended is set once no more blocks will come.
	Ended bool
	// PullErr is why a hand-off's pull failed, and ImportErr why the engine refused one of its blocks.
	PullErr, ImportErr error
}

// Load imports the blocks that the transfer under way has brought, while the budget of bytes lasts.
// A prefetch has no errors to return: what it could not bring is simply computed, and Stats has the reasons.
func (kv *KV) Load(budget *int) Outcome {
	t := kv.transfer
	// This is read before the queue, so that every block which did arrive is imported before the transfer counts as ended.
	filled := t.isDone()
	err := kv.importFrom(t, budget)
	_, blocksLeft := t.peek()

	outcome := Outcome{Ended: true}
	switch {
	case err != nil && t.isHandOff:
		outcome.ImportErr = err
	case err != nil:
		kv.Stats.addFailure(err)
	case t.isHandOff && kv.IsComplete():
		// Whether the pull ends cleanly no longer matters.
	case filled && !blocksLeft:
		outcome.PullErr = t.fetcher.pullErr
		for _, err := range t.fetcher.cacheErrs {
			kv.Stats.addFailure(err)
		}
	default:
		return Outcome{}
	}
	if !t.isHandOff && kv.Stats.FirstChunk.IsZero() {
		kv.Stats.LastGrowth = time.Now()
		kv.Stats.addLoading(t.started)
	}
	kv.endTransfer()
	return outcome
}

func (kv *KV) endTransfer() {
	if kv.transfer != nil {
		kv.transfer.cancel()
		kv.transfer.fetcher.into.Close()
		kv.transfer = nil
	}
}

// Save puts the blocks of the first end tokens into the store. It stops where they would only evict each other.
// A failed export only costs time later, so it goes into Stats.
//
// Each export takes its predicted time from secondsLeft. Save returns false if it stopped for lack of time.
func (kv *KV) Save(end int, secondsLeft *float64) (done bool) {
	room := kv.loader.Store.Capacity()
	for position := kv.saved; position < end && room > 0; {
		block := kv.Chain.Block(position, end)
		size, inTime := kv.saveBlock(block, secondsLeft)
		if !inTime {
			kv.saved = max(kv.saved, block.Start)
			return false
		}
		if size == 0 {
			break
		}
		position = block.End
		room -= int64(size)
	}
	kv.saved = max(kv.saved, kv.Chain.Boundary(end))
	return true
}

// saveBlock exports a block or a checkpoint into the store, unless it is there. It returns the size, which is 0 after a failure.
func (kv *KV) saveBlock(block kvtransfer.Extent, secondsLeft *float64) (size int, inTime bool) {
	if kv.Corrupt {
		return 0, true
	}
	if data, stored := kv.Refs.Get(block.Key); stored {
		return len(data), true
	}
	costs := kv.loader.Engine.Costs()
	seconds := cost.ExportTime(costs, block.Tokens())
	if block.IsCheckpoint() {
		seconds = costs.GetCheckpointCopy()
	}
	if seconds > *secondsLeft {
		return 0, false
	}
	*secondsLeft -= seconds
	data, err := engine.ExportBlock(kv.loader.Engine, kv.Slot, block)
	if err != nil {
		kv.Stats.addFailure(fmt.Errorf("export KV: %w", err))
		return 0, true
	}
	kv.Refs.Put(block, data)
	return len(data), true
}

// SaveCheckpoint puts the slot's checkpoint into the store, if it has one, with the partial block that ends there.
// The full blocks are left to Save. It takes its time as Save does, and returns false if there was too little.
func (kv *KV) SaveCheckpoint(secondsLeft *float64) (done bool) {
	// A slot is longer than its chain if its request ended during an engine call.
	if !kv.Chain.HasCheckpoints() || kv.LacksCheckpoint || kv.Length == 0 || kv.Length > kv.Chain.Len() {
		return true
	}
	kv.lastCheckpoint = kv.Length
	if kv.Length != kv.Chain.Boundary(kv.Length) {
		if _, inTime := kv.saveBlock(kv.Chain.Block(kv.Length-1, kv.Length), secondsLeft); !inTime {
			return false
		}
	}
	_, inTime := kv.saveBlock(kv.Chain.Checkpoint(kv.Length), secondsLeft)
	return inTime
}

// CheckpointPays reports whether a checkpoint at the slot's end would save a later request enough.
func (kv *KV) CheckpointPays() bool {
	return kv.Chain.HasCheckpoints() && kv.loader.checkpoints().Pays(kv.lastCheckpoint, kv.Length)
}

// NextCheckpoint returns where a prefill should take its next checkpoint, or 0 for nowhere. start is what Match has returned.
func (kv *KV) NextCheckpoint(start int) int {
	if !kv.Chain.HasCheckpoints() || kv.transient {
		return 0
	}
	last := kv.lastCheckpoint
	if start != kv.Length || kv.LacksCheckpoint {
		last = start
	}
	// Where this prompt diverges from an earlier one, a third is likely to do so too.
	blocks := kv.loader.Store
	end := kv.Chain.Len()
	shared := blocks.MatchBlocks(store.InMemoryOrOnDisk, kv.Chain, kv.Chain.Boundary(start), end)
	_, divergence := blocks.PartialMatch(kv.Chain, kv.Chain.Boundary(shared))
	return kv.loader.checkpoints().Next(last, start, end, append(slices.Clip(kv.marks), max(shared, divergence)))
}

// IsMarked reports whether the request wants a checkpoint at a position.
func (kv *KV) IsMarked(position int) bool { return slices.Contains(kv.marks, position) }

// RenewCheckpoints refers to the checkpoints that the store has at the request's marks. A long chat restores
// only its latest, but the one after its system prompt has to stay for new chats, and cache_control has to renew it.
func (kv *KV) RenewCheckpoints() {
	for _, mark := range kv.marks {
		if _, stored := kv.Refs.Get(kv.Chain.Checkpoint(mark).Key); stored {
			kv.Refs.Get(kv.Chain.Block(mark-1, mark).Key)
		}
	}
}

// Unsaved returns how many of the first end tokens Save has yet to put into the store.
func (kv *KV) Unsaved(end int) int { return end - kv.saved }

// ForgetSaved makes the next Save start from the first block, since blocks that were saved earlier may have been evicted.
// What it saves will be read back, so it is protected even if it is redundant.
func (kv *KV) ForgetSaved() {
	kv.saved = 0
	kv.Refs.Protect()
}
