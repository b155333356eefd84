package compare

import (
	"cmp"
	"slices"

	"github.com/baton/baton/benchmarks/score"
)

// figure is read from an arm's runs in one repeat.
type figure struct {
	name, unit string
	// sign is 1 if more is better, -1 if less is, and 0 if it only informs.
	sign float64
	of   func([]score.Run) *float64
}

// loadFigures are of the run at a rate, or of the only run.
func loadFigures(rate float64, closed bool) []figure {
	at := func(read func(score.Run) *float64) func([]score.Run) *float64 {
		return func(runs []score.Run) *float64 {
			return read(runs[max(0, slices.IndexFunc(runs, func(r score.Run) bool { return r.Rate == rate }))])
		}
	}
	p90 := func(name string, pick func(score.Run) *score.Distribution) figure {
		return figure{name + " p90", "ms", -1, at(func(r score.Run) *float64 {
			if pick(r) == nil {
				return nil
			}
			return &pick(r).P90
		})}
	}
	// An open loop's throughput is mostly its rate.
	throughput := figure{"output", "tokens/s", 0, at(func(r score.Run) *float64 { return &r.OutputRate })}
	if closed {
		throughput.sign = 1
	}
	return append([]figure{
		{"attainment", "%", 1, at(func(r score.Run) *float64 { return percent(&r.Attainment) })},
		p90("TTFT", func(r score.Run) *score.Distribution { return r.TTFT }),
		p90("TPOT", func(r score.Run) *score.Distribution { return r.TPOT }),
		p90("worst gap", func(r score.Run) *score.Distribution { return r.WorstGap }),
		throughput,
	}, shareFigures(at)...)
}

func percent(share *float64) *float64 {
	if share == nil {
		return nil
	}
	return new(100 * *share)
}

func shareFigures(over func(func(score.Run) *float64) func([]score.Run) *float64) []figure {
	return []figure{
		{"cache hits", "%", 0, over(func(r score.Run) *float64 { return percent(&r.CacheHits) })},
		{"split", "%", 0, over(func(r score.Run) *float64 { return percent(r.SplitShare) })},
	}
}

// goodputFigures gives the shares of the run that bounds the goodput.
func goodputFigures(o score.Objective) []figure {
	return append([]figure{{"goodput", "requests/s", 1, func(runs []score.Run) *float64 { return new(score.GoodputOf(runs, o).Rate) }}},
		shareFigures(func(read func(score.Run) *float64) func([]score.Run) *float64 {
			return func(runs []score.Run) *float64 {
				g := score.GoodputOf(runs, o)
				return read(runs[slices.IndexFunc(runs, func(r score.Run) bool { return r.Rate == cmp.Or(g.Passed, g.Failed) })])
			}
		})...)
}
