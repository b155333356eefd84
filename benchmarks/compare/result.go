package compare

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"

	"github.com/baton/baton/benchmarks/internal/profile"
	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
)

// Result is an experiment's findings. The runs' samples are in their own files.
type Result struct {
	report.Header
	Simulated     bool     `json:"simulated"`
	RandomWeights bool     `json:"random_weights,omitempty"`
	Points        []Point  `json:"settings"`
	Notes         []string `json:"notes"`
	Setup         Setup    `json:"setup"`
}

// Point is one setting's.
type Point struct {
	Setting
	Findings []Finding `json:"findings"`
	Arms     []*arm    `json:"arms"`
}

// Setup is the experiment, and where it was concluded.
type Setup struct {
	report.Origin
	Config
}

func conclude(c Config, points []*point, resumed int) *Result {
	r := &Result{Header: report.Header{Format: "baton-compare", Version: 1}, Setup: Setup{report.Here(), c}, Notes: slices.Clone(points[0].source.Notes)}
	for _, p := range points {
		r.Points = append(r.Points, Point{p.Setting, c.findings(p), p.arms})
	}
	note := func(format string, values ...any) {
		if text := fmt.Sprintf(format, values...); !slices.Contains(r.Notes, text) {
			r.Notes = append(r.Notes, text)
		}
	}
	if c.Repeats == 1 {
		note("One repeat gives no intervals, so no difference counts as clear; raise --repeats.")
	} else {
		note("Figures are means of %d repeats, ± their 95%% interval. A verdict needs the interval of the paired differences to exclude 0.", c.Repeats)
	}
	if resumed > 0 {
		note("%d runs were measured earlier, and read from %s. A running server is known only by its name and URL: rename it if it has changed.", resumed, c.Out)
	}
	for m := range r.measurements() {
		r.Simulated = r.Simulated || m.run.Simulated
		r.RandomWeights = r.RandomWeights || m.arm.workers.RandomWeights()
		if m.arm.Flags == nil {
			note("That %s has the same hardware, model, KV type and speculation as the others is not checked.", m.arm.family())
		}
	}
	r.Notes = append(r.Notes, r.warnings()...)
	return r
}

// warnings has those of each arm's first run that has any.
func (r *Result) warnings() (all []string) {
	warned := map[string]int{}
	var order []string
	first := map[string]measurement{}
	for m := range r.measurements() {
		if name := m.arm.Name; len(load.Warnings(m.run)) > 0 {
			warned[name]++
			if warned[name] == 1 {
				order, first[name] = append(order, name), m
			}
		}
	}
	for _, name := range order {
		run := first[name].run
		for _, warning := range load.Warnings(run) {
			all = append(all, fmt.Sprintf("%s has warnings in %d runs. At %s, %s.", name, warned[name], load.Describe(run.Rate, run.Concurrency), warning))
		}
	}
	return all
}

type measurement struct {
	Setting
	arm    *arm
	repeat int
	run    score.Run
}

func (r *Result) measurements() iter.Seq[measurement] {
	return func(yield func(measurement) bool) {
		for _, p := range r.Points {
			for _, a := range p.Arms {
				for repeat, runs := range a.runs {
					if slices.ContainsFunc(runs, func(run score.Run) bool { return !yield(measurement{p.Setting, a, repeat + 1, run}) }) {
						return
					}
				}
			}
		}
	}
}

// Text is for a terminal.
func (r *Result) Text() string { return r.page().Text() }

// JSON is the whole result.
func (r *Result) JSON() (string, error) { return report.JSON(r) }

func (r *Result) save(out report.Folder) (err error) {
	page := r.page()
	page.Setup, err = report.JSON(r.Setup)
	if err != nil {
		return err
	}
	runs, requests := r.runTables()
	// The first arm that has the most roles.
	measured := slices.MaxFunc(r.Points[0].Arms, func(a, b *arm) int { return roles(a.workers) - roles(b.workers) })
	return errors.Join(
		report.WriteJSON(out, "result.json", r), out.WriteCSV("summary.csv", r.summaryTable()), out.WriteCSV("runs.csv", runs),
		out.WriteCSV("requests.csv", requests), out.WritePage(page), profile.Save(out, measured.workers, measured.busiest.Samples))
}

func roles(workers load.Workers) int {
	seen := map[string]bool{}
	for _, w := range workers {
		seen[w.GetRole()] = true
	}
	return len(seen)
}

func (r *Result) summaryTable() report.Table {
	table := report.Table{slices.Concat(axes, []string{"question", "arm", "best_of_family", "figure", "mean", "low", "high", "simulated"})}
	for _, p := range r.Points {
		for _, f := range p.Findings {
			for _, row := range f.Rows {
				for i, v := range row.Values {
					if v != nil {
						table.Add(append(p.values(), f.Question, row.Arm, strconv.FormatBool(row.Best), f.Figures[i],
							report.Exact(v.Value), report.Blank(v.Low), report.Blank(v.High), strconv.FormatBool(r.Simulated))...)
					}
				}
			}
		}
	}
	return table
}

func (r *Result) runTables() (runs, requests report.Table) {
	keys := slices.Concat(axes, []string{"arm", "repeat", "rate", "concurrency"})
	columns := slices.Concat(keys, []string{"requests", "errors", "attainment", "requests_per_s", "output_tokens_per_s", "cache_hits", "split_share", "simulated"})
	for _, name := range []string{"ttft", "itl", "worst_gap", "tpot", "total"} {
		columns = append(columns, name+"_p50_ms", name+"_p90_ms", name+"_p99_ms")
	}
	runs, requests = report.Table{columns}, report.Table{slices.Concat(keys, report.SampleColumns())}
	for m := range r.measurements() {
		run := m.run
		key := append(m.values(), m.arm.Name, strconv.Itoa(m.repeat), report.Exact(run.Rate), strconv.Itoa(run.Concurrency))
		row := slices.Concat(key, []string{
			strconv.Itoa(run.Requests), strconv.Itoa(run.Errors), report.Exact(run.Attainment), report.Exact(run.RequestRate),
			report.Exact(run.OutputRate), report.Exact(run.CacheHits), report.Blank(run.SplitShare), strconv.FormatBool(run.Simulated),
		})
		for _, d := range []*score.Distribution{run.TTFT, run.ITL, run.WorstGap, run.TPOT, run.Total} {
			if d == nil {
				row = append(row, "", "", "")
			} else {
				row = append(row, report.Exact(d.P50), report.Exact(d.P90), report.Exact(d.P99))
			}
		}
		runs.Add(row...)
		for _, s := range run.Samples {
			requests.Add(slices.Concat(key, report.SampleRow(s, r.Setup.Objectives[0]))...)
		}
	}
	return runs, requests
}
