package line

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/telemetry"
)

// A peer is given up after fetchGrace and twice the time that computing its blocks would take.
const fetchGrace = 2 * time.Second

// gather feeds a member if the disk or a peer has more for it than memory does.
func (l *Line[M]) gather(m M) {
	s, chain := m.seat(), m.Chain()
	s.gathered = true
	end, reach := len(chain.Tokens()), l.Store.Reach
	inMemory, onDisk := reach(chain, 0, end), l.Store.ReachWithDisk(chain, 0, end)
	if float64(onDisk-inMemory)*l.Engine.Costs().GetDiskToken() <= l.prefillTime(inMemory, end)-l.prefillTime(onDisk, end) {
		reach = l.Store.ReachWithDisk
	}
	further := func(source *batonv1.CacheSource) bool { return int(source.GetEnd()) > inMemory }
	if s.Cached > 0 || reach(chain, 0, end) == inMemory && !slices.ContainsFunc(s.Sources, further) {
		return
	}
	g := &gathering{kit: l.Kit, chain: chain, reach: reach, prefillTime: l.prefillTime}
	sources := s.Sources
	l.startFeed(m, false, func(ctx context.Context, into *kvtransfer.Queue) outcome {
		g.into = into
		g.run(ctx, sources)
		return g.outcome
	})
}

// gathering fills a queue with a chain's cached blocks.
type gathering struct {
	kit         Kit
	chain       kvtransfer.Chain
	reach       func(c kvtransfer.Chain, from, limit int) int
	prefillTime func(from, end int) float64
	into        *kvtransfer.Queue
	// at is the end of the blocks so far. Nothing can follow a short block.
	at int
	outcome
}

func (g *gathering) run(ctx context.Context, sources []*batonv1.CacheSource) {
	chain, limit := g.chain, len(g.chain.Tokens())
	for i, source := range sources {
		own, end := g.reach(chain, g.at, limit), min(int(source.GetEnd()), limit)
		if end <= own {
			continue
		}
		if i+1 < len(sources) || g.reach(chain, chain.Boundary(end), limit) >= end {
			end = chain.Boundary(end)
		}
		g.load(ctx, chain.Boundary(own))
		g.advance(end, func(blocks []kvtransfer.Extent) (count int, err error) {
			ctx, cancel := context.WithTimeout(ctx, fetchGrace+cost.Duration(2*g.prefillTime(g.at, end)))
			defer cancel()
			err = g.kit.withPeer(ctx, "fetch cached KV", source.GetAddress(), source.GetIncarnation(), func(ctx context.Context, peer grpc.ClientConnInterface) error {
				count, err = g.kit.Puller.Fetch(ctx, peer, source, blocks, g.into)
				return err
			})
			return count, err
		})
	}
	g.load(ctx, g.reach(chain, g.at, limit))
	if g.at < limit {
		g.into.LoadNearest(chain, chain.Boundary(g.at))
	}
}

func (g *gathering) load(ctx context.Context, end int) {
	g.advance(end, func(blocks []kvtransfer.Extent) (int, error) { return g.into.Load(ctx, blocks) })
}

func (g *gathering) advance(end int, get func([]kvtransfer.Extent) (int, error)) {
	if end <= g.at || g.at != g.chain.Boundary(g.at) {
		return
	}
	blocks := g.chain.Blocks(g.at, end)
	count, err := get(blocks)
	if count > 0 {
		g.at = blocks[count-1].End
	}
	if err != nil {
		g.missed = append(g.missed, err)
	}
}

func (k Kit) withPeer(ctx context.Context, name, address, incarnation string, use func(context.Context, grpc.ClientConnInterface) error) (err error) {
	ctx, span := telemetry.Start(ctx, name, trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(attribute.String("server.address", address)))
	defer func() { telemetry.End(span, cmp.Or(ctx.Err(), err)) }()
	peer, release, err := k.Peers.Get(rpc.Peer{Address: address, Incarnation: incarnation})
	if err != nil {
		return err
	}
	defer release()
	return use(ctx, peer)
}

// HandOff feeds a seated member the blocks that this worker has and it lacks, and then the rest from
// the lease that comes on leases. A nil lease leaves the rest to local prefill.
func (l *Line[M]) HandOff(m M, leases <-chan *batonv1.Lease) {
	chain, costs := m.Chain(), l.Engine.Costs()
	g := &gathering{kit: l.Kit, chain: chain, reach: l.Store.Reach, at: m.seat().Cached}
	if costs.GetDiskToken() <= costs.GetLinkToken() {
		g.reach = l.Store.ReachWithDisk
	}
	l.startFeed(m, true, func(ctx context.Context, into *kvtransfer.Queue) outcome {
		// The last block always comes from the job, with its account.
		g.into = into
		g.load(ctx, chain.Boundary(g.reach(chain, g.at, len(chain.Tokens())-1)))
		select {
		case lease := <-leases:
			if lease != nil {
				g.abandoned = l.withPeer(ctx, "pull KV", lease.GetAddress(), lease.GetJob().GetIncarnation(), func(ctx context.Context, peer grpc.ClientConnInterface) error {
					return l.Puller.Pull(ctx, peer, lease, chain, g.at, into)
				})
			}
		case <-ctx.Done():
		}
		return g.outcome
	})
}
