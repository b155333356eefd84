package main

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	overloadFactor                                  = 10
	overloadTime                                    = time.Minute
	overloadPrompt, overloadOutput, overloadClients = 2000, 100, 160
)

// overloadTrial offers a fleet ten times what it can serve.
func overloadTrial(ctx context.Context, e *env) error {
	capacity := 0.0
	for _, onMiss := range []string{"serve", "refuse"} {
		f, err := startFleet(ctx, e.baton, simFlags(e.profile, 1, 1, "--interactive-on-miss", onMiss, "--kv-store", "8MiB"))
		if err != nil {
			return err
		}
		// The capacity is measured on the first fleet, which serves late requests and so refuses none of the closed loop's.
		if capacity == 0 {
			capacity, err = closedLoop(ctx, f, overloadClients, 20*time.Second, overloadRequests(0))
		}
		if err == nil {
			err = overloadOn(ctx, e, f, onMiss, capacity)
		}
		f.stop()
		if err != nil {
			return err
		}
	}
	return nil
}

func overloadRequests(phase int) requestAt {
	return func(i int) ([]int32, int) { return byteTokens(seeded(phase, i), overloadPrompt), overloadOutput }
}

func overloadOn(ctx context.Context, e *env, f *fleet, onMiss string, capacity float64) error {
	rate := overloadFactor * capacity
	arrivals := poisson(rate, overloadTime, e.seed)
	var outcomes []outcome
	var memory []float64
	group, running := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		outcomes, err = openLoop(running, f, arrivals, overloadRequests(1))
		return err
	})
	group.Go(func() error {
		for range overloadTime / time.Second {
			mebibytes, err := f.residentMiB(running)
			memory = append(memory, mebibytes)
			if err != nil || wait.Sleep(running, time.Second) != nil {
				return err
			}
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return err
	}

	var refusals, ttfts, itls []time.Duration
	for _, o := range outcomes {
		if o.refusal != nil {
			refusals = append(refusals, o.last)
		} else {
			ttfts = append(ttfts, o.first)
			itls = append(itls, time.Duration(o.record.GetItlMs().GetP95()*float64(time.Millisecond)))
		}
	}
	r := newReport("overload (simulated, %s, 1 + 1 workers) with --interactive-on-miss %s: "+
		"%.0f requests/s for %s, of %d + %d tokens, where %.1f can be served",
		e.profile, onMiss, rate, overloadTime, overloadPrompt, overloadOutput, capacity)
	r.row("Served", "%d of %d, %.1f a second", len(ttfts), len(outcomes), float64(len(ttfts))/overloadTime.Seconds())
	refusal := stats.Percentiles(refusals)
	r.row("A refusal takes (ms)", "p50 %.1f, p99 %.1f", refusal.GetP50(), refusal.GetP99())
	firstPeak, secondPeak := slices.Max(memory[:len(memory)/2]), slices.Max(memory[len(memory)/2:])
	r.row("All processes' memory (MiB)", "%.0f before, at most %.0f in the first half and %.0f in the second",
		memory[0], firstPeak, secondPeak)
	p95TTFT := stats.Percentiles(ttfts).GetP95()
	e.figures.add(onMiss+": served", float64(len(ttfts)), 0)
	e.figures.add(onMiss+": their p95 TTFT (ms)", p95TTFT, 0)
	e.figures.add(onMiss+": a refusal's p99 (ms)", refusal.GetP99(), 1)
	e.figures.add(onMiss+": peak memory in the first half (MiB)", firstPeak, 0)
	e.figures.add(onMiss+": peak memory in the second half (MiB)", secondPeak, 0)
	if onMiss == "serve" {
		r.row("p95 TTFT of the served (ms)", "%.0f", p95TTFT)
		return r.print()
	}
	r.ratio("p95 TTFT of the served (ms)", p95TTFT, atMost(stats.Milliseconds(ttftObjective)))
	r.ratio("p95 of their own p95 ITL (ms)", stats.Percentiles(itls).GetP95(), atMost(stats.Milliseconds(itlObjective)))
	return r.print()
}
