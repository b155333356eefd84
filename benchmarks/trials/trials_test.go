package main

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func TestTheIdealCacheEvictsTheDeepestOfTheOldest(t *testing.T) {
	long := workload.Request{Parts: []workload.Part{{ID: 1, Tokens: 512}, {ID: 2, Tokens: 512}}}
	short := workload.Request{Parts: []workload.Part{{ID: 3, Tokens: 512}, {ID: 4, Tokens: 88}}}
	trace := []workload.Request{long, short, long, short}
	for capacity, want := range map[int]int{1624: 1024 + 600, 1623: 512 + 512, 1112: 512, 511: 0} {
		if got := idealCacheHits(trace, capacity); got != want {
			t.Errorf("a cache of %d tokens hits %d, not %d", capacity, got, want)
		}
	}
}

func TestOutcomesAreJudgedInTheProfilesTime(t *testing.T) {
	served := func(ttft time.Duration, gapMS float64) outcome {
		record := &batonv1.Record{ItlMs: &batonv1.Percentiles{P95: gapMS}, TtftMs: 100, PredictedTtftMs: new(80.0)}
		return outcome{reply: reply{first: ttft, record: record}}
	}
	outcomes := []outcome{served(100*time.Millisecond, 10), served(101*time.Millisecond, 1), served(0, 11), {refusal: errors.New("full")}}
	if got := attaining(outcomes, 10); got != 1 {
		t.Errorf("%d attain", got)
	}
	totals := totalsOf(outcomes, 10)
	if !slices.Equal(totals.ttfts, []time.Duration{time.Second, 1010 * time.Millisecond, 0}) {
		t.Errorf("the TTFTs are %v", totals.ttfts)
	}
	testkit.WantText(t, totals.describePredictions(), "200 ms, 20%")
	testkit.WantText(t, describeRefusals(outcomes), "1 REFUSED", "full")
	testkit.WantText(t, hostLoad{senders: []time.Duration{11 * time.Millisecond}}.describe(10), "GENERATOR FELL BEHIND")
	testkit.WantText(t, hostLoad{busyPercent: 99}.describe(1), "MACHINE FELL BEHIND")
}

func TestALoopIsNoCopy(t *testing.T) {
	prompt := []int32{1, 2, 3, 4, 5, 6}
	if copied, looped := copiedShare(prompt, prompt[1:]), copiedShare(prompt, []int32{1, 2, 1, 2, 1, 2}); copied != 1 || looped != 0 {
		t.Errorf("a copy has %g and a loop %g", copied, looped)
	}
}

func TestTheWorkingSetHasOnlyBlocksThatAreUsedAgain(t *testing.T) {
	turn := func(id uint64, blocks int) workload.Request {
		return workload.Request{Parts: inBlocks([]workload.Part{{ID: id, Tokens: 64 * blocks}})}
	}
	// The first two conversations overlap, and the third comes after them.
	trace := []workload.Request{turn(1, 2), turn(2, 3), turn(1, 10), turn(2, 10), turn(3, 4), turn(3, 4)}
	if peak, hits := peakWorkingSet(trace), idealCacheHits(trace, 1<<20); peak != 5*64 || hits != 9*64 {
		t.Errorf("the peak is %d tokens, and %d are hit", peak, hits)
	}
}

func TestEachRunOfARepeatedTrialHasItsOwnSeedAndValue(t *testing.T) {
	var collected *figures
	seeds := repeated(func(_ context.Context, e *env) error {
		e.figures.add("seed", float64(e.seed), 0)
		e.figures.add("square", float64(e.seed*e.seed), 1)
		collected = e.figures
		return nil
	})
	e := &env{options: options{repeats: 3, seed: 2}}
	// The second trial must begin at the first seed again, and without the first trial's figures.
	for range 2 {
		testkit.Check(t, seeds(t.Context(), e))
		var got []string
		for _, f := range *collected {
			got = append(got, f.name+" "+spread.Range(f.values, f.digits))
		}
		if want := []string{"seed 3 (2-4)", "square 9.0 (4.0-16.0)"}; !slices.Equal(got, want) {
			t.Errorf("the figures are %q, not %q", got, want)
		}
	}
}
