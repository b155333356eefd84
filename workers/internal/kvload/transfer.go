package kvload

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/telemetry"
)

// transfer is the loop's side of blocks that a fetcher is getting for one sequence. It implements the source interface.
type transfer struct {
	// Of the fetcher's fields, the loop uses only the queue until done is closed.
	fetcher   *fetcher
	done      chan struct{}
	cancel    context.CancelFunc
	isHandOff bool
	started   time.Time
	stats     *Stats
}

func (t *transfer) isDone() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

func (t *transfer) peek() (kvtransfer.Block, bool) {
	block, ok := t.fetcher.into.Peek()
	if ok {
		t.stats.beforeImport(block)
	}
	return block, ok
}

func (t *transfer) pop(block kvtransfer.Block) {
	t.fetcher.into.Pop()
	t.fetcher.loader.Engine.Arrived(block)
	t.stats.afterImport(block)
}

// fetcher is the goroutine's side of a transfer. It fills a queue with a chain's blocks, in order.
type fetcher struct {
	loader *Loader
	chain  kvtransfer.Chain
	// tiers are where this worker's own blocks are read from.
	tiers store.Tiers
	into  *store.Queue
	// position is the end of the blocks that have been queued.
	position int
	// cacheErrs are failures to get cached blocks, and pullErr is the failure of a hand-off.
	cacheErrs []error
	pullErr   error
}

// handOff queues the blocks that this worker has cached, and then pulls the rest from the prefill worker.
func (f *fetcher) handOff(ctx context.Context, leaseReply <-chan *batonv1.Lease) {
	// The last block always comes from the job, because its header has the job's final times and cache hits.
	f.loadLocal(ctx, f.chain.Boundary(f.matchBlocks(f.position, f.chain.Len()-1)))

	var lease *batonv1.Lease
	select {
	case lease = <-leaseReply:
	case <-ctx.Done():
	}
	if lease == nil {
		return
	}
	prefiller := rpc.Peer{Address: lease.GetAddress(), Incarnation: lease.GetJob().GetIncarnation()}
	f.pullErr = f.callPeer(ctx, "pull KV", prefiller, func(ctx context.Context, conn grpc.ClientConnInterface) error {
		return f.loader.Puller.Pull(ctx, conn, lease, f.chain, f.position, f.into)
	})
}

// prefetch queues as much of the chain as this worker and the peers have between them. The peers are in the order of their ends.
// marks are the positions at which the request's earlier workers may have taken checkpoints.
func (f *fetcher) prefetch(ctx context.Context, peers []*batonv1.CacheSource, refs *store.Refs, marks []int) {
	limit := f.chain.Len()
	// answering are the peers that have not failed. One that has no further block may still have a checkpoint.
	var answering []*batonv1.CacheSource
	for i, peer := range peers {
		end := min(int(peer.GetEnd()), limit)
		if end <= f.match(f.position, limit) {
			answering = append(answering, peer)
			continue
		}
		// Nothing can follow a partial block, so a peer's is taken only if no other source goes on from there.
		if i+1 < len(peers) || f.match(f.chain.Boundary(end), limit) >= end {
			end = f.chain.Boundary(end)
		}
		f.loadLocal(ctx, f.chain.Boundary(f.matchBlocks(f.position, end)))
		blocks := f.blocksUpTo(end)
		count, err := f.fetchFrom(ctx, peer, blocks)
		f.advance(blocks[:count], err)
		if err == nil {
			answering = append(answering, peer)
		}
	}
	f.loadLocal(ctx, f.match(f.position, limit))
	if f.chain.HasCheckpoints() {
		f.loadCheckpoint(ctx, answering, marks)
	} else if f.position < limit {
		refs.LoadPartialMatch(f.chain, f.chain.Boundary(f.position))
	}
}

