package plan

import (
	"context"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/kvtransfer"
)

// Range is the interval of a prediction: its lowest and highest value when prefill and decode each take more or less time than
// estimated, by Config.Uncertainty. It is no confidence interval, since nothing is known of how the estimate's error is distributed.
type Range struct {
	Low  float64 `json:"low"`
	High float64 `json:"high"`
}

// rangeOf returns nil if there are no values.
func rangeOf(values []float64) *Range {
	if len(values) == 0 {
		return nil
	}
	return &Range{slices.Min(values), slices.Max(values)}
}

// format returns a figure with its range in brackets, each multiplied by scale. The range may be nil.
func (r *Range) format(value, scale float64) string {
	if r == nil {
		return report.Number(scale * value)
	}
	return report.Interval(score.Interval{Value: scale * value, Low: new(scale * r.Low), High: new(scale * r.High)})
}

// Ranges are the intervals of a fleet's figures.
type Ranges struct {
	Attainment *Range `json:"attainment,omitempty"`
	TTFT       *Range `json:"ttft_p90_ms,omitempty"`
	TPOT       *Range `json:"tpot_p90_ms,omitempty"`
	WorstGap   *Range `json:"worst_gap_p90_ms,omitempty"`
	Goodput    *Range `json:"goodput,omitempty"`
}

// LinkRange is the interval of the break-even link. High is nil if, at some speeds of the workers, the split pays on no link.
type LinkRange struct {
	Low  kvtransfer.Rate  `json:"low"`
	High *kvtransfer.Rate `json:"high,omitempty"`
}

// speedCases returns the estimated speeds, and then each combination of slower and faster prefill and decode.
// The mixed cases matter most to a gain, since they move the best ratio.
func speedCases(uncertainty float64) []whatIf {
	cases := []whatIf{{}}
	for _, prefill := range []float64{-uncertainty, uncertainty} {
		for _, decode := range []float64{-uncertainty, uncertainty} {
			cases = append(cases, whatIf{prefillTime: prefill, decodeTime: decode})
		}
	}
	return cases
}

// under returns the design's goodput at other speeds.
func (r ranked) under(ctx context.Context, e *evaluator, speeds whatIf) ranked {
	r.whatIf = speeds
	expected := r.level - levelsOf(1+(speeds.prefillTime+speeds.decodeTime)/2)
	return e.best(ctx, []design{r.design}, ratesNear(expected))
}

// latencyRanges returns the intervals of a design's figures at a level.
func latencyRanges(ctx context.Context, e *evaluator, d design, level int, cases []whatIf) Ranges {
	summaries := mapAll(cases, func(speeds whatIf) score.Summary {
		changed := d
		changed.whatIf = speeds
		return e.summarize(ctx, changed, level)
	})
	var attainment, ttft, tpot, worstGap []float64
	appendP90 := func(values []float64, d *score.Distribution) []float64 {
		if d == nil {
			return values
		}
		return append(values, d.P90)
	}
	for _, s := range summaries {
		attainment = append(attainment, s.Attainment)
		ttft = appendP90(ttft, s.TTFT)
		tpot = appendP90(tpot, s.TPOT)
		worstGap = appendP90(worstGap, s.WorstGap)
	}
	return Ranges{Attainment: rangeOf(attainment), TTFT: rangeOf(ttft), TPOT: rangeOf(tpot), WorstGap: rangeOf(worstGap)}
}

// goodputRange counts a case without any goodput as 0.
func goodputRange(ctx context.Context, e *evaluator, r ranked, cases []whatIf) *Range {
	return rangeOf(mapAll(cases, func(speeds whatIf) float64 { return e.goodputOf(r.under(ctx, e, speeds)) }))
}

// duel is a split fleet's result against the strongest colocated one.
type duel struct {
	// gain is 0 if either has no goodput. breakEven is as in Result.
	gain      float64
	breakEven *kvtransfer.Rate
	// unopposed is set if only the split fleet meets the objective at any rate.
	unopposed bool
}

// duelUnder compares a split fleet with whichever rival is the strongest at some speeds.
func duelUnder(ctx context.Context, e *evaluator, split ranked, rivals []ranked, speeds whatIf) duel {
	split = split.under(ctx, e, speeds)
	rival := mostForCost(rivals).under(ctx, e, speeds)
	for _, other := range rivals {
		other.whatIf = speeds
		toBeat := rival.levelForCost(other.cost())
		if found := e.best(ctx, []design{other.design}, ratesAbove(toBeat)); found.level > toBeat {
			rival = found
		}
	}
	if !rival.hasGoodput() || split.level == maxLevel {
		return duel{unopposed: rival.level < -maxLevel && split.level >= -maxLevel}
	}
	return duel{
		gain: e.goodputOf(split) / split.cost() / (e.goodputOf(rival) / rival.cost()),
		// At this level, the split fleet serves as much for its cost as the rival.
		breakEven: e.slowestLink(ctx, split.design, rival.levelForCost(split.cost())),
	}
}

// duelRanges returns the intervals of the gain and of the break-even link. A case in which the gain has no bound is left out.
func duelRanges(duels []duel) (*Range, *LinkRange) {
	var gains []float64
	var links []kvtransfer.Rate
	for _, d := range duels {
		if d.unopposed {
			continue
		}
		gains = append(gains, d.gain)
		if d.breakEven != nil {
			links = append(links, *d.breakEven)
		}
	}
	if links == nil {
		return rangeOf(gains), nil
	}
	linkRange := &LinkRange{Low: slices.Min(links)}
	if len(links) == len(gains) {
		linkRange.High = new(slices.Max(links))
	}
	return rangeOf(gains), linkRange
}
