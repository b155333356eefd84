package bench

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
)

const resultFile = "result.json"

func readBaseline(path string) (*Result, error) {
	r, err := report.ReadJSON[*Result](path, resultFile, header)
	if err != nil {
		return nil, err
	}
	if len(r.Runs) == 0 || len(r.Setup.Objectives) == 0 || r.Setup.Workload == nil || r.Setup.Target == nil ||
		slices.ContainsFunc(r.Runs, func(run score.Run) bool { return len(run.Samples) == 0 }) {
		return nil, fmt.Errorf("%s lacks its runs or its set-up; give the whole result", path)
	}
	return r, nil
}

// Change is one figure beside the baseline's.
type Change struct {
	Figure string  `json:"figure"`
	Load   string  `json:"load,omitempty"`
	Before float64 `json:"before"`
	After  float64 `json:"after"`
	// Difference is after minus before.
	Difference score.Interval `json:"difference"`
	Verdict    string         `json:"verdict"`
}

// A figure is worse or better only if its whole interval lies beyond the tolerance.
const worse, better, alike, unknown = "worse", "better", "no clear change", "too few requests"

// figure is what is compared. A difference within floor is none, whatever the tolerance.
type figure struct {
	name         string
	of           score.Statistic
	higherBetter bool
	floor        float64
}

func figures(o score.Objective) (all []figure) {
	// The generator itself is right within a millisecond.
	const floorMS = 1
	for _, m := range []struct {
		name string
		score.Measure
	}{{"TTFT", score.TTFT}, {"TPOT", score.TPOT}, {"worst gap", score.WorstGap}, {"total time", score.Total}} {
		for _, percent := range []int{50, 90} {
			all = append(all, figure{name: fmt.Sprintf("%s p%d (ms)", m.name, percent), of: m.Percentile(percent), floor: floorMS})
		}
	}
	percent := func(o score.Objective) score.Statistic {
		return func(samples []score.Sample) float64 { return 100 * o.Attainment(samples) }
	}
	return append(all, figure{name: "attainment (%)", of: percent(o), higherBetter: true}, figure{name: "served (%)", of: percent(score.Objective{}), higherBetter: true})
}

func (f figure) judge(c Change, tolerance float64) Change {
	margin := max(f.floor, tolerance*c.Before)
	rose, fell := c.Difference.Above(margin), c.Difference.Below(-margin)
	switch {
	case c.Difference.Low == nil:
		c.Verdict = unknown
	case !rose && !fell:
		c.Verdict = alike
	case rose == f.higherBetter:
		c.Verdict = better
	default:
		c.Verdict = worse
	}
	return c
}

// compareWith pairs the runs of equal load, or the only two.
func (r *Result) compareWith(old *Result) {
	for _, run := range r.Runs {
		i := slices.IndexFunc(old.Runs, func(o score.Run) bool { return o.Rate == run.Rate && o.Concurrency == run.Concurrency })
		if i < 0 && len(r.Runs)+len(old.Runs) == 2 {
			i = 0
			r.Warnings = append(r.Warnings, "The baseline's load was "+load.Describe(old.Runs[0].Rate, old.Runs[0].Concurrency)+".")
		}
		if i >= 0 {
			r.compareRuns(old.Runs[i], run)
		}
	}
	for _, g := range r.Goodput {
		// Each lies somewhere between a rate that passed and one that failed.
		if before := score.GoodputOf(old.Runs, g.Objective); len(old.Goodput) > 0 {
			const unbounded = 1e9
			top := func(g score.Goodput) float64 {
				if g.Failed == 0 {
					return unbounded
				}
				return g.Failed
			}
			r.Changes = append(r.Changes, figure{higherBetter: true}.judge(Change{
				Figure: "goodput at " + g.Objective.String(), Before: before.Rate, After: g.Rate,
				Difference: score.Interval{Value: g.Rate - before.Rate, Low: new(g.Passed - top(before)), High: new(top(g.Goodput) - before.Passed)},
			}, r.Setup.Tolerance))
		}
	}
	if describeWorkload(old) != describeWorkload(r) {
		r.Warnings = append(r.Warnings, "The baseline has another workload or model: "+describeWorkload(old))
	}
}

func describeWorkload(r *Result) string {
	source := *r.Setup.Workload
	source.Trace = ""
	text, _ := json.Marshal(source)
	return fmt.Sprintf("%s on %s%s", text, r.Setup.Target.Model, report.Label(r.Simulated, r.RandomWeights))
}

func (r *Result) compareRuns(old, run score.Run) {
	for _, f := range figures(r.Setup.Objectives[0]) {
		c := Change{Figure: f.name, Load: load.Describe(run.Rate, run.Concurrency), Before: f.of(old.Samples), After: f.of(run.Samples)}
		if !math.IsNaN(c.Before + c.After) {
			c.Difference = score.Change(old.Samples, run.Samples, f.of)
			r.Changes = append(r.Changes, f.judge(c, r.Setup.Tolerance))
		}
	}
}
