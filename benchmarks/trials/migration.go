package main

import (
	"context"
	"slices"
	"syscall"

	"github.com/baton/baton/benchmarks/internal/spread"
)

// migrationTrial measures what a live migration adds to a stream's longest gap, on the real model.
// The stream leaves a worker that drains, by the same messages as one that moves back from a prefill worker.
func migrationTrial(ctx context.Context, e *env) error {
	const output = 96
	rounds := 7 * e.repeats
	f, err := startFleet(ctx, e.baton, e.realFlags("--prefill", "0", "--decode", "2", "--speculate", "off"))
	if err != nil {
		return err
	}
	defer f.stop()
	var steps, stayed, moved, added []float64
	for round := range rounds {
		if err := f.awaitIdle(ctx); err != nil {
			return err
		}
		control, err := f.generateAlone(ctx, wordTokens(seeded(round, 0), failoverPrompt), output)
		if err != nil {
			return err
		}
		gap, err := gapAfterSignal(ctx, f, wordTokens(seeded(round, 1), failoverPrompt), output, syscall.SIGTERM)
		if err != nil {
			return err
		}
		step := control.record.GetItlMs().GetP50()
		steps = append(steps, step)
		stayed = append(stayed, control.record.GetItlMs().GetMax())
		moved = append(moved, gap)
		added = append(added, gap/step-1)
	}
	r := newReport("migration on %s: %d tokens after %d, in ms; medians (quartiles) of %d rounds", e.model, output, failoverPrompt, rounds)
	r.rounds("A step", steps)
	r.rounds("The longest gap of a stream that stays", stayed)
	r.rounds("The longest gap of a stream that moves", moved)
	r.row("Steps that it adds to that gap", "%s, at most %.2f  %s",
		spread.Summary(added, 2), slices.Max(added), atMost(2).judge(spread.Median(added)))
	return r.print()
}
