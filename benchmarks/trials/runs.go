package main

import (
	"context"
	"slices"

	"github.com/baton/baton/benchmarks/internal/spread"
)

// figure is one result of a trial, with its value in each run.
type figure struct {
	name   string
	digits int
	values []float64
}

// figures are the results that a trial's runs have in common, in the order in which they first came.
type figures []figure

// add keeps one run's value of a figure, which is printed with so many digits after the point.
func (all *figures) add(name string, value float64, digits int) {
	at := slices.IndexFunc(*all, func(f figure) bool { return f.name == name })
	if at < 0 {
		at = len(*all)
		*all = append(*all, figure{name: name, digits: digits})
	}
	(*all)[at].values = append((*all)[at].values, value)
}

// repeated runs a trial that has no rounds -repeats times, each on new fleets and with the next seed.
// After the runs' own reports, it prints how much their figures differ.
func repeated(runOnce func(context.Context, *env) error) func(context.Context, *env) error {
	return func(ctx context.Context, e *env) error {
		ofRun := *e
		ofRun.figures = new(figures)
		for range e.repeats {
			if err := runOnce(ctx, &ofRun); err != nil {
				return err
			}
			ofRun.seed++
		}
		if e.repeats == 1 {
			return nil
		}
		r := newReport("The medians of these %d runs (lowest-highest)", e.repeats)
		for _, f := range *ofRun.figures {
			r.row(f.name, "%s", spread.Range(f.values, f.digits))
		}
		return r.print()
	}
}
