package main

import (
	"context"
	"slices"
	"time"

	"github.com/shirou/gopsutil/v4/process"
	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	overloadFactor                                  = 10
	overloadTime                                    = time.Minute
	overloadPrompt, overloadOutput, overloadClients = 2000, 100, 160
)

// overload offers a fleet ten times what it can serve.
func (b *bench) overload(ctx context.Context) error {
	capacity := 0.0
	for _, onMiss := range []string{"serve", "refuse"} {
		f, err := b.up(ctx, simFlags(b.profile, 1, 1, "--interactive-on-miss", onMiss, "--kv-store", "8MiB"))
		if err != nil {
			return err
		}
		// On the first fleet, which refuses none of these.
		if capacity == 0 {
			capacity, err = f.closedLoop(ctx, overloadClients, 20*time.Second, overloadRequests(0))
		}
		if err == nil {
			err = b.overloadOn(ctx, f, onMiss, capacity)
		}
		f.stop()
		if err != nil {
			return err
		}
	}
	return nil
}

func overloadRequests(phase int) requestAt {
	return func(i int) ([]int32, int) {
		prompt := make([]int32, overloadPrompt)
		fillBytes(seeded(phase, i), prompt)
		return prompt, overloadOutput
	}
}

func (b *bench) overloadOn(ctx context.Context, f *fleet, onMiss string, capacity float64) error {
	var arrivals []time.Duration
	for random, at := seeded(0, 0), time.Duration(0); at < overloadTime; at += time.Duration(random.ExpFloat64() / (overloadFactor * capacity) * float64(time.Second)) {
		arrivals = append(arrivals, at)
	}
	var outcomes []outcome
	var memory []float64
	group, running := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		outcomes, err = f.openLoop(running, arrivals, overloadRequests(1))
		return err
	})
	group.Go(func() error {
		for range overloadTime / time.Second {
			mebibytes, err := f.resident(running)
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
			ttfts, itls = append(ttfts, o.first), append(itls, time.Duration(o.record.GetItlMs().GetP95()*float64(time.Millisecond)))
		}
	}
	r := newReport("overload (simulated, %s, 1 + 1 workers) with --interactive-on-miss %s: %.0f requests/s for %s, of %d + %d tokens, where %.1f can be served",
		b.profile, onMiss, overloadFactor*capacity, overloadTime, overloadPrompt, overloadOutput, capacity)
	r.row("Served", "%d of %d, %.1f a second", len(ttfts), len(outcomes), float64(len(ttfts))/overloadTime.Seconds())
	r.row("A refusal takes (ms)", "p50 %.1f, p99 %.1f", stats.Percentiles(refusals).GetP50(), stats.Percentiles(refusals).GetP99())
	r.row("All processes' memory (MiB)", "%.0f before, at most %.0f in the first half and %.0f in the second", memory[0], slices.Max(memory[:len(memory)/2]), slices.Max(memory[len(memory)/2:]))
	if onMiss == "serve" {
		r.row("p95 TTFT of the served (ms)", "%.0f", stats.Percentiles(ttfts).GetP95())
		return r.print()
	}
	r.ratio("p95 TTFT of the served (ms)", stats.Percentiles(ttfts).GetP95(), atMost(stats.Milliseconds(ttftObjective)))
	r.ratio("p95 of their own p95 ITL (ms)", stats.Percentiles(itls).GetP95(), atMost(stats.Milliseconds(itlObjective)))
	return r.print()
}

// resident returns the mebibytes of the gateway and its workers.
func (f *fleet) resident(ctx context.Context) (mebibytes float64, err error) {
	gateway, err := f.gateway(ctx)
	if err != nil {
		return 0, err
	}
	all := []*process.Process{gateway}
	for _, w := range f.workers {
		all = append(all, &process.Process{Pid: w.GetPid()})
	}
	for _, p := range all {
		memory, err := p.MemoryInfoWithContext(ctx)
		if err != nil {
			return 0, err
		}
		mebibytes += float64(memory.RSS) / (1 << 20)
	}
	return mebibytes, nil
}
