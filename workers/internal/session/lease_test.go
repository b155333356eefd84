package session

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func TestTransferLargerThanBothStores(t *testing.T) {
	const capacity = 2 << 20
	// This is the most data in one message.
	const frameBytes = 1<<20 - 16
	for _, size := range []int{1, frameBytes - 1, frameBytes, frameBytes + 1, 3*frameBytes + 7} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			l, tokens := newLink(t, size, capacity, time.Hour), testkit.Prompt(0, 12*kvtransfer.BlockTokens+5)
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
	l, tokens := newLink(t, 100, 1<<20, time.Hour), testkit.Prompt(0, 200)
	lease := l.grant("job", tokens)
	queue, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	l.offer(lease)
	testkit.Eventually(t, "the first block has arrived", func() bool { _, ok := queue.Peek(); return ok })
	lease.Fail(errors.New("the engine broke"))
	testkit.WantError(t, testkit.Receive(t, "the pull's end", result), "the engine broke")
}

func TestALatePullerLearnsWhyItsJobFailed(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), testkit.Prompt(0, 200)
	lease := l.grant("job", tokens)
	l.offer(lease)
	lease.Fail(errors.New("the engine broke"))
	l.wantEnded(lease, "the engine broke")
	_, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	testkit.WantError(t, testkit.Receive(t, "the pull's end", result), "the engine broke")
	if l.leases.find(jobID("job")) != nil {
		t.Error("the server still has the lease")
	}
}

func TestTokensCanComeWithThePull(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), testkit.Prompt(0, 130)
	lease := l.take(&batonv1.PrefillJob{Id: jobID("job"), Fingerprint: testModel, TokenCount: 130})
	granted := &batonv1.Lease{Job: jobID("job"), NeedsTokens: true}
	_, result := l.pull(t.Context(), granted, tokens[:100])
	testkit.WantError(t, testkit.Receive(t, "the refusal", result), "announced 130 tokens and has 100")
	queue, result := l.pull(t.Context(), granted, tokens)
	l.move(lease, queue, tokens, func() {})
	testkit.Check(t, testkit.Receive(t, "the pull's end", result))
}

func TestStalledTransferLeavesRoomForOthers(t *testing.T) {
	l := newLink(t, 1000, 10_000, time.Hour)
	stalled := l.grant("stalled", testkit.Prompt(1, 50*kvtransfer.BlockTokens))
	testkit.Eventually(t, "the stalled job has used its room", func() bool { return !l.offer(stalled) })
	tokens := testkit.Prompt(0, 30*kvtransfer.BlockTokens)
	lease := l.grant("job", tokens)
	queue, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	l.move(lease, queue, tokens, func() {})
	testkit.Check(t, testkit.Receive(t, "the pull's end", result))
}

func TestEqualBlocksShareOneCopy(t *testing.T) {
	l := newLink(t, 1000, 1<<20, time.Hour)
	first, second := l.grant("first", testkit.Prompt(0, 64)), l.grant("second", testkit.Prompt(0, 64))
	l.offer(first)
	l.offer(second)
	first.handler.(*BlockStream).queue.Close()
	if block, _ := second.handler.(*BlockStream).queue.Peek(); l.from.Usage().Pinned != 1000 || len(block.Data) != 1000 {
		t.Errorf("the store holds %d bytes, and the block has %d", l.from.Usage().Pinned, len(block.Data))
	}
}

