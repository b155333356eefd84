package sched

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

func TestReservationCoversTheNextStepAndNoMoreThanTheAnswer(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		prompt := rapid.IntRange(1, 5000).Draw(t, "prompt")
		maxTokens := rapid.IntRange(1, 5000).Draw(t, "maxTokens")
		generated := rapid.IntRange(0, maxTokens-1).Draw(t, "generated")
		if got := Reservation(prompt, generated, maxTokens); got < prompt+generated || got > prompt+min(maxTokens, generated+growthTokens)-1 {
			t.Fatalf("reserved %d", got)
		}
	})
}

func TestSlotsGoInOrderAndPreemptOnlyForRoom(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		slots, space := rapid.IntRange(1, 8).Draw(t, "slots"), rapid.IntRange(1, 300).Draw(t, "space")
		sequences := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) *Sequence[int] {
			return &Sequence[int]{reserved: rapid.IntRange(1, 100).Draw(t, "tokens"), slot: rapid.IntRange(NoSlot, 0).Draw(t, "slot")}
		}), 0, 12).Draw(t, "sequences")
		admit, preempt, free := allocate(sequences, slots, space)
		anyLeftOut := false
		for i, s := range sequences {
			wasRunning := s.slot != NoSlot
			runs := slices.Contains(admit, s) || wasRunning && !slices.Contains(preempt, s)
			hasRoom := slots > 0 && s.reserved <= space
			if runs != (hasRoom && (wasRunning || !anyLeftOut)) {
				t.Fatalf("sequence %d runs: %t", i, runs)
			}
			if runs {
				slots--
				space -= s.reserved
			}
			anyLeftOut = anyLeftOut || !runs
		}
		if free != space {
			t.Fatalf("%d tokens are free, not %d", space, free)
		}
	})
}

var realtime, interactive, batch = policy.Realtime.Proto(), policy.Interactive.Proto(), policy.Batch.Proto()

func TestTheLowestClassIsShedFirst(t *testing.T) {
	for _, c := range []struct {
		waiting  []batonv1.Class
		newcomer batonv1.Class
		want     int
	}{
		{[]batonv1.Class{batch, interactive, batch, interactive}, realtime, 2},
		{[]batonv1.Class{interactive, interactive, realtime}, realtime, 1},
		{[]batonv1.Class{interactive, realtime}, interactive, -1},
		{[]batonv1.Class{batch}, batch, -1},
	} {
		var waiting []*Sequence[int]
		for i, class := range c.waiting {
			waiting = append(waiting, &Sequence[int]{group: &group{class: class}, arrival: i})
		}
		if got := slices.Index(waiting, shedFor(&group{class: c.newcomer}, waiting)); got != c.want {
			t.Errorf("%+v: shed %d", c, got)
		}
	}
}

func TestSlotsGoToRunningStreamsThenDeadlinesThenBatchWork(t *testing.T) {
	due := func(seconds int64, g group, nonPreemptible bool) *Sequence[int] {
		g.deadline = time.Unix(seconds, 0)
		return &Sequence[int]{group: &g, nonPreemptible: nonPreemptible}
	}
	want := []*Sequence[int]{
		due(50, group{}, true),
		due(5, group{class: batch, promoted: true}, false),
		due(20, group{}, false),
		due(700, group{class: batch}, true),
		due(600, group{class: batch}, false),
	}
	got := slices.Clone(want)
	slices.Reverse(got)
	slices.SortFunc(got, byAdmission)
	if !slices.Equal(got, want) {
		t.Errorf("the order is %v, not %v", got, want)
	}
}

func TestResumedRequestsPassAFullQueueButNotWithoutBound(t *testing.T) {
	s := New(Config[int]{Capacity: new(batonv1.Capacity), Costs: func() *batonv1.Costs { return nil }})
	fill := func(r Request) (added int) {
		for ; ; added++ {
			if _, err := s.Add(time.Time{}, r, &Sequence[int]{PromptTokens: 1, MaxTokens: 1}); err != nil {
				testkit.WantError(t, err, "already waiting")
				return added
			}
		}
	}
	if added := fill(Request{}); added != MaxWaiting {
		t.Errorf("%d new requests were taken", added)
	}
	if added := fill(Request{Resumed: true}); added != maxSequences-MaxWaiting {
		t.Errorf("%d resumed requests were taken", added)
	}
}
