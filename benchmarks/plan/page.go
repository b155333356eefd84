package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/kvtransfer"
)

// pageOf lays a result out for the terminal and for report.html.
func pageOf(r *Result) report.Page {
	s := r.Setup
	link := "unlimited"
	if s.Link != 0 {
		link = s.Link.String()
	}
	setting := fmt.Sprintf("Workload: %s. Objective: %.0f%% of requests within %s. Each worker's link: %s.",
		s.Workload.Describe(), 100*score.Target, s.Objective, link)
	return report.Page{
		Title: fmt.Sprintf("A prediction for %s, from a simulation of %d requests; nothing here was measured",
			s.Hardware.Model, r.Fleets[0].Requests),
		Summary: conclusions(r),
		Sections: []report.Section{
			{Lines: []string{setting}},
			goodputSection(r),
			latencySection(r),
			limitSection(r),
			ratioSection(r),
			{Heading: "Helm values", Code: strings.TrimPrefix(r.Helm, helmComment)},
			{Heading: "Notes", Lines: r.Notes},
		},
	}
}

func goodputSection(r *Result) report.Section {
	s := report.Section{Heading: "Fleets", Table: report.Table{{"fleet", "goodput, requests/s", "limited by", "GPUs", "cost/h"}}}
	figure := report.Figure{Title: "Goodput (simulated)", X: "requests/s", Series: make([]report.Series, 1)}
	for _, f := range slices.Concat(r.Fleets, r.Others) {
		goodput, limit := report.None, report.None
		if f.Goodput != nil {
			goodput = f.Ranges.Goodput.format(*f.Goodput, 1)
			interval := score.Interval{Value: *f.Goodput}
			if f.Ranges.Goodput != nil {
				interval.Low = &f.Ranges.Goodput.Low
				interval.High = &f.Ranges.Goodput.High
			}
			figure.Bars = append(figure.Bars, f.shortName())
			figure.Series[0].Add(0, interval)
		}
		if f.Limit != nil {
			limit = f.Limit.Resource
		}
		s.Table.Add(f.design.String(), goodput, limit, strconv.Itoa(f.design.gpuCount()), report.Number(f.Cost))
	}
	if len(figure.Bars) > 1 {
		s.Figures = []report.Figure{figure}
	}
	return s
}

func latencySection(r *Result) report.Section {
	s := report.Section{
		Heading: fmt.Sprintf("At %s requests/s", report.Number(r.Setup.Rate)),
		Table:   report.Table{{"fleet", "attainment, %", "p90 ms: TTFT", "TPOT", "worst gap", "cache hits", "split"}},
	}
	p90 := func(d *score.Distribution, interval *Range) string {
		if d == nil {
			return report.None
		}
		return interval.format(d.P90, 1)
	}
	for _, f := range r.Fleets {
		splitShare := report.None
		if f.SplitShare != nil {
			splitShare = report.Percent(*f.SplitShare)
		}
		s.Table.Add(f.shortName(), f.Ranges.Attainment.format(f.Attainment, 100), p90(f.TTFT, f.Ranges.TTFT), p90(f.TPOT, f.Ranges.TPOT),
			p90(f.WorstGap, f.Ranges.WorstGap), report.Percent(f.CacheHits), splitShare)
	}
	return s
}

func limitSection(r *Result) report.Section {
	s := report.Section{Heading: "What limits them"}
	for _, f := range r.Fleets {
		if f.Limit != nil {
			s.Lines = append(s.Lines, fmt.Sprintf("%s is limited by %s. %s", f.shortName(), f.Limit.Resource, f.Limit.explain()))
		}
	}
	return s
}

// ratioSection shows how the goodput depends on the ratio, on the machines of the best split fleet.
func ratioSection(r *Result) report.Section {
	if len(r.Ratios) < 2 {
		return report.Section{}
	}
	split, colocated := r.splitAndColocated()
	figure := report.Figure{Title: "Goodput by ratio (simulated)", X: "prefill : decode workers", Y: "requests/s"}
	s := report.Section{
		Heading: fmt.Sprintf("Goodput by ratio, with prefill on %s and decode on %s", split.Prefiller, split.Decoder),
		Table:   report.Table{{"ratio"}},
	}
	for _, kind := range r.Ratios[0].Goodputs {
		s.Table[0] = append(s.Table[0], kind.Kind)
		figure.Series = append(figure.Series, report.Series{Name: kind.Kind})
	}
	for x, ratio := range r.Ratios {
		row := []string{ratio.Fleet.String()}
		for i, kind := range ratio.Goodputs {
			row = append(row, report.Number(kind.Goodput))
			figure.Series[i].Add(float64(x), score.Interval{Value: kind.Goodput})
		}
		s.Table.Add(row...)
		figure.Ticks = append(figure.Ticks, ratio.Fleet.String())
	}
	if colocated.Goodput != nil {
		figure.Level = *colocated.Goodput
		figure.LevelName = "colocated"
	}
	s.Figures = []report.Figure{figure}
	return s
}

