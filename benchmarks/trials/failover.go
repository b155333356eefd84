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
	// signalAfter is the number of generated tokens at which the worker gets its signal.
	signalAfter = 32
)

// failoverTrial measures a stream's longest gap when its decode worker is killed, frozen or told to stop.
func failoverTrial(ctx context.Context, e *env) error {
	for _, arm := range []struct {
		name   string
		flags  []string
		output int
	}{
		{e.profile + " (simulated)", simFlags(e.profile, 1, 2, "--prefill", "0"), 600},
		{e.model, e.realFlags("--prefill", "0", "--decode", "2", "--kv-type", "f16"), 96},
	} {
		f, err := startFleet(ctx, e.baton, append(arm.flags, "--speculate", "off"))
		if err != nil {
			return err
		}
		err = failoverOn(ctx, e, f, arm.name, arm.output)
		f.stop()
		if err != nil {
			return err
		}
	}
	return nil
}

func failoverOn(ctx context.Context, e *env, f *fleet, name string, output int) error {
	rounds := 3 * e.repeats
	r := newReport("failover on %s: the longest gap (ms) of a stream after %d prompt tokens, with two decode workers; "+
		"medians (quartiles) of %d rounds", name, failoverPrompt, rounds)
	prompt := func(seed, length int) []int32 { return byteTokens(seeded(seed, length), length) }
	gaps := map[syscall.Signal][]float64{}
	var recomputing, beyond []float64
	for round := range rounds {
		if err := f.awaitIdle(ctx); err != nil {
			return err
		}
		cold, err := f.generateAlone(ctx, prompt(round, failoverPrompt+signalAfter), 1)
		if err != nil {
			return err
		}
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGTERM} {
			gap, err := gapAfterSignal(ctx, f, prompt(round<<8+int(signal), failoverPrompt), output, signal)
			if err != nil {
				return fmt.Errorf("%s: %w", signal, err)
			}
			gaps[signal] = append(gaps[signal], gap)
		}
		recomputing = append(recomputing, cold.ttftMS())
		beyond = append(beyond, gaps[syscall.SIGKILL][round]-cold.ttftMS())
	}
	r.rounds("Computing as many tokens anew", recomputing)
	r.rounds("Killed", gaps[syscall.SIGKILL])
	r.rounds("Frozen", gaps[syscall.SIGSTOP])
	r.rounds("Told to stop", gaps[syscall.SIGTERM])
	r.ratio("Killed, the most beyond computing anew", slices.Max(beyond), atMost(250))
	r.ratio("Frozen, the most beyond computing anew", slices.Max(gaps[syscall.SIGSTOP])-slices.Min(recomputing), atMost(5000))
	return r.print()
}

// gapAfterSignal starts a stream on an idle fleet, sends a signal to the stream's worker, and returns the stream's longest gap.
func gapAfterSignal(ctx context.Context, f *fleet, prompt []int32, output int, signal syscall.Signal) (gapMS float64, err error) {
	if err := f.awaitIdle(ctx); err != nil {
		return 0, err
	}
	victim := 0
	got, err := f.generate(ctx, time.Now(), prompt, output, func(tokens int) error {
		if tokens != signalAfter {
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
