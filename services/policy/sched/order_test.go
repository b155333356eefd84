package sched

import (
	"slices"
	"testing"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

func TestDraftsGoWhereTheyPay(t *testing.T) {
	guess := func(chance, cost float64) Guess {
		return Guess{Context: 1000, Most: MaxDrafts, First: chance, Next: chance, Cost: cost}
	}
	for name, c := range map[string]struct {
		device  string
		guesses []Guess
		room    int
		itl     float64
		want    []int
	}{
		"a copy on a GPU":            {"gpu", []Guess{guess(0.95, 0)}, 100, 0.1, []int{16}},
		"prose on a GPU":             {"gpu", []Guess{guess(0.2, 0)}, 100, 0.1, []int{3}},
		"no match":                   {"gpu", []Guess{guess(0, 0)}, 100, 0.1, []int{0}},
		"a draft model":              {"gpu", []Guess{guess(0.7, 0.001)}, 100, 0.1, []int{3}},
		"too slow a draft model":     {"gpu", []Guess{guess(0.7, 0.004)}, 100, 0.1, []int{0}},
		"little room":                {"gpu", []Guess{guess(0.3, 0), guess(0.9, 0)}, 4, 0.1, []int{0, 4}},
		"a tight objective":          {"gpu", []Guess{guess(0.9, 0.001)}, 100, 0.008, []int{1}},
		"prose on a CPU":             {"cpu", []Guess{guess(0.5, 0)}, 100, 0.1, []int{0}},
		"a copy on a CPU":            {"cpu", []Guess{guess(0.99, 0)}, 100, 0.1, []int{2}},
		"a copy in a batch on a CPU": {"cpu", []Guess{guess(0.7, 0), guess(0, 0)}, 100, 0, []int{0, 0}},
	} {
		if got, speedup := Drafts(testkit.DeviceCosts[c.device], c.guesses, c.room, c.itl); !slices.Equal(got, c.want) || speedup > 1 != (sum(got) > 0) {
			t.Errorf("%s: drafted %d for %.2f times the rate, want %d", name, got, speedup, c.want)
		}
	}
}

func TestTheLowestClassIsShedFirst(t *testing.T) {
	realtime, interactive, batch := policy.Realtime.Proto(), policy.Interactive.Proto(), policy.Batch.Proto()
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
		if got, ok := Shed(c.waiting, c.newcomer); ok != (c.want >= 0) || ok && got != c.want {
			t.Errorf("%+v: shed %d, %t", c, got, ok)
		}
	}
}

func TestSeatsGoToRunningStreamsThenDeadlinesThenBatchWork(t *testing.T) {
	at := func(seconds int64) time.Time { return time.Unix(seconds, 0) }
	want := []Place{
		{Due: at(50), Settled: true}, {Due: at(5), Batch: true, Promoted: true}, {Due: at(20)}, {Due: at(700), Batch: true, Settled: true}, {Due: at(600), Batch: true},
	}
	if got := slices.SortedFunc(slices.Values(want), Ahead); !slices.Equal(got, want) {
		t.Errorf("the order is %v", got)
	}
}
