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

// checkedWorker carries out a scheduler's actions, and fails if one is impossible.
type checkedWorker struct {
	t         *rapid.T
	capacity  *batonv1.Capacity
	scheduler *Scheduler[int]
	now       time.Time
	// A sequence's Owner is its index in sequences.
	sequences []*Sequence[int]
	bySlot    map[int]*Sequence[int]
	freed     map[int]bool
}

func (w *checkedWorker) next() (idle bool) {
	w.now = w.now.Add(time.Second)
	action := w.scheduler.Next(w.now)
	for _, work := range action.Work {
		w.check(action.Kind, work)
		w.perform(action.Kind, work)
	}
	used := 0
	for _, q := range w.bySlot {
		used += q.Computed
	}
	if used > int(w.capacity.GetKvTokens()) {
		w.t.Fatalf("the slots hold %d tokens", used)
	}
	return action.Kind == Idle
}

func (w *checkedWorker) check(kind Kind, work Work[int]) {
	holder := w.bySlot[work.Slot]
	var possible bool
	switch {
	case kind == Admit:
		possible = holder == nil && work.Slot >= 0 && work.Slot < int(w.capacity.GetSlots())
	case kind == Free && work.Slot == NoSlot:
		possible = true
	default:
		possible = holder == w.sequences[work.Owner]
	}
	if !possible || w.freed[work.Owner] {
		w.t.Fatalf("%s has sequence %d in slot %d", kind, work.Owner, work.Slot)
	}
}

func (w *checkedWorker) perform(kind Kind, work Work[int]) {
	q := w.sequences[work.Owner]
	switch kind {
	case Free, Preempt:
		w.freed[work.Owner] = kind == Free
		delete(w.bySlot, work.Slot)
	case Admit:
		w.bySlot[work.Slot] = q
	case Step:
		w.scheduler.Update(q, Progress{Computed: q.Computed + 1, Generated: q.Generated + 1})
	case Prefill:
		w.scheduler.Update(q, Progress{Computed: work.End, Generated: q.Generated})
	default:
	}
	if q.state == Sending || q.MaxTokens > 0 && q.Generated == q.MaxTokens {
		w.scheduler.Finish(q)
	}
}

func (w *checkedWorker) add(t *rapid.T) {
	q := &Sequence[int]{
		Owner:        len(w.sequences),
		PromptTokens: rapid.IntRange(2, 700).Draw(t, "prompt"),
		MaxTokens:    rapid.SampledFrom([]int{0, 3, 600}).Draw(t, "output"),
	}
	urgency := &batonv1.Urgency{Class: rapid.SampledFrom(policy.Classes()).Draw(t, "class").Proto()}
	urgency.Tenant = &batonv1.Tenant{Id: rapid.Uint64Range(0, 2).Draw(t, "tenant")}
	w.sequences = append(w.sequences, q)
	testkit.Must(w.scheduler.Add(w.now, Request{Urgency: urgency}, q))
}

// Whatever arrives, lags and is cancelled, no slot is given out twice, the KV fits, and every sequence is freed exactly once.
func TestEverySequenceEndsWithinTheWorkersCapacity(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		w := &checkedWorker{t: t, bySlot: map[int]*Sequence[int]{}, freed: map[int]bool{}}
		w.capacity = &batonv1.Capacity{
			Slots: rapid.Int32Range(1, 4).Draw(t, "slots"), KvTokens: 1500, BatchTokens: 256,
			LocalChunkTokens: rapid.SampledFrom([]int32{0, 64, Unchunked}).Draw(t, "chunk"),
		}
		costs := func() *batonv1.Costs { return testkit.DeviceCosts["gpu"] }
		w.scheduler = New(Config[int]{Capacity: w.capacity, Costs: costs, SwapTokens: 300})
		t.Repeat(map[string]func(*rapid.T){
			"add": w.add,
			"cancel": func(t *rapid.T) {
				if len(w.sequences) > 0 {
					w.scheduler.Finish(rapid.SampledFrom(w.sequences).Draw(t, "sequence"))
				}
			},
			"lag": func(t *rapid.T) {
				if len(w.sequences) > 0 {
					w.scheduler.SetFlow(w.now, rapid.SampledFrom(w.sequences).Draw(t, "sequence"), Flow{Paused: rapid.Bool().Draw(t, "paused")})
				}
			},
			"work": func(t *rapid.T) {
				for range rapid.IntRange(1, 20).Draw(t, "actions") {
					w.next()
				}
			},
		})
		for _, q := range w.sequences {
			w.scheduler.SetFlow(w.now, q, Flow{})
		}
		for actions := 0; !w.next(); actions++ {
			if actions > 200_000 {
				t.Fatal("the worker never becomes idle")
			}
		}
		for i, q := range w.sequences {
			if !w.freed[i] {
				t.Fatalf("the worker is idle while sequence %d is %s", i, q.state)
			}
		}
	})
}

func TestExportsGetWhatIsLeftOfTheGapAfterAStep(t *testing.T) {
	costs := &batonv1.Costs{Step: 0.010}
	s := New(Config[string]{Capacity: &batonv1.Capacity{Slots: 1, KvTokens: 100}, Costs: func() *batonv1.Costs { return costs }})
	at := time.UnixMilli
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
