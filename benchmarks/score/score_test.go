package score_test

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/testkit"
)

func TestAFailureIsAMissAndHasNoLatency(t *testing.T) {
	samples := []score.Sample{
		{TTFT: 10, Output: 1, Chunks: 1},
		{TTFT: 2000, Output: 2, Chunks: 2, TPOT: 5},
		{Error: "refused"},
		{TTFT: 20, Output: 2, Chunks: 2, WorstGap: 301},
	}
	s := score.Summarize(samples, score.Objective{TTFT: time.Second, Gap: 300 * time.Millisecond})
	if s.Attainment != 0.25 || s.Errors != 1 || s.TTFT.P50 != 20 || s.TTFT.Max != 2000 || s.TPOT.Mean != 2.5 || s.OutputTokens != 5 {
		t.Errorf("the summary is %+v", s)
	}
}

func TestObjectivesAreReadAsWritten(t *testing.T) {
	var o score.Objective
	testkit.Check(t, o.UnmarshalText([]byte("GAP = 300ms + ttft=2s")))
	if o.String() != "ttft=2s+gap=300ms" {
		t.Errorf("read %s", o)
	}
	for _, bad := range []string{"", "2s", "itl=2s", "ttft=2", "ttft=-1s"} {
		testkit.WantError(t, o.UnmarshalText([]byte(bad)), "objective")
	}
}

func TestOneSearchFindsEachObjectivesGoodput(t *testing.T) {
	objectives := []score.Objective{{TTFT: 3 * time.Millisecond}, {TTFT: 70 * time.Millisecond}}
	search := score.Search{Objectives: objectives, Start: 10, Precision: 0.05, MaxRuns: 20}
	var runs []score.Run
	for rate, more := search.Next(nil); more; rate, more = search.Next(runs) {
		runs = append(runs, score.Run{Rate: rate, Samples: []score.Sample{{TTFT: rate}}})
	}
	for _, o := range objectives {
		want := float64(o.TTFT.Milliseconds())
		if g := score.GoodputOf(runs, o); g.Passed > want || g.Failed <= want || math.Abs(g.Rate/want-1) > 0.05 {
			t.Errorf("%s: %s", o, g)
		}
	}
}

func TestIntervalsCoverTheTruthAndSeeAChange(t *testing.T) {
	const trials = 100
	random := rand.New(rand.NewPCG(1, 1))
	draw := func(shift float64) (samples []score.Sample) {
		for range 60 {
			samples = append(samples, score.Sample{TTFT: 100 + shift + 10*random.NormFloat64()})
		}
		return samples
	}
	var alarms, seen, covered int
	for range trials {
		if c := score.Change(draw(0), draw(0), score.TTFT.Percentile(50)); c.Above(0) || c.Below(0) {
			alarms++
		}
		if score.Change(draw(0), draw(15), score.TTFT.Percentile(50)).Above(0) {
			seen++
		}
		if m := score.Mean([]float64{random.NormFloat64(), random.NormFloat64(), random.NormFloat64()}); !m.Above(0) && !m.Below(0) {
			covered++
		}
	}
	if alarms > 10 || seen < 95 || covered < 88 {
		t.Errorf("of %d trials, %d are false alarms, %d see the change, and %d cover the mean", trials, alarms, seen, covered)
	}
}

func TestABurstThatDrainsInTimeIsNoGoodput(t *testing.T) {
	served := func(rate, seconds float64) score.Run {
		return score.Run{Rate: rate, Summary: score.Summary{Requests: 100, Seconds: seconds}, Samples: []score.Sample{{}}}
	}
	runs := []score.Run{served(100, 1.1), served(200, 0.9), served(10_000, 0.9)}
	if g := score.GoodputOf(runs, score.Objective{}); g.Passed != 100 || g.Failed != 200 {
		t.Errorf("a server that does 110 a second has the goodput %s", g)
	}
}

func TestConversationsMustKeepUpOnlyWhileTheyStart(t *testing.T) {
	// Nine turns end within the ten seconds of starts, and the last comes after a long think time.
	run := score.Run{Rate: 1, StartingSeconds: 10, Samples: append(make([]score.Sample, 9), score.Sample{Scheduled: 100_000})}
	run.Summary = score.Summarize(run.Samples, score.Objective{})
	if run.ServedRate() != 0.9 || run.Pace() < 1 {
		t.Errorf("%g turns a second were served", run.ServedRate())
	}
}