// conclusions are the report's opening lines: the answer, the gain, and the link speed from which it holds.
func conclusions(r *Result) []string {
	var lines []string
	switch first := r.Fleets[0]; {
	case r.Setup.GPUCount > 0:
		lines = bestUseLines(r)
	case r.Setup.Fleet.Decode > 0 && first.Attainment >= score.Target:
		lines = []string{fmt.Sprintf("The fleet %s meets the objective.", r.Setup.Fleet)}
	case r.Setup.Fleet.Decode > 0 && first.Limit != nil:
		lines = []string{fmt.Sprintf("The fleet %s misses the objective. It is limited by %s.", r.Setup.Fleet, first.Limit.Resource)}
	case r.Setup.Fleet.Decode > 0:
		lines = []string{fmt.Sprintf("The fleet %s misses the objective.", r.Setup.Fleet)}
	default:
		lines = cheapestLines(r)
	}
	if r.GoodputGain == nil {
		return lines
	}
	gain := fmt.Sprintf("At its goodput, the split serves %s times as much for its cost as the best colocated layout (%s).",
		formatGain(*r.GoodputGain, r.GainRange), strings.TrimPrefix(r.Rival, "colocated: "))
	if *r.GoodputGain > 1/leastGain && *r.GoodputGain < leastGain {
		gain += " That is a tie, within the precision of the search."
	}
	return append(lines, gain, breakEvenLine(r))
}

func formatGain(gain float64, interval *Range) string {
	if interval == nil {
		return fmt.Sprintf("%.2f", gain)
	}
	return fmt.Sprintf("%.2f (%.2f to %.2f)", gain, interval.Low, interval.High)
}

func bestUseLines(r *Result) []string {
	first := r.Fleets[0]
	gpus := fmt.Sprintf("%d × %s", r.Setup.GPUCount, first.Decoder.Name)
	var answer string
	switch {
	case len(r.Fleets) == 1:
		answer = "No split fleet was tried on " + gpus + "."
	case first.Prefill == 0:
		answer = "A split does not pay on " + gpus + "."
	case r.GoodputGain == nil:
		answer = "A split pays on " + gpus + ": no colocated layout meets the objective at any rate."
	case r.GainRange != nil && r.GainRange.Low <= 1:
		answer = "A split may pay on " + gpus + ", but the gain is within the prediction's interval."
	default:
		answer = "A split pays on " + gpus + "."
	}
	best := first
	// A fleet that leaves GPUs idle can serve the most for its cost, and yet not the most.
	if first.design.gpuCount() < r.Setup.GPUCount {
		all := slices.Concat(r.Fleets, r.Others)
		best = slices.MaxFunc(all, func(a, b Fleet) int { return cmp.Compare(a.goodputOrZero(), b.goodputOrZero()) })
	}
	lines := []string{answer, fmt.Sprintf("The best use of them is %s, with a goodput of %s requests/s.",
		best.inWords(), best.Ranges.Goodput.format(best.goodputOrZero(), 1))}
	if _, colocated := r.splitAndColocated(); colocated.design.gpuCount() < r.Setup.GPUCount {
		lines = append(lines, fmt.Sprintf("The strongest colocated layout uses only %d GPUs, so the gain counts what each GPU serves.",
			colocated.design.gpuCount()))
	}
	return lines
}

func cheapestLines(r *Result) []string {
	first := r.Fleets[0]
	lines := []string{"Do not split: the cheapest fleet found is colocated."}
	if first.Prefill > 0 {
		lines[0] = fmt.Sprintf("Split: the cheapest fleet found has %d prefill and %d decode workers, a ratio of %.2f.",
			first.Prefill, first.Decode, float64(first.Prefill)/float64(first.Decode))
	}
	if r.CostGain == nil {
		return append(lines, "No fleet of the other kind was found that meets the objective.")
	}
	lines = append(lines, fmt.Sprintf("At this rate, the split fleet costs %.2f times the colocated one.", 1 / *r.CostGain))
	if r.GoodputGain != nil && (*r.CostGain > 1) != (*r.GoodputGain > 1) {
		lines = append(lines, "Workers come whole, so the answer can change with the rate.")
	}
	return lines
}

func breakEvenLine(r *Result) string {
	name := func(link *kvtransfer.Rate) string {
		switch {
		case link == nil:
			return "no link"
		case *link == 0:
			return "any link"
		default:
			return link.String()
		}
	}
	var line string
	switch {
	case r.BreakEven == nil:
		line = "It pays at no link speed."
	case *r.BreakEven == 0:
		line = "No link is too slow for it to break even."
	default:
		line = fmt.Sprintf("It breaks even at a link speed of %s for each worker, and loses on a slower link.", r.BreakEven)
	}
	if i := r.BreakEvenRange; i != nil && name(&i.Low) != name(i.High) {
		line += fmt.Sprintf(" Within the interval, that runs from %s to %s.", name(&i.Low), name(i.High))
	}
	return line
}
