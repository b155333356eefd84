package bench

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
)

func readBaseline(path string) (*Result, error) {
	r, err := report.ReadJSON[*Result](path, resultFile, header)
	if err != nil {
		return nil, err
	}
	hasSetup := len(r.Setup.Objectives) > 0 && r.Setup.Workload != nil && r.Setup.Target != nil
	hasSamples := len(r.Runs) > 0 && !slices.ContainsFunc(r.Runs, func(run score.Run) bool { return len(run.Samples) == 0 })
	if !hasSetup || !hasSamples {
		return nil, fmt.Errorf("%s lacks its runs or its set-up; give the whole result", path)
	}
	return r, nil
}

// Change compares one figure with the baseline's.
type Change struct {
	Figure string  `json:"figure"`
	Load   string  `json:"load,omitempty"`
	Before float64 `json:"before"`
	After  float64 `json:"after"`
	// Difference is after minus before.
	Difference score.Interval `json:"difference"`
	Verdict    string         `json:"verdict"`
}

// These are the values of Change.Verdict.
const worse, better, alike, unknown = "worse", "better", "no clear change", "too few requests"

// metric is a statistic that is compared with the baseline's.
type metric struct {
	name         string
	of           score.Statistic
	higherBetter bool
	// noise is a difference that never counts as a change, whatever the tolerance.
	noise float64
}

func metrics(o score.Objective) (all []metric) {
	// The generator's own measurements are right to within a millisecond.
	const noiseMS = 1
	for _, m := range []struct {
		name string
		score.Measure
	}{{"TTFT", score.TTFT}, {"TPOT", score.TPOT}, {"worst gap", score.WorstGap}, {"total time", score.Total}} {
		for _, percent := range []int{50, 90} {
			all = append(all, metric{name: fmt.Sprintf("%s p%d (ms)", m.name, percent), of: m.Percentile(percent), noise: noiseMS})
		}
	}
	percentMeeting := func(o score.Objective) score.Statistic {
		return func(samples []score.Sample) float64 { return 100 * o.Attainment(samples) }
	}
	return append(all,
		metric{name: "attainment (%)", of: percentMeeting(o), higherBetter: true},
		metric{name: "served (%)", of: percentMeeting(score.Objective{}), higherBetter: true})
}

// verdict calls a change worse or better only if its whole confidence interval lies beyond the tolerance.
func (m metric) verdict(c Change, tolerance float64) string {
	margin := max(m.noise, tolerance*c.Before)
	rose, fell := c.Difference.Above(margin), c.Difference.Below(-margin)
	switch {
	case c.Difference.Low == nil:
		return unknown
	case !rose && !fell:
		return alike
	case rose == m.higherBetter:
		return better
	default:
		return worse
	}
}

// compareResults compares the runs that have equal loads. If each result has just one run, those are compared whatever their loads.
func compareResults(old, r *Result) (changes []Change, warnings []string) {
	for _, run := range r.Runs {
		i := slices.IndexFunc(old.Runs, func(o score.Run) bool { return o.Rate == run.Rate && o.Concurrency == run.Concurrency })
		if i < 0 && len(r.Runs) == 1 && len(old.Runs) == 1 {
			i = 0
			warnings = append(warnings, "The baseline's load was "+load.Describe(old.Runs[0].Rate, old.Runs[0].Concurrency)+".")
		}
		if i >= 0 {
			changes = append(changes, compareRuns(old.Runs[i], run, r.Setup.Config)...)
		}
	}
	if len(old.Goodput) > 0 {
		for _, g := range r.Goodput {
			changes = append(changes, compareGoodputs(score.GoodputOf(old.Runs, g.Objective), g.Goodput, r.Setup.Tolerance))
		}
	}
	if describeWorkload(old) != describeWorkload(r) {
		warnings = append(warnings, "The baseline has another workload or model: "+describeWorkload(old))
	}
	return changes, warnings
}

func compareRuns(old, run score.Run, config Config) (changes []Change) {
	for _, m := range metrics(config.Objectives[0]) {
		c := Change{Figure: m.name, Load: load.Describe(run.Rate, run.Concurrency), Before: m.of(old.Samples), After: m.of(run.Samples)}
		if math.IsNaN(c.Before) || math.IsNaN(c.After) {
			continue
		}
		c.Difference = score.Change(old.Samples, run.Samples, m.of)
		c.Verdict = m.verdict(c, config.Tolerance)
		changes = append(changes, c)
	}
	return changes
}

// compareGoodputs knows only that each goodput lies between a rate that passed and a rate that failed. The interval covers all of that.
func compareGoodputs(before, after score.Goodput, tolerance float64) Change {
	// This stands for infinity, which JSON lacks, where no rate failed.
	const unbounded = 1e9
	c := Change{Figure: "goodput at " + after.Objective.String(), Before: before.Rate, After: after.Rate, Difference: score.Interval{
		Value: after.Rate - before.Rate,
		Low:   new(after.Passed - cmp.Or(before.Failed, unbounded)),
		High:  new(cmp.Or(after.Failed, unbounded) - before.Passed),
	}}
	c.Verdict = metric{higherBetter: true}.verdict(c, tolerance)
	return c
}

// describeWorkload leaves out a trace's path, since the trace's digest identifies it wherever it lies.
func describeWorkload(r *Result) string {
	source := *r.Setup.Workload
	source.Trace = ""
	text, _ := json.Marshal(source)
	return fmt.Sprintf("%s on %s%s", text, r.Setup.Target.Model, r.label())
}
