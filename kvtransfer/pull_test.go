package kvtransfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func TestTransferLargerThanBothStores(t *testing.T) {
	const capacity = 2 << 20
	for _, size := range []int{1, frameBytes - 1, frameBytes, frameBytes + 1, 3*frameBytes + 7} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			l, tokens := newLink(t, size, capacity, time.Hour), counting(12*BlockTokens+5)
			lease := l.grant("job", tokens)
			queue, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
			l.move(lease, queue, tokens, func() {
				if held := max(l.from.Usage().Memory, l.to.Usage().Memory); held > capacity+int64(size) {
					t.Fatalf("a store holds %d bytes", held)
				}
			})
			testkit.Check(t, testkit.Receive(t, "the pull's end", result))
			testkit.Eventually(t, "no block is pinned", func() bool { return l.from.Usage().Pinned+l.to.Usage().Pinned == 0 })
		})
	}
}

func TestABlockTravelsBeforeTheNextExists(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), counting(200)
	lease := l.grant("job", tokens)
	queue, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	l.offer(lease)
	testkit.Eventually(t, "the first block has arrived", func() bool { _, ok := queue.Peek(); return ok })
	lease.Fail(errors.New("the engine broke"))
	testkit.WantError(t, testkit.Receive(t, "the pull's end", result), "the engine broke")
}

func TestALatePullerLearnsWhyItsJobFailed(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), counting(200)
	lease := l.grant("job", tokens)
	l.offer(lease)
	lease.Fail(errors.New("the engine broke"))
	l.wantEnded(lease, "the engine broke")
	_, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	testkit.WantError(t, testkit.Receive(t, "the pull's end", result), "the engine broke")
	if l.server.find(jobID("job")) != nil {
		t.Error("the server still has the lease")
	}
}

func TestTokensCanComeWithThePull(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), counting(130)
	lease := testkit.Must(l.server.Grant(t.Context(), &batonv1.PrefillJob{Id: jobID("job"), Fingerprint: testPrint, TokenCount: 130}, acceptAll))
	ticket := &batonv1.Lease{Job: jobID("job"), NeedsTokens: true}
	_, result := l.pull(t.Context(), ticket, tokens[:100])
	testkit.WantError(t, testkit.Receive(t, "the refusal", result), "announced 130 tokens and has 100")
	queue, result := l.pull(t.Context(), ticket, tokens)
	l.move(lease, queue, tokens, func() {})
	testkit.Check(t, testkit.Receive(t, "the pull's end", result))
}

func TestStalledTransferLeavesRoomForOthers(t *testing.T) {
	l := newLink(t, 1000, 10_000, time.Hour)
	stalled := l.grant("stalled", testkit.Prompt(1, 50*BlockTokens))
	testkit.Eventually(t, "the stalled job has used its room", func() bool { return !l.offer(stalled) })
	tokens := counting(30 * BlockTokens)
	lease := l.grant("job", tokens)
	queue, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	l.move(lease, queue, tokens, func() {})
	testkit.Check(t, testkit.Receive(t, "the pull's end", result))
}

func TestEqualBlocksShareOneCopy(t *testing.T) {
	l := newLink(t, 1000, 1<<20, time.Hour)
	first, second := l.grant("first", counting(64)), l.grant("second", counting(64))
	l.offer(first)
	l.offer(second)
	first.queue.Close()
	if block, _ := second.queue.Peek(); l.from.Usage().Pinned != 1000 || len(block.Data) != 1000 {
		t.Errorf("the store holds %d bytes, and the block has %d", l.from.Usage().Pinned, len(block.Data))
	}
}

func TestEveryEndOfALeaseFreesItsBlocks(t *testing.T) {
	const soon = 20 * time.Millisecond
	tokens := counting(40 * BlockTokens)
	t.Run("unclaimed", func(t *testing.T) {
		l := newLink(t, 100, 1<<20, soon)
		lease := l.grant("job", tokens)
		l.offer(lease)
		l.wantEnded(lease, "before anyone pulled")
		_, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
		testkit.WantError(t, testkit.Receive(t, "the refusal", result), "expired")
	})
	t.Run("cancelled", func(t *testing.T) {
		l := newLink(t, 100, 1<<20, time.Hour)
		lease := l.grant("job", tokens)
		l.offer(lease)
		l.server.Cancel(jobID("job"))
		l.wantEnded(lease, "cancelled")
	})
	for name, leaves := range map[string]bool{"puller leaves": true, "puller stalls": false} {
		t.Run(name, func(t *testing.T) {
			l := newLink(t, 1<<20, 1<<20, time.Hour)
			lease, cause := l.grant("job", tokens), "cancelled"
			if !leaves {
				lease.timeToLive, cause = soon, "stopped reading"
			}
			ctx, leave := context.WithCancel(t.Context())
			defer leave()
			queue, _ := l.pull(ctx, &batonv1.Lease{Job: jobID("job")}, tokens)
			testkit.Eventually(t, "the lease has ended", func() bool {
				if _, arrived := queue.Peek(); arrived && leaves {
					leave()
				}
				l.offer(lease)
				return lease.Context().Err() != nil
			})
			l.wantEnded(lease, cause)
		})
	}
}

