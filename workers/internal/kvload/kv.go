// Package kvload moves a sequence's KV between the block store and an in-process engine.
//
// KV that need not be computed comes from one of four places: the store's memory tier, its disk tier, a peer's
// cache, or a prefill worker's hand-off. Memory is read directly. For the other three, a goroutine fills a queue
// while the worker's loop goes on (transfer.go). Either way, the loop imports the blocks from a source.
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
func (l *Loader) New(ctx context.Context, plan *batonv1.CachePlan) *KV {
	return &KV{Refs: l.Store.NewRefs(plan), Slot: sched.NoSlot, loader: l, ctx: ctx, peers: plan.GetSources()}
}

// KV is one sequence's KV in the engine and in the store. Only the worker's loop may use it.
type KV struct {
	// Chain has the tokens whose KV the sequence needs, with the prefix hashes that are the keys of their blocks.
	// Those are all its tokens but the last, which the next decode step runs.
	Chain kvtransfer.Chain
	Refs  *store.Refs
	// Slot is the engine's slot, and Length counts the tokens whose KV is in it.
	Slot, Length int
	// Corrupt is set after a failed engine call, when the slot's content must not be saved.
	Corrupt bool
	Stats   Stats

	loader *Loader
	ctx    context.Context
	// peers are the workers that the router found to have more of the prompt cached.
	peers []*batonv1.CacheSource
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
func (kv *KV) ExpectHits() int {
	kv.expectedHits = kv.loader.Store.MatchWithDisk(kv.Chain, 0, kv.Chain.Len())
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
	kv.loader.Engine.Clear(kv.Slot)
	kv.Slot = sched.NoSlot
	kv.Length = 0
	kv.saved = 0
}

// Match returns the length that the slot can reach with the blocks in memory.
func (kv *KV) Match() int {
	if kv.importFailed {
		return kv.Length
	}
	return max(kv.Length, kv.loader.Store.Match(kv.Chain, kv.Chain.Boundary(kv.Length), kv.Chain.Len()))
}

// Restore imports blocks from memory up to a position, while the budget of bytes lasts.
func (kv *KV) Restore(end int, budget *int) {
	defer kv.Stats.addLoading(time.Now())
	if err := kv.importFrom(memorySource{kv, end}, budget); err != nil {
		kv.Stats.addFailure(err)
	}
}

// memorySource yields the blocks of the store's memory tier that take a slot up to end.
type memorySource struct {
	kv  *KV
	end int
}

func (m memorySource) peek() (b kvtransfer.Block, ok bool) {
	if m.kv.Length >= m.end {
		return b, false
	}
	b.Extent = m.kv.Chain.Block(m.kv.Length, m.end)
	b.Data, ok = m.kv.Refs.Get(b.Key)
	return b, ok
}

func (memorySource) pop(kvtransfer.Block) {}

// ReusePartialBlock continues the slot with the beginning of another prompt's block, if enough of that matches.
// The whole block is imported before the rest is cut off, so it must end within maxLength.
func (kv *KV) ReusePartialBlock(maxLength int) {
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
		kv.loader.Engine.Clear(kv.Slot)
		kv.Length = 0
	}
}

// Extend lengthens the chain by the tokens that a live migration's source has generated meanwhile. That source is the sequence's
// peer, and has their blocks too. The slot is cut back to whole blocks, since nothing can be imported after a partial one.
func (kv *KV) Extend(tokens []int32) error {
	kv.Chain = kv.Chain.Extended(tokens)
	for _, peer := range kv.peers {
		peer.End = int32(len(tokens))
	}
	return kv.Truncate(kv.Chain.Boundary(kv.Length))
}

// ImportPrompt fills the empty slot with the KV of a whole prompt, which another choice of the same request has exported.
func (kv *KV) ImportPrompt(state []byte, tokens int) error {
	if err := kv.loader.Engine.Import(kv.Slot, 0, tokens, state); err != nil {
		return err
	}
	kv.Length = tokens
	kv.saved = kv.Chain.Boundary(tokens)
	return nil
}