// loadCheckpoint queues the last checkpoint that the queued blocks lead to. That is usually at their end. But a peer may have
// evicted that one, and a worker that drains may have gone past it, so the peers are also asked for those at the marks.
func (f *fetcher) loadCheckpoint(ctx context.Context, peers []*batonv1.CacheSource, marks []int) {
	local := f.loader.Store.LastCheckpoint(f.tiers, f.chain, f.position)
	for _, peer := range slices.Backward(peers) {
		positions := append(slices.Clone(marks), int(peer.GetEnd()))
		slices.Sort(positions)
		for _, position := range slices.Backward(slices.Compact(positions)) {
			if position <= local || position > f.position {
				continue
			}
			count, err := f.fetchFrom(ctx, peer, []kvtransfer.Extent{f.chain.Checkpoint(position)})
			if count > 0 {
				return
			}
			if err != nil {
				f.advance(nil, err)
				break
			}
		}
	}
	if local > 0 {
		_, err := f.into.Load(ctx, []kvtransfer.Extent{f.chain.Checkpoint(local)})
		f.advance(nil, err)
	}
}

// match returns how far this worker's own store continues the chain, and matchBlocks how far its blocks alone do.
func (f *fetcher) match(from, limit int) int {
	return f.loader.Store.Match(f.tiers, f.chain, from, limit)
}

func (f *fetcher) matchBlocks(from, limit int) int {
	return f.loader.Store.MatchBlocks(f.tiers, f.chain, from, limit)
}

// loadLocal queues blocks from this worker's own store, up to end.
func (f *fetcher) loadLocal(ctx context.Context, end int) {
	blocks := f.blocksUpTo(end)
	count, err := f.into.Load(ctx, blocks)
	f.advance(blocks[:count], err)
}

// fetchFrom queues blocks from a peer's cache, and returns how many came.
func (f *fetcher) fetchFrom(ctx context.Context, source *batonv1.CacheSource, blocks []kvtransfer.Extent) (count int, err error) {
	if len(blocks) == 0 {
		return 0, nil
	}
	start, end := blocks[0].Start, blocks[len(blocks)-1].End
	if start == end {
		// A checkpoint saves computing all the tokens before it.
		start = 0
	}
	engine := f.loader.Engine
	ctx, cancel := context.WithTimeout(ctx, sched.FetchTimeout(engine.Costs(), int(engine.Info().Capacity.GetBatchTokens()), start, end))
	defer cancel()
	peer := rpc.Peer{Address: source.GetAddress(), Incarnation: source.GetIncarnation()}
	err = f.callPeer(ctx, "fetch cached KV", peer, func(ctx context.Context, conn grpc.ClientConnInterface) (err error) {
		count, err = f.loader.Puller.Fetch(ctx, conn, source, blocks, f.into)
		return err
	})
	return count, err
}

// blocksUpTo returns the blocks that can be queued next. There are none after a partial block.
func (f *fetcher) blocksUpTo(end int) []kvtransfer.Extent {
	if f.position != f.chain.Boundary(f.position) {
		return nil
	}
	return f.chain.Blocks(f.position, end)
}

func (f *fetcher) advance(queued []kvtransfer.Extent, err error) {
	if len(queued) > 0 {
		f.position = queued[len(queued)-1].End
	}
	if err != nil {
		f.cacheErrs = append(f.cacheErrs, err)
	}
}

// callPeer runs call on a pooled connection to another worker, inside a span.
func (f *fetcher) callPeer(
	ctx context.Context, spanName string, peer rpc.Peer, call func(context.Context, grpc.ClientConnInterface) error,
) (err error) {
	// The peer's span must not be a child of this one, which is lost if this worker is killed.
	_, span := telemetry.Start(ctx, spanName,
		trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(attribute.String("server.address", peer.Address)))
	defer func() { telemetry.End(span, cmp.Or(ctx.Err(), err)) }()
	conn, release, err := f.loader.Peers.Get(peer)
	if err != nil {
		return err
	}
	defer release()
	return call(ctx, conn)
}
