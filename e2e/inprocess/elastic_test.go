package inprocess

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/sim"
)

func TestAPrefillWorkerTakesOverWhenNoDecodeWorkerIsLeft(t *testing.T) {
	request := greedy(seeded(300), 200)
	want := undisturbed(t, request)
	for name, c := range map[string]struct {
		config             gateway.Config
		elastic, takesOver bool
	}{
		"elastic roles":  {gateway.Config{Roles: route.Elastic}, true, true},
		"fixed roles":    {gateway.Config{Roles: route.Fixed}, true, false},
		"a fixed split":  {gateway.Config{Roles: route.Elastic, Split: route.Always}, true, false},
		"a fixed worker": {gateway.Config{Roles: route.Elastic}, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster := newCluster(t, "", c.config)
			decode := cluster.addLinked(workers.Config{Role: roles.Decode, Elastic: true})
			held := decode.holdAt(320)
			started := cluster.begin(request)
			held.await(t)
			prefill := cluster.addLinked(workers.Config{Role: roles.Prefill, Elastic: c.elastic})
			decode.set(failAt(0))
			held.open()
			if !c.takesOver {
				testkit.WantError(t, started.failure(), "decode on decode failed")
				return
			}
			wantSameAnswer(t, started.result(), want)
			record := started.result().GetRecord()
			if record.GetDecodeWorker() != prefill.id || !slices.Equal(record.GetBorrowedWorkers(), []string{prefill.id}) {
				t.Errorf("the record is %v", record)
			}
			testkit.Eventually(t, "the stream is counted", func() bool {
				return cluster.presenceOf(prefill.worker).GetCounters().GetBorrowedSequences() == 1
			})
		})
	}
}

// borrowing is a cluster whose one stream runs on a slow prefill worker, and which has a far better decode worker for it.
type borrowing struct {
	*cluster
	prefill, decode *worker
	stream          *call
	// resume lets the stream go on. The decode worker has had nothing to do until then.
	resume func()
}

func newBorrowing(t *testing.T, request *batonv1.GenerateRequest) borrowing {
	b := borrowing{cluster: newCluster(t, "", gateway.Config{Roles: route.Elastic})}
	b.prefill = b.addSim(workers.Config{Role: roles.Prefill, Elastic: true}, sim.Config{Batch: 128})
	held := b.prefill.holdAt(len(request.GetPromptTokenIds()) + 5)
	b.stream = b.begin(request)
	held.await(t)
	b.awaitLoad(b.prefill, "shows borrowed work", func(load *batonv1.Load) bool { return load.GetBorrowed() == 1 })
	b.decode = b.addSim(workers.Config{Role: roles.Decode, Elastic: true}, sim.Config{Batch: 128, Speed: 20})
	b.resume = held.open
	return b
}

func TestABorrowedStreamMovesBackWithItsKV(t *testing.T) {
	t.Parallel()
	request := greedy(seeded(1000), 1500)
	b := newBorrowing(t, request)
	b.resume()
	got := b.stream.result()
	wantSameAnswer(t, got, undisturbed(t, request))
	record := got.GetRecord()
	if record.GetDecodeWorker() != b.decode.id || record.GetMigrations() != 1 || len(record.GetFallbacks()) > 0 {
		t.Errorf("the record is %v", record)
	}
	// The source may have computed a token or two that the gateway no longer waited for.
	if source, target := b.prefill.counts(), b.decode.counts(); target.imported < 1000 || source.computed+target.computed > 2499+2 {
		t.Errorf("KV was computed twice: the source had %+v, and the target %+v", source, target)
	}
	b.awaitIdle(b.prefill, b.decode)
}

func TestAStreamGoesOnWhileItsKVIsCopied(t *testing.T) {
	t.Parallel()
	request := greedy(seeded(1000), 1500)
	b := newBorrowing(t, request)
	importing, imported := make(chan struct{}), make(chan struct{})
	b.decode.set(hooks{imports: func(int, []byte) error {
		b.decode.set(hooks{})
		close(importing)
		select {
		case <-imported:
		case <-t.Context().Done():
		}
		return nil
	}})
	b.resume()
	testkit.Receive(t, "the first import", importing)
	// That is more than a block, so the target has whole blocks to fetch when it takes over.
	steps := b.prefill.counts().calls
	testkit.Eventually(t, "the source steps on", func() bool { return b.prefill.counts().calls > steps+100 })
	close(imported)
	wantSameAnswer(t, b.stream.result(), undisturbed(t, request))
	wantMigrations(t, b.stream.result(), 1)
}

func TestAStreamSurvivesALiveMigrationThatFails(t *testing.T) {
	request := greedy(seeded(1000), 300)
	want := undisturbed(t, request)
	broken := errors.New("out of order")
	for name, fault := range map[string]hooks{
		"in the copy":      {imports: func(int, []byte) error { return broken }},
		"at the take-over": {compute: func(context.Context, []engine.Span) error { return broken }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBorrowing(t, request)
			b.decode.set(fault)
			b.resume()
			wantSameAnswer(t, b.stream.result(), want)
			if record := b.stream.result().GetRecord(); record.GetDecodeWorker() != b.prefill.id {
				t.Errorf("the record is %v", record)
			}
			b.awaitIdle(b.prefill, b.decode)
		})
	}
}