// Truncate drops the slot's KV from a position on.
func (kv *KV) Truncate(length int) error {
	switch length {
	case kv.Length:
	case 0:
		// Clear also works for a model whose state cannot be truncated.
		kv.loader.Engine.Clear(kv.Slot)
	default:
		if err := kv.loader.Engine.Truncate(kv.Slot, length); err != nil {
			return err
		}
	}
	kv.Length = length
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

// importBlock puts a block into the slot, in place of any KV from its start on.
// A block that the engine refuses is deleted from the store, so that it is computed anew.
func (kv *KV) importBlock(block kvtransfer.Extent, data []byte) error {
	started := time.Now()
	err := kv.Truncate(block.Start)
	if err == nil {
		err = kv.loader.Engine.Import(kv.Slot, block.Start, block.End, data)
	}
	if err != nil {
		kv.importFailed = true
		// The transfer's queue pins the block, and a pinned block cannot be deleted.
		kv.endTransfer()
		kv.loader.Store.Delete(block.Key)
		return fmt.Errorf("import KV: %w", err)
	}
	if kv.saved == block.Start && block.Tokens() == kvtransfer.BlockTokens {
		kv.saved = block.End
	}
	kv.Length = block.End
	kv.Stats.LastGrowth = time.Now()
	kv.Stats.Importing += kv.Stats.LastGrowth.Sub(started)
	return nil
}

// StartPrefetch starts a transfer if the disk or a peer has more of the prompt than memory does, and reports whether it did.
func (kv *KV) StartPrefetch() bool {
	blocks := kv.loader.Store
	end := kv.Chain.Len()
	if kv.Length != kv.Chain.Boundary(kv.Length) {
		return false
	}
	inMemory := blocks.Match(kv.Chain, kv.Length, end)
	onDisk := blocks.MatchWithDisk(kv.Chain, kv.Length, end)
	batch := int(kv.loader.Engine.Info().Capacity.GetBatchTokens())
	useDisk := sched.DiskBeatsPrefill(kv.loader.Engine.Costs(), batch, inMemory, onDisk, end)

	diskHasMore := useDisk && onDisk > inMemory
	peerHasMore := slices.ContainsFunc(kv.peers, func(peer *batonv1.CacheSource) bool { return int(peer.GetEnd()) > inMemory })
	if !diskHasMore && !peerHasMore {
		return false
	}
	peers := kv.peers
	refs := kv.Refs
	kv.startTransfer(useDisk, func(ctx context.Context, f *fetcher) { f.prefetch(ctx, peers, refs) })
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
	f := &fetcher{loader: kv.loader, chain: kv.Chain, useDisk: useDisk, into: kv.Refs.NewQueue(), position: kv.Length}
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
	case t.isHandOff && kv.Length == kv.Chain.Len():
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
	engine := kv.loader.Engine
	room := kv.loader.Store.Capacity()
	for position := kv.saved; position < end && room > 0 && !kv.Corrupt; {
		block := kv.Chain.Block(position, end)
		data, stored := kv.Refs.Get(block.Key)
		if !stored {
			seconds := cost.ExportTime(engine.Costs(), block.Tokens())
			if seconds > *secondsLeft {
				kv.saved = max(kv.saved, kv.Chain.Boundary(position))
				return false
			}
			*secondsLeft -= seconds
			var err error
			data, err = engine.Export(kv.Slot, block.Start, block.End)
			if err != nil {
				kv.Stats.addFailure(fmt.Errorf("export KV: %w", err))
				break
			}
			kv.Refs.Put(block, data)
		}
		position = block.End
		room -= int64(len(data))
	}
	kv.saved = max(kv.saved, kv.Chain.Boundary(end))
	return true
}

// Unsaved returns how many of the first end tokens Save has yet to put into the store.
func (kv *KV) Unsaved(end int) int { return end - kv.saved }

// ForgetSaved makes the next Save start from the first block, since blocks that were saved earlier may have been evicted.
func (kv *KV) ForgetSaved() { kv.saved = 0 }
