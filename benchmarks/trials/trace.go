package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	traceWorkers      = 4 // of each role
	workerCacheTokens = 1_000_000
)

func readTrace(o options) ([]workload.Request, error) {
	if o.tracePath == "" {
		return nil, errors.New("give a trace of github.com/kvcache-ai/Mooncake with -trace FILE, or choose other trials with -only")
	}
	source, err := workload.Open(workload.Spec{Trace: o.tracePath, Requests: o.requests, Speed: o.speed, MaxOutput: o.maxOutput})
	if err != nil {
		return nil, err
	}
	return source.Generate(0, 0, 0), nil
}

// traceTrial replays a recorded trace through each router, and compares their cache hits and TTFTs.
func traceTrial(ctx context.Context, e *env) error {
	arrivals := make([]time.Duration, len(e.trace))
	tokens := 0
	for i, t := range e.trace {
		arrivals[i] = t.At
		tokens += t.Input
	}
	const allCacheTokens = 2 * traceWorkers * workerCacheTokens
	ideal := idealCacheHits(e.trace, allCacheTokens)
	answers := "answers at full length"
	if e.maxOutput > 0 {
		answers = fmt.Sprintf("answers cut to %d tokens", e.maxOutput)
	}
	r := newReport("trace (simulated, %s, %d + %d workers): the first %d requests, %d prompt tokens, %s, at speed %g\n"+
		"Times are the profile's. Each worker caches %d tokens. A token's KV is %d bytes, so links cost far less than real ones.",
		e.profile, traceWorkers, traceWorkers, len(e.trace), tokens, answers, e.speed, workerCacheTokens, simTokenBytes)
	r.row("One ideal shared cache", "hits %s with %d tokens", percent(ideal, tokens), allCacheTokens)

	var totals []loopTotals
	for _, router := range []string{"cost", "round-robin"} {
		fmt.Fprintf(os.Stderr, "The %s router takes %s or more\n", router, arrivals[len(arrivals)-1].Round(time.Second))
		outcomes, host, err := replayThrough(ctx, e, router, arrivals)
		if err != nil {
			return fmt.Errorf("the %s router: %w", router, err)
		}
		t := totalsOf(outcomes, e.speed)
		if len(t.ttfts) == 0 {
			return fmt.Errorf("the %s router: %s", router, describeRefusals(outcomes))
		}
		ttft := stats.Percentiles(t.ttfts)
		r.row(router+": hits", "%s (local %s, peer %s)", percent(t.cached, tokens), percent(t.local, tokens), percent(t.peer, tokens))
		r.row(router+": TTFT (ms)", "p50 %.0f, p90 %.0f, p99 %.0f; %s", ttft.GetP50(), ttft.GetP90(), ttft.GetP99(), describeRefusals(outcomes))
		r.row(router+": split", "%s of requests", percent(t.split, len(t.ttfts)))
		r.row(router+": predicted TTFT", "%s", t.describePredictions())
		r.row(router+": this machine", "%s", host.describe(e.speed))
		e.figures.add(router+": hits (%)", 100*float64(t.cached)/float64(tokens), 1)
		e.figures.add(router+": hits from peers (%)", 100*float64(t.peer)/float64(tokens), 1)
		e.figures.add(router+": hits ÷ ideal", float64(t.cached)/float64(ideal), 2)
		e.figures.add(router+": p50 TTFT (ms)", ttft.GetP50(), 0)
		e.figures.add(router+": p90 TTFT (ms)", ttft.GetP90(), 0)
		e.figures.add(router+": p99 TTFT (ms)", ttft.GetP99(), 0)
		totals = append(totals, t)
	}
	r.ratio("Hits, cost ÷ ideal", float64(totals[0].cached)/float64(ideal), atLeast(0.9))
	r.row("p90 TTFT, cost ÷ round-robin", "%.3f  target: well below 1",
		stats.Percentiles(totals[0].ttfts).GetP90()/stats.Percentiles(totals[1].ttfts).GetP90())
	return r.print()
}

func replayThrough(ctx context.Context, e *env, router string, arrivals []time.Duration) ([]outcome, hostLoad, error) {
	store := simStoreBytes(workerCacheTokens)
	// Speculation is off, because made-up tokens say nothing about what it would gain on real text.
	flags := simFlags(e.profile, e.speed, traceWorkers, "--router", router, "--kv-store", store, "--speculate", "off")
	f, err := startFleet(ctx, e.baton, flags)
	if err != nil {
		return nil, hostLoad{}, err
	}
	defer f.stop()
	return watchedOpenLoop(ctx, f, arrivals, func(i int) ([]int32, int) {
		return e.trace[i].Tokens(int(f.workers[0].GetVocabularySize()), 0), e.trace[i].Output
	})
}

// loopTotals adds up the requests of a loop that were served. Its times are in simulated time.
type loopTotals struct {
	cached, local, peer, split int
	ttfts                      []time.Duration
	// These have the absolute error of each predicted TTFT against the gateway's own measurement: in ms, and as a share of it.
	errorsMS, errorShares []float64
}

func totalsOf(outcomes []outcome, speed float64) (t loopTotals) {
	for _, o := range outcomes {
		if o.refusal != nil {
			continue
		}
		hits := o.record.GetCache()
		t.cached += int(o.usage.GetCachedTokens())
		t.local += int(hits.GetMemoryTokens() + hits.GetDiskTokens())
		t.peer += int(hits.GetPeerTokens())
		t.ttfts = append(t.ttfts, scale(o.first, speed))
		if o.record.GetRoute() == "split" {
			t.split++
		}
		if o.record.PredictedTtftMs != nil {
			off := math.Abs(o.record.GetPredictedTtftMs() - o.record.GetTtftMs())
			t.errorsMS = append(t.errorsMS, off*speed)
			t.errorShares = append(t.errorShares, off/o.record.GetTtftMs())
		}
	}
	return t
}

func (t loopTotals) describePredictions() string {
	if len(t.errorsMS) == 0 {
		return "none given"
	}
	return fmt.Sprintf("median error %.0f ms, %.0f%%", spread.Median(t.errorsMS), 100*spread.Median(t.errorShares))
}
