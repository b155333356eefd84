package compare

import (
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/baton/baton/benchmarks/internal/profile"
	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
)

// Result is the content of result.json: an experiment's findings. The runs' samples are in the runs' own files.
type Result struct {
	report.Header
	Simulated     bool     `json:"simulated"`
	RandomWeights bool     `json:"random_weights,omitempty"`
	Points        []Point  `json:"settings"`
	Notes         []string `json:"notes"`
	Setup         Setup    `json:"setup"`

	// workload names the workload, apart from the lengths that each setting has.
	workload string
}

// Point has the findings at one setting.
type Point struct {
	Setting
	Findings []Finding `json:"findings"`
	Arms     []*arm    `json:"arms"`
}

// Setup is the experiment, and the build and machine that wrote its result.
type Setup struct {
	report.Origin
	Config
}

// newResult draws the findings from the points' runs, of which resumed were read from an earlier attempt.
func newResult(c Config, points []*point, resumed int) *Result {
	r := &Result{
		Header: report.Header{Format: "baton-compare", Version: 1},
		Setup:  Setup{report.Here(), c},
		Notes:  slices.Clone(points[0].source.Notes),
	}
	r.workload = "made-up prompts"
	if source := points[0].source; source.Trace+source.Preset != "" {
		r.workload = source.Describe()
	}
	for _, p := range points {
		r.Points = append(r.Points, Point{p.Setting, findingsAt(c, p), p.arms})
	}
	note := func(format string, values ...any) {
		if text := fmt.Sprintf(format, values...); !slices.Contains(r.Notes, text) {
			r.Notes = append(r.Notes, text)
		}
	}
	if c.Repeats == 1 {
		note("One repeat gives no intervals, so no difference counts as clear; raise --repeats.")
	} else {
		note("Figures are means of %d repeats, with their 95%% interval in brackets, cut to the values that are possible. "+
			"A verdict needs the interval of the paired differences to exclude 0.", c.Repeats)
	}
	if resumed > 0 {
		note("%d runs were measured earlier, and read from %s. "+
			"A running server is known only by its name and URL: rename it if it has changed.", resumed, c.Out)
	}
	for m := range r.measurements() {
		r.Simulated = r.Simulated || m.run.Simulated
		r.RandomWeights = r.RandomWeights || m.arm.workers.RandomWeights()
		if !m.arm.isLocal() {
			note("That %s has the same hardware, model, KV type and speculation as the others is not checked.", m.arm.family())
		}
	}
	r.Notes = append(r.Notes, r.warnings()...)
	return r
}

// warnings returns, for each arm, the warnings of its first run that has any, with the number of its runs that have some.
func (r *Result) warnings() (all []string) {
	counts := map[string]int{}
	var firsts []measurement
	for m := range r.measurements() {
		if len(load.Warnings(m.run)) == 0 {
			continue
		}
		counts[m.arm.Name]++
		if counts[m.arm.Name] == 1 {
			firsts = append(firsts, m)
		}
	}
	for _, m := range firsts {
		atLoad := load.Describe(m.run.Rate, m.run.Concurrency)
		for _, warning := range load.Warnings(m.run) {
			all = append(all, fmt.Sprintf("%s has warnings in %d runs. At %s, %s.", m.arm.Name, counts[m.arm.Name], atLoad, warning))
		}
	}
	return all
}

// measurement is one run with its place in the experiment. Its repeat counts from 1.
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
					for _, run := range runs {
						if !yield(measurement{p.Setting, a, repeat + 1, run}) {
							return
						}
					}
				}
			}
		}
	}
}

func (r *Result) label() string { return report.Label(r.Simulated, r.RandomWeights) }

// Text returns the report for a terminal.
func (r *Result) Text() string { return pageOf(r).Text() }

// JSON returns the whole result.
func (r *Result) JSON() (string, error) { return report.JSON(r) }

func (r *Result) save(out report.Folder) (err error) {
	page := pageOf(r)
	page.Setup, err = report.JSON(r.Setup)
	if err != nil {
		return err
	}
	runs, requests := runTables(r)
	// The profile is taken from the first arm with the most roles, so that it has a prefill worker if any arm does.
	measured := slices.MaxFunc(r.Points[0].Arms, func(a, b *arm) int { return countRoles(a.workers) - countRoles(b.workers) })
	return errors.Join(
		report.WriteJSON(out, "result.json", r), out.WriteCSV("summary.csv", summaryTable(r)), out.WriteCSV("runs.csv", runs),
		out.WriteCSV("requests.csv", requests), out.WritePage(page), profile.Save(out, measured.workers, measured.busiest.Samples))
}

func countRoles(workers load.Workers) int {
	seen := map[string]bool{}
	for _, w := range workers {
		seen[w.GetRole()] = true
	}
	return len(seen)
}
