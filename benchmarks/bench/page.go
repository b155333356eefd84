package bench

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/services/telemetry/stats"
)

// pageOf lays a result out for the terminal and for report.html.
func pageOf(r *Result) report.Page {
	title := fmt.Sprintf("%s at %s%s", cmp.Or(r.Setup.Target.Model, "The server"), r.Setup.Target.Address, r.label())
	page := report.Page{Title: title}
	if workers := r.Setup.Target.Workers; len(workers) > 0 {
		page.Sections = append(page.Sections, report.Section{Lines: []string{"What ran: " + workers.Describe() + "."}})
	}
	page.Sections = append(page.Sections, latenciesSection(r))
	if len(r.Stages) > 0 {
		page.Sections = append(page.Sections, stagesSection(r))
	}
	page.Sections = append(page.Sections, byRateSection(r))
	if len(r.Changes) > 0 {
		page.Sections = append(page.Sections, changesSection(r))
	}
	if len(r.Warnings) > 0 {
		page.Sections = append(page.Sections, report.Section{Heading: "Warnings", Lines: r.Warnings})
	}
	return page
}

func percentileRow(name string, d *score.Distribution) []string {
	row := []string{name}
	for _, ms := range []float64{d.P50, d.P90, d.P95, d.P99, d.Max, d.Mean} {
		row = append(row, report.Number(ms))
	}
	return row
}

var percentileColumns = []string{"ms", "p50", "p90", "p95", "p99", "max", "mean"}

func latenciesSection(r *Result) report.Section {
	s := report.Section{
		Heading: fmt.Sprintf("%d requests at %s, in %s s", r.Requests, load.Describe(r.Rate, r.Concurrency), report.Number(r.Seconds)),
		Table:   report.Table{percentileColumns},
	}
	percents := make([]float64, 100)
	for i := range percents {
		percents[i] = float64(i + 1)
	}
	for _, m := range []struct {
		name string
		*score.Distribution
	}{{"TTFT", r.TTFT}, {"ITL", r.ITL}, {"Worst gap", r.WorstGap}, {"TPOT", r.TPOT}, {"Total time", r.Total}} {
		if m.Distribution != nil {
			s.Table.Add(percentileRow(m.name, m.Distribution)...)
			s.Figures = append(s.Figures, report.Figure{
				Title: m.name + r.label(), X: "ms", Y: "% at or below", Series: []report.Series{{X: m.Curve, Y: percents}},
			})
		}
	}
	s.Lines = []string{
		fmt.Sprintf("Throughput: %s requests/s, %s input and %s output tokens/s",
			report.Number(r.RequestRate), report.Number(r.InputRate), report.Number(r.OutputRate)),
		fmt.Sprintf("Attainment: %s at %s; %d failed or were refused", report.Percent(r.Attainment), r.Setup.Objectives[0], r.Errors),
		"Cache hits: " + report.Percent(r.CacheHits) + " of input tokens",
	}
	if r.SplitShare != nil {
		s.Lines = append(s.Lines, "Split: "+report.Percent(*r.SplitShare)+" of requests")
	}
	if r.Joules != nil {
		s.Lines = append(s.Lines,
			fmt.Sprintf("GPU energy: %s J, %s J for each output token", report.Number(*r.Joules), report.Number(*r.JoulesPerToken)))
	}
	return s
}

func stagesSection(r *Result) report.Section {
	s := report.Section{Heading: "Stages of the TTFT, at the gateway", Table: report.Table{percentileColumns}}
	for _, name := range stats.StageNames {
		if d := r.Stages[name]; d != nil {
			s.Table.Add(percentileRow(name, d)...)
		}
	}
	var names []string
	var samples [][]score.Sample
	for _, run := range r.Runs {
		names = append(names, load.Describe(run.Rate, run.Concurrency))
		samples = append(samples, run.Samples)
	}
	s.Figures = report.StageFigure("", "Stages of the TTFT"+r.label(), names, samples)
	return s
}

func byRateSection(r *Result) report.Section {
	figure := report.Figure{
		Title: "Attainment against rate" + r.label(), X: "requests/s", Y: "attainment, %", Level: 100 * score.Target, Ceiling: 100,
	}
	table := report.Table{{"requests/s", "TTFT p90", "TPOT p90", "worst gap p90", "errors"}}
	for _, o := range r.Setup.Objectives {
		table[0] = append(table[0], o.String())
		figure.Series = append(figure.Series, report.Series{Name: o.String()})
	}
	for _, run := range r.Runs {
		rate := cmp.Or(run.Rate, run.RequestRate)
		row := []string{report.Number(rate), report.P90(run.TTFT), report.P90(run.TPOT), report.P90(run.WorstGap), strconv.Itoa(run.Errors)}
		for i, o := range r.Setup.Objectives {
			attained := o.Attainment(run.Samples)
			row = append(row, report.Percent(attained))
			series := &figure.Series[i]
			series.X = append(series.X, rate)
			series.Y = append(series.Y, 100*attained)
		}
		table.Add(row...)
	}
	s := report.Section{Heading: "Attainment by rate"}
	if len(r.Runs) > 1 {
		s.Figures = []report.Figure{figure}
	}
	if len(r.Runs) > 1 || len(r.Setup.Objectives) > 1 {
		s.Table = table
	}
	for _, g := range r.Goodput {
		line := fmt.Sprintf("Goodput at %s: %s requests/s", g.Objective, g.Goodput)
		if g.PerDevice != nil && g.Rate > 0 {
			line += fmt.Sprintf(", or %s for each of %d devices", report.Number(*g.PerDevice), r.Setup.Devices)
		}
		s.Lines = append(s.Lines, line)
	}
	return s
}

func changesSection(r *Result) report.Section {
	s := report.Section{
		Heading: "Against the baseline", Table: report.Table{{"figure", "load", "before", "after", "difference (95% interval)", "verdict"}},
		Lines: []string{
			fmt.Sprintf("A figure is worse or better if its whole interval lies beyond %s of the baseline's.", report.Percent(r.Setup.Tolerance)),
		},
	}
	for _, c := range r.Changes {
		s.Table.Add(c.Figure, c.Load, report.Number(c.Before), report.Number(c.After), report.Interval(c.Difference), c.Verdict)
	}
	// With one run, the column for the load says nothing.
	if len(r.Runs) == 1 {
		for i, row := range s.Table {
			s.Table[i] = slices.Delete(row, 1, 2)
		}
	}
	return s
}
