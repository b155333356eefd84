package compare

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
)

func (r *Result) page() report.Page {
	page := report.Page{Title: "Comparison" + report.Label(r.Simulated, r.RandomWeights)}
	if figures := r.sweepFigures(); figures != nil {
		page.Sections = append(page.Sections, report.Section{Heading: "The sweep", Figures: figures})
	}
	for i, p := range r.Points {
		for _, f := range p.Findings {
			page.Sections = append(page.Sections, f.section(p.describe()))
		}
		page.Sections = append(page.Sections, report.Section{Figures: r.pointFigures(p, i+1)})
	}
	page.Sections = append(page.Sections, report.Section{Heading: "Notes", Lines: r.Notes})
	return page
}

func (s Setting) describe() string {
	parts := []string{"fleet " + s.Fleet.String()}
	if s.Fleet.Decode == 0 {
		parts[0] = "outside servers"
	}
	if s.Link > 0 {
		parts = append(parts, s.Link.String()+" link")
	}
	if !s.Input.IsZero() {
		parts = append(parts, s.Input.String()+" in")
	}
	if !s.Output.IsZero() {
		parts = append(parts, s.Output.String()+" out")
	}
	return strings.Join(parts, ", ")
}

func margin(v *score.Interval) float64 {
	if v.High == nil {
		return 0
	}
	return *v.High - v.Value
}

func (f Finding) section(setting string) report.Section {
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

// pointFigures have each rate that an arm was tried at, as the mean of the repeats that tried it.
func (r *Result) pointFigures(p Point, number int) (figures []report.Figure) {
	for _, fig := range loadFigures(0, false)[:4] {
		figure := report.Figure{
			File: fmt.Sprintf("%s-%d", strings.ReplaceAll(strings.ToLower(fig.name), " ", "-"), number), Title: p.describe() + report.Label(r.Simulated, r.RandomWeights),
			X: "requests/s", Y: fig.name + ", " + fig.unit,
		}
		if fig.sign > 0 {
			figure.Level = 100 * score.Target
		}
		for _, a := range p.Arms {
			figure.Series = append(figure.Series, a.byRate(fig))
		}
		figures = append(figures, figure)
	}
	var names []string
	var firsts []score.Summary
	for _, a := range p.Arms {
		names, firsts = append(names, a.Name), append(firsts, a.runs[0][0].Summary)
	}
	return append(figures, report.StageFigure(fmt.Sprintf("stages-%d", number), names, firsts)...)
}

func (a *arm) byRate(fig figure) report.Series {
	values, achieved := map[float64][]float64{}, map[float64][]float64{}
	for _, run := range slices.Concat(a.runs...) {
		if value := fig.of([]score.Run{run}); value != nil {
			values[run.Rate], achieved[run.Rate] = append(values[run.Rate], *value), append(achieved[run.Rate], run.RequestRate)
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

// sweepFigures show the first finding along each list that is swept, with the other lists at their first value.
func (r *Result) sweepFigures() (figures []report.Figure) {
	first := r.Points[0]
	for axis, name := range axes {
		f := first.Findings[0]
		figure := report.Figure{File: "sweep-" + name, Title: f.Question + report.Label(r.Simulated, r.RandomWeights), X: name, Y: f.Figures[0], Series: make([]report.Series, len(f.Rows))}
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
