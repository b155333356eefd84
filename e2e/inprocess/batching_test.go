package inprocess

import (
	"context"
	"slices"
	"testing"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
)

func holding(requests int) func(*batonv1.Load) bool {
	return func(load *batonv1.Load) bool { return int(load.GetRunning()+load.GetWaiting()) == requests }
}

func TestBlocksAreImportedWhilePrefillGoesOn(t *testing.T) {
	p := newPair(t, tiny(t))
	held := p.prefill.holdAt(256)
	long := p.begin(greedy(seeded(500), 2))
	held.await(t)
	testkit.Eventually(t, "the finished blocks are imported", func() bool { return p.decode.counts().imported == 256 })
	held.open()
	wantSplit(t, long.result())
}

func TestPrefillStallsNoOtherRequest(t *testing.T) {
	p := newPair(t, tiny(t))
	decoding := p.decode.holdAt(40)
	chat := p.begin(greedy(seeded(30), 200))
	decoding.await(t)
	prefilling := p.prefill.holdAt(128)
	long := p.begin(greedy(seeded(900), 2))
	p.awaitLoad(p.decode, "has both requests", holding(2))
	decoding.open()
	prefilling.await(t)
	wantSplit(t, chat.result())
	prefilling.open()
	wantSplit(t, long.result())
}

func TestLocalPrefillAlternatesWithSteps(t *testing.T) {
	c := newCluster(t, testkit.Tiny{}.Write(t), gateway.Config{})
	w := c.add(workers.Config{Role: roles.Decode, Chunk: 64}, tiny(t))
	held := w.holdAt(12)
	chat := c.begin(greedy(seeded(10), 50))
	held.await(t)
	long := c.begin(greedy(seeded(321), 1))
	c.awaitLoad(w, "has both requests", holding(2))
	calls := make(chan int, 100)
	w.set(hooks{compute: func(_ context.Context, spans []engine.Span) error {
		calls <- len(spans[0].Tokens)
		return nil
	}})
	held.open()
	chat.result()
	long.result()
	var lengths []int
	for range 11 {
		lengths = append(lengths, <-calls)
	}
	if want := []int{1, 64, 1, 64, 1, 64, 1, 64, 1, 64, 1}; !slices.Equal(lengths, want) {
		t.Errorf("the calls had %d tokens, want %d", lengths, want)
	}
}

func TestABurstSharesStepsAndWaitsForSlots(t *testing.T) {
	config := tiny(t)
	config.Slots = 4
	p := newPair(t, config)
	held := p.decode.holdAt(0)
	var calls []*call
	for i := range 24 {
		// Each answer is one token repeated, which a mixed-up stream would not be.
		request := greedy(seeded(20+i*13), 150)
		request.Parameters.LogitBias = map[int32]float64{int32('A' + i): 100}
		calls = append(calls, p.begin(request))
	}
	p.awaitLoad(p.decode, "has the whole burst", holding(len(calls)))
	held.open()
	for i, c := range calls {
		wantSplit(t, c.result())
		if !slices.Equal(tokensOf(c.reply), slices.Repeat([]int32{int32('A' + i)}, 150)) {
			t.Errorf("request %d got %d", i, tokensOf(c.reply))
		}
	}
	if widest := p.decode.counts().widestBatch; widest < 2 || widest > 4 {
		t.Errorf("the widest step had %d sequences, with 4 slots", widest)
	}
	p.awaitIdle(p.prefill, p.decode)
}

func TestNoJobGoesOutBeforeItsSpaceIsReserved(t *testing.T) {
	config := tiny(t)
	config.Context = 512
	p := newPair(t, config)
	held := p.prefill.holdAt(0)
	first := p.begin(greedy(seeded(300), 10))
	held.await(t)
	second := p.begin(greedy(seeded(301), 10))
	p.awaitLoad(p.decode, "makes the second wait", func(load *batonv1.Load) bool {
		return load.GetWaiting() == 1 && load.GetReservedKvTokens() == 309
	})
	p.awaitLoad(p.prefill, "has only the first", holding(1))
	held.open()
	wantSplit(t, first.result())
	wantSplit(t, second.result())
	if most := p.decode.counts().mostResident; most != 310 {
		t.Errorf("the decode engine held up to %d tokens", most)
	}
}

func TestAnswersThatOutgrowTheCacheAllFinish(t *testing.T) {
	config := tiny(t)
	config.Context = 1200
	p := newPair(t, config)
	held := p.decode.holdAt(0)
	calls := []*call{p.begin(greedy(seeded(20), 900)), p.begin(greedy(seeded(21), 900))}
	p.awaitLoad(p.decode, "has both requests", holding(2))
	held.open()
	var preemptions int32
	for _, c := range calls {
		if len(tokensOf(c.result())) != 900 {
			t.Errorf("an answer has %d tokens", len(tokensOf(c.reply)))
		}
		preemptions += c.reply.GetRecord().GetPreemptions()
	}
	if most := p.decode.counts().mostResident; preemptions != 1 || most > 1200 {
		t.Errorf("%d preemptions, with up to %d tokens in the engine", preemptions, most)
	}
	p.awaitIdle(p.prefill, p.decode)
}

func TestHandOffLargerThanTheStores(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.Dense, testkit.Hybrid} {
		config := tiny(t)
		config.Model = testkit.Tiny{Kind: kind}.Write(t)
		c := newCluster(t, config.Model, gateway.Config{Split: route.Always})
		c.add(workers.Config{Role: roles.Prefill, Cache: workers.Cache{Bytes: 1000}}, config)
		c.add(workers.Config{Role: roles.Decode, Cache: workers.Cache{Bytes: 1000}}, config)
		for _, one := range []*call{c.begin(greedy(seeded(1000), 3)), c.begin(greedy(seeded(999), 3))} {
			wantSplit(t, one.result())
		}
	}
}

func TestAFullQueueRefusesAndRecovers(t *testing.T) {
	config := tiny(t)
	config.Slots = 1
	c := newCluster(t, config.Model, gateway.Config{})
	w := c.add(workers.Config{Role: roles.Decode}, config)
	held := w.holdAt(0)
	calls := []*call{c.begin(greedy(seeded(2), 1))}
	held.await(t)
	for range 256 {
		calls = append(calls, c.begin(greedy(seeded(2), 1)))
	}
	c.awaitLoad(w, "is full", holding(len(calls)))
	testkit.WantError(t, c.begin(greedy(seeded(2), 1)).failure(), "ResourceExhausted", "retry later")
	held.open()
	for _, one := range calls {
		one.result()
	}
}