func TestOnlyTheRightPullerIsServed(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), counting(130)
	lease := l.grant("job", tokens)
	try := func(job *batonv1.JobID, model Model) error {
		return Puller{Model: model}.Pull(t.Context(), l.conn, &batonv1.Lease{Job: job, Address: "there:1"}, chainOf(tokens), 0, l.to.NewHold(nil).NewQueue())
	}
	testkit.WantError(t, try(&batonv1.JobID{RequestId: "job", Incarnation: "earlier"}, l.model), "another worker process", "there:1")
	testkit.WantError(t, try(&batonv1.JobID{RequestId: "job", Attempt: 1, Incarnation: "here"}, l.model), "expired")
	testkit.WantError(t, try(jobID("job"), Model{Fingerprint: &batonv1.Fingerprint{Weights: "x"}}), "differ in weights")

	queue, _ := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	l.offer(lease)
	testkit.Eventually(t, "the first block has arrived", func() bool { _, ok := queue.Peek(); return ok })
	testkit.WantError(t, try(jobID("job"), l.model), "already has a puller")
	l.move(lease, queue, tokens, func() {})
}

// scripted answers a pull with plain protobuf messages, as another implementation would.
type scripted struct {
	batonv1.UnimplementedKVServiceServer
	header *batonv1.BlockHeader
	frames [][]byte
}

func (s *scripted) Pull(_ *batonv1.PullRequest, stream grpc.ServerStreamingServer[batonv1.PullResponse]) error {
	err := stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Header{Header: s.header}})
	for _, data := range s.frames {
		err = errors.Join(err, stream.Send(&batonv1.PullResponse{Kind: &batonv1.PullResponse_Data{Data: data}}))
	}
	return err
}

func TestOnlyVerifiedBlocksEnterTheQueue(t *testing.T) {
	tokens, model := counting(64), Model{Fingerprint: testPrint, BlockBytes: 6}
	key := blocksOf(testPrint, "", tokens)[0].Key
	good := &batonv1.BlockHeader{Key: key[:], End: 64, Size: 6, Checksum: checksum([]byte("abcdef")), KvType: "f16"}
	for _, c := range []struct {
		want   string
		damage func(*scripted)
	}{
		{"", func(*scripted) {}},
		{"fails its checksum", func(s *scripted) { s.frames[1] = []byte("dEf") }},
		{"fails its checksum", func(s *scripted) { s.frames[0], s.frames[1] = s.frames[1], s.frames[0] }},
		{"ended early", func(s *scripted) { s.frames = s.frames[:1] }},
		{"does not fit", func(s *scripted) { s.frames[1] = []byte("defg") }},
		{"does not fit", func(s *scripted) { s.frames[1] = nil }},
		{"in place of 0 to 64", func(s *scripted) { s.header.Start, s.header.End = 64, 128 }},
		{"another prompt or model", func(s *scripted) { s.header.Key = make([]byte, len(key)) }},
		{"another kv_type", func(s *scripted) { s.header.KvType = "q8_0" }},
		{"kv_rotation", func(s *scripted) { s.header.KvRotation = true }},
		{"6 at most", func(s *scripted) { s.header.Size = 1 << 50 }},
		{"claims -1 bytes", func(s *scripted) { s.header.Size = -1 }},
	} {
		script := &scripted{header: proto.CloneOf(good), frames: [][]byte{[]byte("abc"), []byte("def")}}
		c.damage(script)
		store := NewStore(1<<20, 0.25, func() {})
		queue := store.NewHold(nil).NewQueue()
		err := Puller{Model: model}.Pull(t.Context(), dial(t, script), nil, chainOf(tokens), 0, queue)
		block, entered := queue.Peek()
		if c.want == "" {
			if err != nil || !bytes.Equal(block.Data, []byte("abcdef")) {
				t.Errorf("a sound block gave %q and %v", block.Data, err)
			}
			continue
		}
		testkit.WantError(t, err, c.want)
		if entered || store.Usage().Pinned != 0 {
			t.Errorf("%s: the store still holds %d bytes", c.want, store.Usage().Pinned)
		}
	}
}
