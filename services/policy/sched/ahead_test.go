package sched

import (
	"errors"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/testkit"
)

var ahead = Request{Urgency: &batonv1.Urgency{Class: batonv1.Class_CLASS_BATCH, Ahead: true}}

func TestAPrefillAheadTakesOnlyIdleCapacity(t *testing.T) {
	stream := Progress{Computed: 100, Generated: 1}
	for name, c := range map[string]struct {
		other       Progress
		slots       int32
		tokens      int
		wantRefused bool
	}{
		"beside a stream":         {stream, 2, 100, false},
		"beside a hand-off":       {Progress{Awaits: HandOff}, 2, 100, false},
		"beside a real prompt":    {Progress{}, 2, 100, true},
		"without a free slot":     {stream, 1, 100, true},
		"without enough KV space": {stream, 2, 900, true},
	} {
		s := New(Config[string]{
			Capacity: &batonv1.Capacity{Slots: c.slots, KvTokens: 1000, BatchTokens: 256},
			Costs:    func() *batonv1.Costs { return testkit.DeviceCosts["gpu"] },
		})
		var now time.Time
		other := &Sequence[string]{PromptTokens: 100, MaxTokens: 10, Progress: c.other}
		testkit.Must(s.Add(now, Request{Urgency: &batonv1.Urgency{Itl: durationpb.New(time.Second)}}, other))
		s.Next(now)
		_, before := s.Report(now)

		prefill := &Sequence[string]{PromptTokens: c.tokens, MaxTokens: 1}
		_, err := s.Add(now, ahead, prefill)
		if errors.Is(err, ErrBusy) != c.wantRefused {
			t.Errorf("%s: got %v", name, err)
		}
		if err != nil {
			continue
		}
		if load, work := s.Report(now); load.GetBacklogTokens() > 0 || work.GetPrefillDemand() != before.GetPrefillDemand() {
			t.Errorf("%s: routers are told of %v and %v", name, load, work)
		}
		newcomer := &Sequence[string]{PromptTokens: 10, MaxTokens: 1}
		testkit.Must(s.Add(now, Request{Urgency: &batonv1.Urgency{Class: batonv1.Class_CLASS_BATCH}}, newcomer))
		if dropped := s.DropAhead(newcomer); len(dropped) != 1 || dropped[0] != prefill {
			t.Errorf("%s: a real prompt dropped %v", name, dropped)
		}
	}
}

func TestAChunkAheadNeverBreaksTheITLObjective(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		costs := testkit.DeviceCosts[rapid.SampledFrom([]string{"cpu", "gpu"}).Draw(t, "device")]
		start := rapid.IntRange(0, 30_000).Draw(t, "start")
		gap := Gap{Step: rapid.Float64Range(0, 0.2).Draw(t, "step"), ITL: rapid.Float64Range(0.01, 0.5).Draw(t, "itl")}
		tokens := aheadChunkLimit(costs, start, 512, 1, gap)
		if tokens > 0 && gap.Step+cost.PrefillTime(costs, start, start+tokens, tokens) > gap.ITL {
			t.Fatalf("%d tokens do not fit", tokens)
		}
	})
}
