package compare

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
)

// pageOf lays a result out for the terminal and for report.html.
func pageOf(r *Result) report.Page {
	page := report.Page{Title: "Comparison" + r.label(), Summary: summaryOf(r)}
	page.Sections = append(page.Sections, report.Section{Heading: "The sweep", Figures: sweepFigures(r)})
	for i, p := range r.Points {
		for _, f := range p.Findings {
			page.Sections = append(page.Sections, findingSection(f, p.describe()))
		}
		page.Sections = append(page.Sections, report.Section{Figures: pointFigures(p, i+1, r.label())})
	}
	page.Sections = append(page.Sections, whatRanSection(r), report.Section{Heading: "Notes", Lines: r.Notes})
	return page
}

// summaryOf returns the headline of each setting's first finding, and for a sweep first the number of settings that each arm wins.
func summaryOf(r *Result) (lines []string) {
	if len(r.Points) == 1 {
		f := r.Points[0].Findings[0]
		return append(slices.Clone(f.Headline), fmt.Sprintf("%s (%s).", f.Question, r.Points[0].describe()))
	}
	won := map[string]int{}
	for _, p := range r.Points {
		f := p.Findings[0]
		lines = append(lines, fmt.Sprintf("With %s: %s", p.describe(), f.Headline[0]))
		if f.Winner != "" {
			won[f.Winner]++
		}
	}
	var counts []string
	for _, arm := range slices.Sorted(maps.Keys(won)) {
		counts = append(counts, fmt.Sprintf("%s wins %d", arm, won[arm]))
	}
	tally := fmt.Sprintf("Of %d settings, %s.", len(r.Points), cmp.Or(strings.Join(counts, ", "), "none has a clear winner"))
	return slices.Insert(lines, 0, tally)
}

// whatRanSection names each arm's model, engine and devices, as the server itself gave them.
func whatRanSection(r *Result) report.Section {
	s := report.Section{Heading: "What ran"}
	for _, p := range r.Points {
		for _, a := range p.Arms {
			if line := a.Name + ": " + a.Ran + "."; !slices.Contains(s.Lines, line) {
				s.Lines = append(s.Lines, line)
			}
		}
	}
	s.Lines = append(s.Lines, "Workload: "+r.workload+".")
	return s
}

func findingSection(f Finding, setting string) report.Section {
	s := report.Section{Heading: f.Question + " (" + setting + ")", Table: report.Table{append([]string{"arm"}, f.Figures...)}}
	for _, row := range f.Rows {
		cells := []string{row.Arm}
		for _, v := range row.Values {
			if v == nil {
				cells = append(cells, report.None)
			} else {
				cells = append(cells, report.Interval(*v))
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

// pointFigures draw the attainment and each latency, and then the stages. The number tells the points' files apart.
// With several rates, each arm is a line over them. With one load, each arm is a bar.
func pointFigures(p Point, number int, label string) (figures []report.Figure) {
	first := p.Arms[0].runs[0][0]
	atFirstLoad := load.Describe(first.Rate, first.Concurrency)
	hasOneLoad := len(p.Arms[0].runs[0]) == 1
	for _, m := range latencyMetrics(0) {
		figure := report.Figure{
			File:  fmt.Sprintf("%s-%d", strings.ReplaceAll(strings.ToLower(m.name), " ", "-"), number),
			Title: p.describe() + label, X: "requests/s", Y: m.name + ", " + m.unit, Ceiling: m.ceiling(),
		}
		// Attainment is the only one of these metrics in which higher is better.
		if m.direction == higherIsBetter {
			figure.Level = 100 * score.Target
		}
		if hasOneLoad {
			figure = withBars(figure, p.Arms, m)
			figure.Title = m.name + " at " + atFirstLoad + label
		} else {
			for _, a := range p.Arms {
				figure.Series = append(figure.Series, seriesByRate(a, m))
			}
		}
		if figure.Series[0].Len() > 0 || len(figure.Series) > 1 {
			figures = append(figures, figure)
		}
	}
	// The first run of every repeat has the same load in all arms.
	var names []string
	var groups [][]score.Sample
	for _, a := range p.Arms {
		var samples []score.Sample
		for _, runs := range a.runs {
			samples = append(samples, runs[0].Samples...)
		}
		names = append(names, a.Name)
		groups = append(groups, samples)
	}
	title := "Stages of the TTFT at " + atFirstLoad + label
	return append(figures, report.StageFigure(fmt.Sprintf("stages-%d", number), title, names, groups)...)
}

// withBars gives a figure a bar for each arm that has a metric, in place of its lines.
func withBars(figure report.Figure, arms []*arm, m metric) report.Figure {
	figure.X = m.unit
	figure.Y = ""
	figure.Series = make([]report.Series, 1)
	for _, a := range arms {
		if row := newFinding("", []metric{m}, []*arm{a}).Rows[0]; row.Values[0] != nil {
			figure.Bars = append(figure.Bars, a.Name)
			figure.Series[0].Add(0, *row.Values[0])
		}
	}
	return figure
}

// seriesByRate has a point for each rate that an arm was tried at, with the mean of the repeats that tried it.
func seriesByRate(a *arm, m metric) report.Series {
	values := map[float64][]float64{}
	for _, run := range slices.Concat(a.runs...) {
		if value := m.of([]score.Run{run}); value != nil {
			values[run.Rate] = append(values[run.Rate], *value)
		}
	}
	series := report.Series{Name: a.Name}
	for _, rate := range slices.Sorted(maps.Keys(values)) {
		series.Add(rate, m.mean(values[rate]))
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
			Ceiling: f.metrics[0].ceiling(),
		}
		for _, p := range r.Points {
			if !slices.Equal(slices.Delete(p.values(), axis, axis+1), slices.Delete(first.values(), axis, axis+1)) {
				continue
			}
			for i, row := range p.Findings[0].Rows {
				figure.Series[i].Name = row.Arm
				figure.Series[i].Add(float64(len(figure.Ticks)), *row.Values[0])
			}
			figure.Ticks = append(figure.Ticks, p.values()[axis])
		}
		if len(figure.Ticks) > 1 {
			figures = append(figures, figure)
		}
	}
	return figures
}