func TestEveryEndOfALeaseFreesItsBlocks(t *testing.T) {
	const soon = 20 * time.Millisecond
	tokens := testkit.Prompt(0, 40*kvtransfer.BlockTokens)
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
		l.leases.Cancel(jobID("job"))
		l.wantEnded(lease, "cancelled")
	})
	for name, leaves := range map[string]bool{"puller leaves": true, "puller stalls": false} {
		t.Run(name, func(t *testing.T) {
			l := newLink(t, 1<<20, 1<<20, time.Hour)
			lease, cause := l.grant("job", tokens), "cancelled"
			if !leaves {
				lease.timeToLive = soon
				cause = "stopped reading"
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
	l, tokens := newLink(t, 100, 1<<20, time.Hour), testkit.Prompt(0, 130)
	lease := l.grant("job", tokens)
	try := func(job *batonv1.JobID, model kvtransfer.Model) error {
		lease := &batonv1.Lease{Job: job, Address: "there:1"}
		return kvtransfer.Puller{Model: model}.Pull(t.Context(), l.conn, lease, chainOf(tokens), 0, l.to.NewRefs(nil).NewQueue())
	}
	testkit.WantError(t, try(&batonv1.JobID{RequestId: "job", Incarnation: "earlier"}, l.model), "another worker process", "there:1")
	testkit.WantError(t, try(&batonv1.JobID{RequestId: "job", Attempt: 1, Incarnation: "here"}, l.model), "expired")
	testkit.WantError(t, try(jobID("job"), kvtransfer.Model{Fingerprint: &batonv1.Fingerprint{Weights: "x"}}), "differ in weights")

	queue, _ := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	l.offer(lease)
	testkit.Eventually(t, "the first block has arrived", func() bool { _, ok := queue.Peek(); return ok })
	testkit.WantError(t, try(jobID("job"), l.model), "already has a puller")
	l.move(lease, queue, tokens, func() {})
}

func TestAPullLeavesOutWhatThePullerHolds(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), testkit.Prompt(0, 200)
	lease, queue := l.grant("job", tokens), l.to.NewRefs(nil).NewQueue()
	for more := true; more; {
		more = l.offer(lease)
	}
	testkit.Check(
		t,
		kvtransfer.Puller{Model: l.model}.Pull(t.Context(), l.conn, &batonv1.Lease{Job: jobID("job")}, chainOf(tokens), 128, queue),
	)
	if first, _ := queue.Peek(); first.Start != 128 || l.to.Usage().Pinned != 2*100 {
		t.Errorf("pulled %d bytes from position %d on", l.to.Usage().Pinned, first.Start)
	}
}

func TestAJobsPatienceLengthensItsLease(t *testing.T) {
	l := newLink(t, 100, 1<<20, time.Second)
	job := &batonv1.PrefillJob{Id: jobID("job"), Fingerprint: testModel, TokenCount: 1, Patience: durationpb.New(time.Hour)}
	if lease := l.take(job); lease.timeToLive != time.Hour+time.Second {
		t.Errorf("the lease lasts %s", lease.timeToLive)
	}
}

func TestAJobThatComesTwiceOrIsRefusedGetsNoLease(t *testing.T) {
	l := newLink(t, 100, 1<<20, time.Hour)
	_, err := l.leases.Take(&batonv1.PrefillJob{Id: jobID("job"), Fingerprint: testModel, TokenCount: 2, Tokens: []int32{1}})
	testkit.WantError(t, err, "announced 2 tokens")
	if l.leases.Busy() {
		t.Error("a refused job would hold up a drain")
	}
	lease := l.grant("job", []int32{1})
	_, err = l.leases.Take(lease.Request)
	testkit.WantError(t, err, "already has a lease")
}

func TestAnExternalEnginesJobCanBeCancelledOnlyBeforeItsPull(t *testing.T) {
	l, tokens := newLink(t, 100, 1<<20, time.Hour), testkit.Prompt(0, 130)
	l.leases.config.External = true
	unclaimed, claimed := l.grant("unclaimed", tokens), l.grant("job", tokens)
	queue, result := l.pull(t.Context(), &batonv1.Lease{Job: jobID("job")}, tokens)
	testkit.Eventually(t, "the lease is claimed", claimed.isClaimed)
	l.leases.Cancel(jobID("unclaimed"))
	l.leases.Cancel(jobID("job"))
	l.wantEnded(unclaimed, "cancelled")
	l.move(claimed, queue, tokens, func() {})
	testkit.Check(t, testkit.Receive(t, "the pull's end", result))
}
