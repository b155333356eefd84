package session

import (
	"bytes"
	"context"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

var testModel = &batonv1.Fingerprint{Weights: "w", Tokenizer: "t", Rope: "r", StateFormat: "s", KvType: "f16"}

func chainOf(tokens []int32) kvtransfer.Chain { return kvtransfer.NewChain(testModel, "", tokens) }

func blocksOf(tokens []int32) []kvtransfer.Extent { return chainOf(tokens).Blocks(0, len(tokens)) }

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// link is both ends of a hand-off, joined by real gRPC. It stands in for the prefill worker's engine.
type link struct {
	t        *testing.T
	model    kvtransfer.Model
	sender   *kvtransfer.Sender
	leases   *Leases
	from, to *store.Store
	conn     *grpc.ClientConn
	// latest is the lease of the latest job.
	latest *Lease
}

func newLink(t *testing.T, blockBytes int, capacity int64, timeToLive time.Duration) *link {
	l := &link{t: t, model: kvtransfer.Model{Fingerprint: testModel, BlockBytes: blockBytes}}
	l.from = store.New(store.Config{Capacity: capacity})
	l.to = store.New(store.Config{Capacity: capacity})
	l.sender = &kvtransfer.Sender{Model: l.model, Incarnation: "here", Cache: l.from}
	self := &batonv1.Worker{Incarnation: "here", Fingerprint: testModel}
	l.leases = NewLeases(t.Context(), LeaseConfig{Backend: l, Self: self, TimeToLive: timeToLive})
	l.conn = testkit.Serve(t, func(server *grpc.Server) { batonv1.RegisterKVServiceServer(server, l.leases.Serving(l.sender)) })
	return l
}

func (l *link) StartPrefill(lease *Lease) (PullHandler, error) {
	l.latest = lease
	return NewBlockStream(lease, BlockStreamConfig{
		Sender: l.sender, Refs: l.from.NewRefs(nil), CheckTokens: func([]int32) error { return nil }, TokensArrived: func() {},
	})
}

func jobID(name string) *batonv1.JobID { return &batonv1.JobID{RequestId: name, Incarnation: "here"} }

func (l *link) take(job *batonv1.PrefillJob) *Lease {
	testkit.Must(l.leases.Take(job))
	return l.latest
}

func (l *link) grant(name string, tokens []int32) *Lease {
	return l.take(&batonv1.PrefillJob{Id: jobID(name), Fingerprint: testModel, TokenCount: int32(len(tokens)), Tokens: tokens})
}

// content differs from block to block, and its period fits no frame.
func (l *link) content(e kvtransfer.Extent) []byte {
	return bytes.Repeat(e.Key[:31], l.model.BlockBytes/31+1)[:l.model.BlockBytes]
}

// offer hands on the lease's next block, if there is one and the store has room.
func (l *link) offer(lease *Lease) bool {
	job := lease.handler.(*BlockStream)
	next, ok := job.Next()
	if ok {
		job.Enqueue(l.content(next), kvtransfer.Progress{})
	}
	return ok
}

func (l *link) pull(ctx context.Context, lease *batonv1.Lease, tokens []int32) (*store.Queue, <-chan error) {
	queue, result := l.to.NewRefs(nil).NewQueue(), make(chan error, 1)
	l.t.Cleanup(queue.Close)
	go func() {
		result <- kvtransfer.Puller{Model: l.model}.Pull(ctx, l.conn, lease, chainOf(tokens), 0, queue)
	}()
	return queue, result
}

// move offers blocks and takes them off the queue until every block has arrived whole, and calls watch on the way.
func (l *link) move(lease *Lease, queue *store.Queue, tokens []int32, watch func()) {
	l.t.Helper()
	for _, want := range blocksOf(tokens) {
		var got kvtransfer.Block
		testkit.Eventually(l.t, "the next block has arrived", func() (ok bool) {
			for l.offer(lease) {
				watch()
			}
			got, ok = queue.Peek()
			return ok
		})
		watch()
		if got.Key != want.Key || !bytes.Equal(got.Data, l.content(want)) {
			l.t.Fatalf("the block at %d arrived as another", want.Start)
		}
		queue.Pop()
	}
}

func (l *link) wantEnded(lease *Lease, cause string) {
	l.t.Helper()
	testkit.Receive(l.t, "the lease's end", lease.Context().Done())
	testkit.WantError(l.t, context.Cause(lease.Context()), cause)
	testkit.Eventually(l.t, "no block is pinned", func() bool { return l.from.Usage().Pinned == 0 })
}
