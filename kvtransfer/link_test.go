package kvtransfer

import (
	"bytes"
	"context"
	"net"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// link is both ends of a transfer, joined by real gRPC.
type link struct {
	t        *testing.T
	model    Model
	server   *Server
	from, to *Store
	conn     *grpc.ClientConn
}

func newLink(t *testing.T, blockBytes int, capacity int64, timeToLive time.Duration) *link {
	l := &link{t: t, model: Model{Fingerprint: testPrint, BlockBytes: blockBytes}}
	l.from, l.to = NewStore(capacity, 0.25, func() {}), NewStore(capacity, 0.25, func() {})
	l.server = NewServer(l.from, l.model, "here", timeToLive)
	l.conn = dial(t, l.server)
	return l
}

func dial(t *testing.T, service batonv1.KVServiceServer) *grpc.ClientConn {
	listener := testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	server, pool := rpc.NewServer(nil, nil), rpc.NewBulkPool(nil)
	batonv1.RegisterKVServiceServer(server, service)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	t.Cleanup(pool.Close)
	conn, _, err := pool.Get(rpc.Peer{Address: listener.Addr().String()})
	testkit.Check(t, err)
	return conn
}

func jobID(name string) *batonv1.JobID { return &batonv1.JobID{RequestId: name, Incarnation: "here"} }

func acceptAll([]int32) error { return nil }

func (l *link) grant(name string, tokens []int32) *Lease {
	job := &batonv1.PrefillJob{Id: jobID(name), Fingerprint: testPrint, TokenCount: int32(len(tokens)), Tokens: tokens}
	return testkit.Must(l.server.Grant(l.t.Context(), job, acceptAll))
}

// content differs from block to block, and its period fits no frame.
func (l *link) content(e Extent) []byte {
	return bytes.Repeat(e.Key[:31], l.model.BlockBytes/31+1)[:l.model.BlockBytes]
}

// offer hands on the lease's next block, if there is one and the store has room.
func (l *link) offer(lease *Lease) bool {
	next, ok := lease.Next()
	ok = ok && lease.HasRoom()
	if ok {
		lease.Offer(l.content(next), Progress{})
	}
	return ok
}

func (l *link) pull(ctx context.Context, lease *batonv1.Lease, tokens []int32) (*Queue, <-chan error) {
	queue, result := l.to.NewHold(nil).NewQueue(), make(chan error, 1)
	l.t.Cleanup(queue.Close)
	go func() { result <- Puller{Model: l.model}.Pull(ctx, l.conn, lease, chainOf(tokens), 0, queue) }()
	return queue, result
}

// move offers and takes until every block has arrived whole, and calls watch on the way.
func (l *link) move(lease *Lease, queue *Queue, tokens []int32, watch func()) {
	l.t.Helper()
	for _, want := range blocksOf(testPrint, "", tokens) {
		var got Block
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

func chainOf(tokens []int32) Chain { return NewChain(testPrint, "", tokens) }
