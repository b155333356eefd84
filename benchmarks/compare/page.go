package compare

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
)

// pageOf lays a result out for the terminal and for report.html.
func pageOf(r *Result) report.Page {
	page := report.Page{Title: "Comparison" + r.label()}
	if figures := sweepFigures(r); figures != nil {
		page.Sections = append(page.Sections, report.Section{Heading: "The sweep", Figures: figures})
	}
	for i, p := range r.Points {
		for _, f := range p.Findings {
			page.Sections = append(page.Sections, findingSection(f, p.describe()))
		}
		page.Sections = append(page.Sections, report.Section{Figures: pointFigures(p, i+1, r.label())})
	}
	page.Sections = append(page.Sections, report.Section{Heading: "Notes", Lines: r.Notes})
	return page
}

// margin is half the width of a symmetric confidence interval, or 0 if there is no interval.
func margin(v *score.Interval) float64 {
	if v.High == nil {
		return 0
	}
	return *v.High - v.Value
}

func findingSection(f Finding, setting string) report.Section {
	s := report.Section{Heading: f.Question + " (" + setting + ")", Table: report.Table{append([]string{"arm"}, f.Figures...)}}
	for _, row := range f.Rows {
		cells := []string{row.Arm}
		for _, v := range row.Values {
			switch {
			case v == nil:
				cells = append(cells, report.None)
			case margin(v) == 0:
				cells = append(cells, report.Number(v.Value))
			default:
				cells = append(cells, report.Number(v.Value)+" ±"+report.Number(margin(v)))
			}
		}
		s.Table.Add(cells...)
		if row.Caveat != "" {
			s.Lines = append(s.Lines, row.Arm+": "+row.Caveat+".")
		}
	}
	for _, v := range f.Verdicts {
		s.Lines = append(s.Lines, "Verdict: "+v.Text)
	}
	return s
}

// pointFigures draw the attainment and each latency against the rate, and then the stages of each arm's first run.
// The number tells the points' files apart.
func pointFigures(p Point, number int, label string) (figures []report.Figure) {
	for _, m := range latencyMetrics(0) {
		figure := report.Figure{
			File:  fmt.Sprintf("%s-%d", strings.ReplaceAll(strings.ToLower(m.name), " ", "-"), number),
			Title: p.describe() + label, X: "requests/s", Y: m.name + ", " + m.unit,
		}
		// Attainment is the only one of these metrics in which higher is better.
		if m.direction == higherIsBetter {
			figure.Level = 100 * score.Target
		}
		for _, a := range p.Arms {
			figure.Series = append(figure.Series, seriesByRate(a, m))
		}
		figures = append(figures, figure)
	}
	var names []string
	var firsts []score.Summary
	for _, a := range p.Arms {
		names = append(names, a.Name)
		firsts = append(firsts, a.runs[0][0].Summary)
	}
	return append(figures, report.StageFigure(fmt.Sprintf("stages-%d", number), names, firsts)...)
}

// seriesByRate has a point for each rate that an arm was tried at, with the mean of the repeats that tried it.
// A closed loop has no rate of its own, so it is drawn at the rate that it achieved.
func seriesByRate(a *arm, m metric) report.Series {
	values := map[float64][]float64{}
	achieved := map[float64][]float64{}
	for _, run := range slices.Concat(a.runs...) {
		if value := m.of([]score.Run{run}); value != nil {
			values[run.Rate] = append(values[run.Rate], *value)
			achieved[run.Rate] = append(achieved[run.Rate], run.RequestRate)
		}
	}
	series := report.Series{Name: a.Name}
	for _, rate := range slices.Sorted(maps.Keys(values)) {
		mean := score.Mean(values[rate])
		if rate == 0 {
			rate = score.Mean(achieved[0]).Value
		}
		series.Add(rate, mean.Value, margin(&mean))
	}
	return series
}

// sweepFigures draw the first finding's first metric along each axis that is swept, with the other axes at their first value.
func sweepFigures(r *Result) (figures []report.Figure) {
	first := r.Points[0]
	for axis, name := range axes {
		f := first.Findings[0]
		figure := report.Figure{
			File: "sweep-" + name, Title: f.Question + r.label(), X: name, Y: f.Figures[0], Series: make([]report.Series, len(f.Rows)),
		}
		for _, p := range r.Points {
			if !slices.Equal(slices.Delete(p.values(), axis, axis+1), slices.Delete(first.values(), axis, axis+1)) {
				continue
			}
			for i, row := range p.Findings[0].Rows {
				figure.Series[i].Name = row.Arm
				figure.Series[i].Add(float64(len(figure.Ticks)), row.Values[0].Value, margin(row.Values[0]))
			}
			figure.Ticks = append(figure.Ticks, p.values()[axis])
		}
		if len(figure.Ticks) > 1 {
			figures = append(figures, figure)
		}
	}
	return figures
}
