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

// added measures the whole TTFT of an engine that takes no time.
func (b *bench) added(ctx context.Context) error {
	shape := batch{input: 512, output: 4, requests: 500 * b.repeats, rate: 100}
	r := newReport("added (simulated, instant steps): the client's TTFT for %d prompts of %d tokens, %g a second", shape.requests, shape.input, shape.rate)
	server := scripted.Start(scripted.Script{})
	defer server.Close()
	target, err := load.OpenAI(ctx, server.Base(), "", load.Asking{API: load.Completions})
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
		if err := b.withFronts(ctx, instant(1, "--split", split), func(_ *fleet, through front) error {
			run, err := shape.sendTo(ctx, through.Target)
			if err == nil {
				more := run.TTFT.P50 - direct.TTFT.P50
				r.row("--split "+split+", "+through.name, "p50 %.2f ms, p99 %.2f ms; %.2f ms more at p50  %s", run.TTFT.P50, run.TTFT.P99, more, atMost(2).judge(more))
			}
			return err
		}); err != nil {
			return err
		}
	}
	return r.print()
}

// streams keeps many open at once, with steps slow enough for that.
func (b *bench) streams(ctx context.Context) error {
	const step, count = time.Second, 10_000
	shape := batch{input: 256, output: 32, requests: count, rate: 500}
	profile, err := b.pacedProfile(step)
	if err != nil {
		return err
	}
	r := newReport("streams (simulated, a token a second): %d prompts of %d tokens", count, shape.input)
	err = b.withFronts(ctx, simFlags(profile, 1, 4, "--speculate", "off", "--split", "always"), func(f *fleet, through front) error {
		gateway, err := f.gateway(ctx)
		if err != nil {
			return err
		}
		var peak uint64
		stop := wait.Every(ctx, 100*time.Millisecond, func(context.Context) {
			if memory, err := gateway.MemoryInfoWithContext(ctx); err == nil {
				peak = max(peak, memory.RSS)
			}
		})
		run, err := shape.sendTo(ctx, through.Target)
		stop()
		if err != nil {
			return err
		}
		// Those that had not ended when the last had its first token.
		var allBegun float64
		for _, s := range run.Samples {
			allBegun = max(allBegun, s.Scheduled+s.TTFT)
		}
		open := len(slices.DeleteFunc(run.Samples, func(s score.Sample) bool { return s.Scheduled+s.Total < allBegun }))
		r.row(through.name, "%d open at once; the gateway's peak memory is %.0f MB  %s", open, float64(peak)/1e6, atMost(1000).judge(float64(peak)/1e6))
		return nil
	})
	return cmp.Or(err, r.print())
}
