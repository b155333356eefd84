package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/baton/baton/benchmarks/internal/profile"
	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
)

const resultFile = "result.json"

var header = report.Header{Format: "baton-bench", Version: 1}

// ErrRegression says that a figure is worse than the baseline's.
var ErrRegression = errors.New("a regression against the baseline")

// Result is the content of result.json. Its top-level figures are those of the headline run.
type Result struct {
	report.Header
	Rate        float64 `json:"rate,omitempty"`
	Concurrency int     `json:"concurrency,omitempty"`
	score.Summary
	RandomWeights bool        `json:"random_weights,omitempty"`
	Goodput       []Goodput   `json:"goodput,omitempty"`
	Changes       []Change    `json:"changes,omitempty"`
	Warnings      []string    `json:"warnings"`
	Setup         Setup       `json:"setup"`
	Runs          []score.Run `json:"runs"`
}

// Goodput is the goodput under one objective.
type Goodput struct {
	score.Goodput
	PerDevice *float64 `json:"rate_per_device,omitempty"`
}

// Setup is everything that a result depends on.
type Setup struct {
	report.Origin
	Config
	Workload *workload.Source `json:"workload"`
	Target   *load.Target     `json:"target"`
}

// summarize derives the goodputs, the headline figures and the warnings from the runs.
func (r *Result) summarize() {
	slices.SortStableFunc(r.Runs, func(a, b score.Run) int { return cmp.Compare(a.Rate, b.Rate) })
	r.RandomWeights = r.Setup.Target.Workers.RandomWeights()
	r.Setup.Devices = cmp.Or(r.Setup.Devices, r.Setup.Target.Workers.Devices())
	if r.Setup.Search || len(r.Runs) > 1 {
		for _, o := range r.Setup.Objectives {
			g := Goodput{Goodput: score.GoodputOf(r.Runs, o)}
			if r.Setup.Devices > 0 {
				g.PerDevice = new(g.Rate / float64(r.Setup.Devices))
			}
			r.Goodput = append(r.Goodput, g)
		}
	}
	headline := r.headline()
	r.Rate = headline.Rate
	r.Concurrency = headline.Concurrency
	r.Summary = headline.Summary
	for _, run := range r.Runs {
		for _, warning := range load.Warnings(run) {
			r.Warnings = append(r.Warnings, fmt.Sprintf("At %s, %s.", load.Describe(run.Rate, run.Concurrency), warning))
		}
	}
}

// headline returns the run at the highest rate that met the first objective, or else the run at the lowest rate.
func (r *Result) headline() score.Run {
	passed := score.GoodputOf(r.Runs, r.Setup.Objectives[0]).Passed
	return r.Runs[max(0, slices.IndexFunc(r.Runs, func(run score.Run) bool { return run.Rate == passed }))]
}

// failure returns the reason, if there is one, why the command must fail although it has a result.
func (r *Result) failure() error {
	if i := slices.IndexFunc(r.Changes, func(c Change) bool { return c.Verdict == worse }); i >= 0 {
		return fmt.Errorf("%w, in %s", ErrRegression, r.Changes[i].Figure)
	}
	if !slices.ContainsFunc(r.Runs, func(run score.Run) bool { return run.Errors < run.Requests }) {
		return fmt.Errorf("every request failed, the first with: %s", r.Runs[0].Samples[0].Error)
	}
	if r.Setup.Baseline != "" && !slices.ContainsFunc(r.Changes, func(c Change) bool { return c.Verdict != unknown }) {
		return errors.New("nothing could be compared with --baseline; give both the same load, of 5 requests or more")
	}
	return nil
}

func (r *Result) label() string { return report.Label(r.Simulated, r.RandomWeights) }

// Text returns the report for a terminal.
func (r *Result) Text() string { return pageOf(r).Text() }

// JSON returns the whole result.
func (r *Result) JSON() (string, error) { return report.JSON(r) }

// Save writes the result's files, if a folder was given for them.
func (r *Result) Save() error {
	out := report.Folder(r.Setup.Out)
	if out == "" {
		return nil
	}
	requests := report.Table{append([]string{"rate", "concurrency"}, report.SampleColumns()...)}
	for _, run := range r.Runs {
		for _, s := range run.Samples {
			requests.Add(append([]string{report.Exact(run.Rate), strconv.Itoa(run.Concurrency)}, report.SampleRow(s, r.Setup.Objectives[0])...)...)
		}
	}
	page := pageOf(r)
	setup, err := report.JSON(r.Setup)
	page.Setup = setup
	return errors.Join(err, report.WriteJSON(out, resultFile, r), out.WriteCSV("requests.csv", requests), out.WritePage(page),
		profile.Save(out, r.Setup.Target.Workers, r.headline().Samples))
}
