package main

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/baton/baton/benchmarks/internal/scripted"
	"github.com/baton/baton/benchmarks/internal/wait"

	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
)

// addedTrial measures the latency that Baton adds: the TTFT with an engine that takes no time, beside a server that answers at once.
func addedTrial(ctx context.Context, e *env) error {
	shape := loadShape{input: 512, output: 4, requests: 500, rate: 100}
	r := newReport("added (simulated, instant steps): the client's TTFT for %d prompts of %d tokens, %g a second",
		shape.requests, shape.input, shape.rate)
	server := scripted.Start(scripted.Script{})
	defer server.Close()
	target, err := load.OpenAI(ctx, server.Base(), "", load.RequestOptions{API: load.Completions})
	if err != nil {
		return err
	}
	defer target.Close()
	direct, err := shape.sendTo(ctx, target)
	if err != nil {
		return err
	}
	r.row("A server that answers at once", "p50 %.2f ms, p99 %.2f ms", direct.TTFT.P50, direct.TTFT.P99)
	for _, split := range []string{"never", "always"} {
		err := forEachAPI(ctx, e, instantFlags(1, "--split", split), func(_ *fleet, api string, target *load.Target) error {
			run, err := shape.sendTo(ctx, target)
			if err != nil {
				return err
			}
			added := run.TTFT.P50 - direct.TTFT.P50
			r.row("--split "+split+", "+api, "p50 %.2f ms, p99 %.2f ms; %.2f ms more at p50  %s",
				run.TTFT.P50, run.TTFT.P99, added, atMost(2).judge(added))
			e.figures.add("--split "+split+", "+api+": added at p50 (ms)", added, 1)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return r.print()
}

// streamsTrial measures the gateway's memory with many streams open at once. Its steps are slow enough for the streams to pile up.
func streamsTrial(ctx context.Context, e *env) error {
	const step, count = time.Second, 10_000
	shape := loadShape{input: 256, output: 32, requests: count, rate: 500}
	profile, err := writePacedProfile(e.baton.Dir, step)
	if err != nil {
		return err
	}
	r := newReport("streams (simulated, a token a second): %d prompts of %d tokens", count, shape.input)
	flags := simFlags(profile, 1, 4, "--speculate", "off", "--split", "always")
	err = forEachAPI(ctx, e, flags, func(f *fleet, api string, target *load.Target) error {
		gateway, err := f.gatewayProcess(ctx)
		if err != nil {
			return err
		}
		var peak uint64
		stop := wait.Every(ctx, 100*time.Millisecond, func(context.Context) {
			if memory, err := gateway.MemoryInfoWithContext(ctx); err == nil {
				peak = max(peak, memory.RSS)
			}
		})
		run, err := shape.sendTo(ctx, target)
		stop()
		if err != nil {
			return err
		}
		// The streams that were open at once are those that had not ended when the last stream got its first token.
		var allBegun float64
		for _, s := range run.Samples {
			allBegun = max(allBegun, s.Scheduled+s.TTFT)
		}
		open := len(slices.DeleteFunc(run.Samples, func(s score.Sample) bool { return s.Scheduled+s.Total < allBegun }))
		megabytes := float64(peak) / 1e6
		r.row(api, "%d open at once; the gateway's peak memory is %.0f MB  %s", open, megabytes, atMost(1000).judge(megabytes))
		e.figures.add(api+": the gateway's peak memory (MB)", megabytes, 0)
		return nil
	})
	return cmp.Or(err, r.print())
}
