// Package bench measures one server under a workload, and says what changed since an earlier result.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/term/progress"
)

// Config says how a benchmark is run and judged.
type Config struct {
	load.Schedule
	// Devices is the number that goodput is divided by. If it is 0, Baton's GPUs or workers are counted.
	Devices int `json:"devices,omitempty"`
	// Baseline is the path of an earlier result, and Tolerance the share by which a figure may be worse than in that result.
	Baseline  string  `json:"baseline,omitempty"`
	Tolerance float64 `json:"tolerance"`
	// Out is a folder for the files, if any are wanted.
	Out string `json:"-"`
}

// Bench is a benchmark that has been checked and is ready to run.
type Bench struct {
	config   Config
	source   *workload.Source
	baseline *Result
}

// New checks the settings and reads the trace and the baseline, so that a fault in them shows before any load is sent.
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

// Run measures the target. If any request was completed it returns a result, even together with an error.
func (b *Bench) Run(ctx context.Context, target *load.Target, display progress.Display) (*Result, error) {
	schedule := b.config.Schedule
	r := &Result{
		Header:   header,
		Warnings: append([]string{}, b.source.Notes...),
		Setup:    Setup{report.Here(), b.config, b.source, target},
	}
	requestTime, err := schedule.WarmUp(ctx, target, b.source, display)
	if err != nil {
		return nil, err
	}
	if schedule.Search && len(schedule.Rates) == 0 && !b.source.Timed() && requestTime > 0 {
		// The search starts at the rate at which one request follows just after another.
		schedule.Rates = []float64{min(1000, max(0.02, float64(time.Second)/float64(requestTime)))}
	}
	r.Runs, err = b.runAll(ctx, schedule, target, display)
	if len(r.Runs) == 0 {
		return nil, err
	}
	if err != nil {
		r.Warnings = append(r.Warnings, "The run was interrupted. Requests that were in flight are left out, which flatters the figures.")
	} else if err := target.RefreshWorkers(ctx); err != nil {
		r.Warnings = append(r.Warnings, "The workers are as they were before the run, since they could not be listed after it.")
	}
	r.summarize()
	if b.baseline != nil {
		changes, warnings := compareResults(b.baseline, r)
		r.Changes = changes
		r.Warnings = append(r.Warnings, warnings...)
	}
	return r, cmp.Or(err, r.failure())
}

// runAll makes the schedule's runs. After an error, it returns the runs that have any requests.
func (b *Bench) runAll(ctx context.Context, s load.Schedule, target *load.Target, display progress.Display) (runs []score.Run, _ error) {
	stopWatching := target.WatchCosts(ctx)
	defer stopWatching()
	for {
		rate, more := s.Next(b.source, runs)
		if !more {
			return runs, nil
		}
		run, err := s.Run(ctx, target, b.source, load.RunOptions{Rate: rate, Display: display})
		if run.Requests > 0 {
			runs = append(runs, run)
		}
		if err != nil {
			return runs, err
		}
	}
}
