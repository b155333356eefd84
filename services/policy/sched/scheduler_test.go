package sched

import (
	"math"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

// Whatever arrives and is cancelled, no slot is given out twice, the reservations fit, and every sequence is freed exactly once.
func TestEverySequenceEndsWithinTheWorkersCapacity(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		const space = 1500
		capacity := &batonv1.Capacity{
			Slots: rapid.Int32Range(1, 4).Draw(t, "slots"), KvTokens: space, BatchTokens: 256,
			LocalChunkTokens: rapid.SampledFrom([]int32{0, 64, Unchunked}).Draw(t, "chunk"),
		}
		s := New(Config[int]{Capacity: capacity, Costs: func() *batonv1.Costs { return testkit.DeviceCosts["gpu"] }, SwapTokens: 300})
		var sequences []*Sequence[int]
		slots := map[int]*Sequence[int]{}
		freed := map[int]bool{}
		now := time.Time{}

		next := func() (idle bool) {
			now = now.Add(time.Second)
			action := s.Next(now)
			for _, work := range action.Work {
				q := sequences[work.Owner]
				if freed[work.Owner] || (slots[work.Slot] == q) == (action.Kind == Admit) && work.Slot != NoSlot {
					t.Fatalf("%s has sequence %d in slot %d", action.Kind, work.Owner, work.Slot)
				}
				switch action.Kind {
				case Free, Preempt:
					freed[work.Owner] = action.Kind == Free
					delete(slots, work.Slot)
				case Admit:
					if slots[work.Slot] != nil || work.Slot >= int(capacity.GetSlots()) {
						t.Fatalf("slot %d is not free", work.Slot)
					}
					slots[work.Slot] = q
				case Step:
					s.Update(q, Progress{Cached: q.Cached + 1, Generated: q.Generated + 1})
				case Prefill:
					s.Update(q, Progress{Cached: work.End, Generated: q.Generated})
				default:
				}
				if action.Kind == Export && (q.state == Sending || q.MaxTokens > 0 && q.Generated == q.MaxTokens) {
					s.Finish(q)
				}
			}
			if action.Kind == Step || action.Kind == Prefill {
				used := 0
				for _, q := range slots {
					used += q.Cached
				}
				if used > space {
					t.Fatalf("the slots hold %d tokens", used)
				}
			}
			return action.Kind == Idle
		}

		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				q := &Sequence[int]{Owner: len(sequences), PromptTokens: rapid.IntRange(2, 700).Draw(t, "prompt")}
				q.MaxTokens = rapid.SampledFrom([]int{0, 3, 600}).Draw(t, "output")
				urgency := &batonv1.Urgency{Class: rapid.SampledFrom(policy.Classes()).Draw(t, "class").Proto()}
				sequences = append(sequences, q)
				testkit.Must(s.Add(now, Request{Urgency: urgency}, q))
			},
			"cancel": func(t *rapid.T) {
				if len(sequences) > 0 {
					s.Finish(rapid.SampledFrom(sequences).Draw(t, "sequence"))
				}
			},
			"work": func(t *rapid.T) {
				for range rapid.IntRange(1, 20).Draw(t, "actions") {
					next()
				}
			},
		})
		for actions := 0; !next(); actions++ {
			if actions > 1_000_000 {
				t.Fatal("the worker never becomes idle")
			}
		}
		for i := range sequences {
			if !freed[i] {
				t.Fatalf("the worker is idle while sequence %d is %s", i, sequences[i].state)
			}
		}
	})
}

func TestExportsGetWhatIsLeftOfTheGapAfterAStep(t *testing.T) {
	costs := &batonv1.Costs{Step: 0.010}
	s := New(Config[string]{Capacity: &batonv1.Capacity{Slots: 1, KvTokens: 100}, Costs: func() *batonv1.Costs { return costs }})
	at := func(milliseconds int64) time.Time { return time.UnixMilli(milliseconds) }
	urgency := &batonv1.Urgency{Itl: durationpb.New(100 * time.Millisecond)}
	testkit.Must(s.Add(at(0), Request{Urgency: urgency}, &Sequence[string]{Owner: "stream", PromptTokens: 1, MaxTokens: 10}))
	for _, want := range []Kind{Admit, Step} {
		if got := s.Next(at(0)).Kind; got != want || !math.IsInf(s.ExportTime(at(0), nil), 1) {
			t.Fatalf("before any stream waits, %s came with a limit on exports", got)
		}
	}
	s.Next(at(10))
	// Half of what the step leaves of 90 ms, less the 15 ms that this action has taken.
	if got := s.ExportTime(at(25), nil); math.Abs(got-0.025) > 1e-9 {
		t.Errorf("%g s are left", got)
	}
	if got := s.ExportTime(at(25), func(owner string) bool { return owner == "stream" }); !math.IsInf(got, 1) {
		t.Errorf("a stream that does not mind leaves only %g s", got)
	}
}
