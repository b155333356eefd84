package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	failoverPrompt = 512
	// A worker is struck once it has generated so many tokens.
	struckAfter = 32
)

// failover measures a stream's longest gap when its decode worker is killed, frozen or told to stop.
func (b *bench) failover(ctx context.Context) error {
	for _, arm := range []struct {
		name   string
		flags  []string
		output int
	}{
		{b.profile + " (simulated)", simFlags(b.profile, 1, 2, "--prefill", "0"), 600},
		{b.model, b.realFlags("--prefill", "0", "--decode", "2", "--kv-type", "f16"), 96},
	} {
		f, err := b.up(ctx, append(arm.flags, "--speculate", "off"))
		if err != nil {
			return err
		}
		err = b.failoverOn(ctx, f, arm.name, arm.output)
		f.stop()
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) failoverOn(ctx context.Context, f *fleet, name string, output int) error {
	rounds := 3 * b.repeats
	r := newReport("failover on %s: the longest gap (ms) of a stream after %d prompt tokens, with two decode workers; medians (quartiles) of %d rounds", name, failoverPrompt, rounds)
	prompt := func(round, length int) []int32 {
		tokens := make([]int32, length)
		fillBytes(seeded(round, length), tokens)
		return tokens
	}
	gaps, recomputing, beyond := map[syscall.Signal][]float64{}, []float64(nil), []float64(nil)
	for round := range rounds {
		if err := f.awaitIdle(ctx); err != nil {
			return err
		}
		cold, err := f.alone(ctx, prompt(round, failoverPrompt+struckAfter), 1)
		if err != nil {
			return err
		}
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGTERM} {
			gap, err := f.strike(ctx, prompt(round<<8+int(signal), failoverPrompt), output, signal)
			if err != nil {
				return fmt.Errorf("%s: %w", signal, err)
			}
			gaps[signal] = append(gaps[signal], gap)
		}
		recomputing, beyond = append(recomputing, cold.ttftMS()), append(beyond, gaps[syscall.SIGKILL][round]-cold.ttftMS())
	}
	r.rounds("Computing as many tokens anew", recomputing)
	r.rounds("Killed", gaps[syscall.SIGKILL])
	r.rounds("Frozen", gaps[syscall.SIGSTOP])
	r.rounds("Told to stop", gaps[syscall.SIGTERM])
	r.ratio("Killed, the most beyond computing anew", slices.Max(beyond), atMost(250))
	r.ratio("Frozen, the most beyond computing anew", slices.Max(gaps[syscall.SIGSTOP])-slices.Min(recomputing), atMost(5000))
	return r.print()
}

// strike waits until the fleet is whole and idle, and returns the stream's longest gap.
func (f *fleet) strike(ctx context.Context, prompt []int32, output int, signal syscall.Signal) (gap float64, err error) {
	if err := f.awaitIdle(ctx); err != nil {
		return 0, err
	}
	victim := 0
	got, err := f.generateAnd(ctx, time.Now(), prompt, output, func(tokens int) error {
		if tokens != struckAfter {
			return nil
		}
		workers, err := f.listWorkers(ctx)
		i := slices.IndexFunc(workers, func(w *batonv1.Worker) bool { return w.GetLoad().GetRunning() > 0 })
		if i < 0 {
			return errors.Join(err, errors.New("no worker has the stream"))
		}
		victim = int(workers[i].GetPid())
		return syscall.Kill(victim, signal)
	})
	if signal == syscall.SIGSTOP && victim > 0 {
		err = errors.Join(err, syscall.Kill(victim, syscall.SIGCONT))
	}
	if err == nil && (got.record.GetMigrations() != 1 || len(got.tokens) != output) {
		err = fmt.Errorf("%d tokens came, with the record %v", len(got.tokens), got.record)
	}
	return got.record.GetItlMs().GetMax(), err
}
