package compare

import (
	"cmp"
	"math"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
)

// direction says which way a metric is better. Multiplying a value by it makes higher always better.
type direction float64

const (
	higherIsBetter direction = 1
	lowerIsBetter  direction = -1
	// informational metrics are shown, but decide nothing.
	informational direction = 0
)

// metric is one column of a finding.
type metric struct {
	name, unit string
	direction  direction
	// of reads the metric from the runs that an arm made in one repeat. It returns nil if they do not have it.
	of func([]score.Run) *float64
}

// ceiling is the highest value that the metric can have, or 0 if there is none. No metric is ever negative.
func (m metric) ceiling() float64 {
	if m.unit == "%" {
		return 100
	}
	return 0
}

func (m metric) format(value float64) string {
	if m.unit == "%" {
		return report.Number(value) + m.unit
	}
	return report.Number(value) + " " + m.unit
}

// mean returns the mean of some repeats' values, with an interval that has only values which the metric can have.
func (m metric) mean(values []float64) score.Interval {
	return score.Mean(values).Within(0, cmp.Or(m.ceiling(), math.Inf(1)))
}

// meanDifference is mean for the differences between two arms.
func (m metric) meanDifference(differences []float64) score.Interval {
	most := cmp.Or(m.ceiling(), math.Inf(1))
	return score.Mean(differences).Within(-most, most)
}

// runPicker chooses, among an arm's runs in one repeat, the run that a metric is read from.
type runPicker func([]score.Run) score.Run

// runAt picks the run at a rate, or else the first run.
func runAt(runs []score.Run, rate float64) score.Run {
	return runs[max(0, slices.IndexFunc(runs, func(r score.Run) bool { return r.Rate == rate }))]
}

// latencyMetrics are the attainment and the latencies of the run at a rate.
func latencyMetrics(rate float64) []metric {
	p90 := func(name string, latency func(score.Run) *score.Distribution) metric {
		return metric{name + " p90", "ms", lowerIsBetter, func(runs []score.Run) *float64 {
			d := latency(runAt(runs, rate))
			if d == nil {
				return nil
			}
			return &d.P90
		}}
	}
	return []metric{
		{"attainment", "%", higherIsBetter, func(runs []score.Run) *float64 { return new(100 * runAt(runs, rate).Attainment) }},
		p90("TTFT", func(r score.Run) *score.Distribution { return r.TTFT }),
		p90("TPOT", func(r score.Run) *score.Distribution { return r.TPOT }),
		p90("worst gap", func(r score.Run) *score.Distribution { return r.WorstGap }),
	}
}

// loadMetrics are all the metrics of the run at a rate. A rate of 0 is a closed loop.
func loadMetrics(rate float64) []metric {
	pick := func(runs []score.Run) score.Run { return runAt(runs, rate) }
	// An open loop's throughput mostly follows from its rate, so only a closed loop's can decide anything.
	throughput := metric{"output", "tokens/s", informational, func(runs []score.Run) *float64 { return new(pick(runs).OutputRate) }}
	if rate == 0 {
		throughput.direction = higherIsBetter
	}
	return slices.Concat(latencyMetrics(rate), []metric{throughput}, shareMetrics(pick))
}

// goodputMetrics are the goodput, and the shares of the run that is nearest below it, or of the lowest run if none passed.
func goodputMetrics(o score.Objective) []metric {
	goodput := metric{"goodput", "requests/s", higherIsBetter, func(runs []score.Run) *float64 { return new(score.GoodputOf(runs, o).Rate) }}
	return append([]metric{goodput}, shareMetrics(func(runs []score.Run) score.Run {
		g := score.GoodputOf(runs, o)
		return runAt(runs, cmp.Or(g.Passed, g.Failed))
	})...)
}

// shareMetrics show how much of a run was cached and how much was split, either of which can explain a difference between arms.
func shareMetrics(pick runPicker) []metric {
	return []metric{
		{"cache hits", "%", informational, func(runs []score.Run) *float64 { return new(100 * pick(runs).CacheHits) }},
		{"split", "%", informational, func(runs []score.Run) *float64 {
			share := pick(runs).SplitShare
			if share == nil {
				return nil
			}
			return new(100 * *share)
		}},
	}
}
