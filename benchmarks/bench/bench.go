// Package bench measures one server under a workload, and says what changed since an earlier result.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/term/progress"
)

// Config is a benchmark.
type Config struct {
	load.Schedule
	// Devices is what goodput is divided by; 0 asks Baton.
	Devices int `json:"devices,omitempty"`
	// Baseline is an earlier result's path, and Tolerance the share by which a figure may be worse.
	Baseline  string  `json:"baseline,omitempty"`
	Tolerance float64 `json:"tolerance"`
	// Out is a folder for the files, if any are wanted.
	Out string `json:"-"`
}

var header = report.Header{Format: "baton-bench", Version: 1}

// Result has its headline run's figures at the top: the only run, or the fastest that met the objective, or else the slowest.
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

	out report.Folder
}

// Goodput is for one objective.
type Goodput struct {
	score.Goodput
	PerDevice *float64 `json:"rate_per_device,omitempty"`
}

// Setup is all that a result depends on.
type Setup struct {
	report.Origin
	Config
	Workload *workload.Source `json:"workload"`
	Target   *load.Target     `json:"target"`
}

// Bench is checked and ready to run.
type Bench struct {
	config   Config
	source   *workload.Source
	baseline *Result
}

// New reads the files, so that their faults show before any load is sent.
func New(c Config, spec workload.Spec) (b *Bench, err error) {
	b = &Bench{config: c}
	if !(c.Tolerance >= 0 && c.Tolerance <= 10) || c.Devices < 0 {
		return nil, errors.New("--tolerance must be a share such as 0.05, and --devices above 0")
	}
	if err := c.Check(); err != nil {
		return nil, err
	}
	b.source, err = workload.Open(spec)
	if err != nil {
		return nil, err
	}
	if c.Baseline != "" {
		b.baseline, err = readBaseline(c.Baseline)
		if err != nil {
			return nil, fmt.Errorf("--baseline: %w", err)
		}
	}
	if c.Out != "" {
		err = report.Folder(c.Out).Prepare()
	}
	return b, err
}

// Run returns a result if any request was over, also beside an error.
func (b *Bench) Run(ctx context.Context, target *load.Target, display progress.Display) (*Result, error) {
	c := b.config
	r := &Result{Header: header, Warnings: append([]string{}, b.source.Notes...), Setup: Setup{report.Here(), c, b.source, target}, out: report.Folder(c.Out)}
	each, err := c.WarmUp(ctx, target, b.source, display)
	if err != nil {
		return nil, err
	}
	if c.Search && len(c.Rates) == 0 && !b.source.Timed() && each > 0 {
		c.Rates = []float64{min(1000, max(0.02, float64(time.Second)/float64(each)))}
	}
	stop := target.Watch(ctx)
	for err == nil {
		rate, more := c.Next(b.source, r.Runs)
		if !more {
			break
		}
		var run score.Run
		run, err = c.Send(ctx, target, b.source, load.Turn{Rate: rate, Display: display})
		if run.Requests > 0 {
			r.Runs = append(r.Runs, run)
		}
	}
	stop()
	if len(r.Runs) == 0 {
		return nil, err
	}
	if err != nil {
		r.Warnings = append(r.Warnings, "The run was interrupted. Requests that were in flight are left out, which flatters the figures.")
	} else if err := target.Survey(ctx); err != nil {
		r.Warnings = append(r.Warnings, "The workers are as they were before the run, since they could not be listed after it.")
	}
	r.conclude(b.baseline)
	return r, cmp.Or(err, r.verdict())
}

func (r *Result) conclude(baseline *Result) {
	c := r.Setup.Config
	slices.SortStableFunc(r.Runs, func(a, b score.Run) int { return cmp.Compare(a.Rate, b.Rate) })
	r.RandomWeights = r.Setup.Target.Workers.RandomWeights()
	r.Setup.Devices = cmp.Or(c.Devices, r.Setup.Target.Workers.Devices())
	if c.Search || len(r.Runs) > 1 {
		for _, o := range c.Objectives {
			g := Goodput{Goodput: score.GoodputOf(r.Runs, o)}
			if r.Setup.Devices > 0 {
				g.PerDevice = new(g.Rate / float64(r.Setup.Devices))
			}
			r.Goodput = append(r.Goodput, g)
		}
	}
	headline := r.headline()
	r.Rate, r.Concurrency, r.Summary = headline.Rate, headline.Concurrency, headline.Summary
	for _, run := range r.Runs {
		for _, warning := range load.Warnings(run) {
			r.Warnings = append(r.Warnings, fmt.Sprintf("At %s, %s.", load.Describe(run.Rate, run.Concurrency), warning))
		}
	}
	if baseline != nil {
		r.compareWith(baseline)
	}
}

func (r *Result) headline() score.Run {
	passed := score.GoodputOf(r.Runs, r.Setup.Objectives[0]).Passed
	return r.Runs[max(0, slices.IndexFunc(r.Runs, func(run score.Run) bool { return run.Rate == passed }))]
}

// ErrRegression says that a figure is worse than the baseline's.
var ErrRegression = errors.New("a regression against the baseline")

func (r *Result) verdict() error {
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
