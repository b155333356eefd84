package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"time"

	"github.com/baton/baton/benchmarks/workload"

	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	traceWorkers      = 4 // of each role
	workerCacheTokens = 1_000_000
	// simBlockBytes is a block of the sim engine with its header.
	simBlockBytes = kvtransfer.BlockTokens*simTokenBytes + 24
)

func (o options) readTrace() ([]workload.Request, error) {
	if o.tracePath == "" {
		return nil, errors.New("give a trace of github.com/kvcache-ai/Mooncake with -trace FILE, or choose other trials with -only")
	}
	source, err := workload.Open(workload.Spec{Trace: o.tracePath, Requests: o.requests, Speed: o.speed, MaxOutput: o.maxOutput})
	if err != nil {
		return nil, err
	}
	return source.Generate(0, 0, 0), nil
}

// replayTrace sends a recorded trace through each router.
func (b *bench) replayTrace(ctx context.Context) error {
	arrivals, tokens := make([]time.Duration, len(b.trace)), 0
	for i, t := range b.trace {
		arrivals[i] = t.At
		tokens += t.Input
	}
	const allCacheTokens = 2 * traceWorkers * workerCacheTokens
	ideal := idealHits(b.trace, allCacheTokens)
	answers := "answers at full length"
	if b.maxOutput > 0 {
		answers = fmt.Sprintf("answers cut to %d tokens", b.maxOutput)
	}
	r := newReport("trace (simulated, %s, %d + %d workers): the first %d requests, %d prompt tokens, %s, at speed %g\n"+
		"Times are the profile's. Each worker caches %d tokens. A token's KV is %d bytes, so links cost far less than real ones.",
		b.profile, traceWorkers, traceWorkers, len(b.trace), tokens, answers, b.speed, workerCacheTokens, simTokenBytes)
	r.row("One ideal shared cache", "hits %s with %d tokens", percent(ideal, tokens), allCacheTokens)

	var tallies []tally
	for _, router := range []string{"cost", "round-robin"} {
		fmt.Fprintf(os.Stderr, "The %s router takes %s or more\n", router, arrivals[len(arrivals)-1].Round(time.Second))
		outcomes, strain, err := b.route(ctx, router, arrivals)
		if err != nil {
			return fmt.Errorf("the %s router: %w", router, err)
		}
		t := tallyOf(outcomes, b.speed)
		if len(t.ttfts) == 0 {
			return fmt.Errorf("the %s router: %s", router, describeRefusals(outcomes))
		}
		ttft := stats.Percentiles(t.ttfts)
		r.row(router+": hits", "%s (local %s, peer %s)", percent(t.cached, tokens), percent(t.local, tokens), percent(t.peer, tokens))
		r.row(router+": TTFT (ms)", "p50 %.0f, p90 %.0f, p99 %.0f; %s", ttft.GetP50(), ttft.GetP90(), ttft.GetP99(), describeRefusals(outcomes))
		r.row(router+": split", "%s of requests", percent(t.split, len(t.ttfts)))
		r.row(router+": predicted TTFT", "%s", t.describePredictions())
		r.row(router+": this machine", "%s", strain.describe(b.speed))
		tallies = append(tallies, t)
	}
	r.ratio("Hits, cost ÷ ideal", float64(tallies[0].cached)/float64(ideal), atLeast(0.9))
	r.row("p90 TTFT, cost ÷ round-robin", "%.3f  target: well below 1",
		stats.Percentiles(tallies[0].ttfts).GetP90()/stats.Percentiles(tallies[1].ttfts).GetP90())
	return r.print()
}

func (b *bench) route(ctx context.Context, router string, arrivals []time.Duration) ([]outcome, strain, error) {
	store := strconv.Itoa(workerCacheTokens / kvtransfer.BlockTokens * simBlockBytes)
	// Made-up tokens say nothing of what speculation would gain.
	f, err := b.up(ctx, simFlags(b.profile, b.speed, traceWorkers, "--router", router, "--kv-store", store, "--speculate", "off"))
	if err != nil {
		return nil, strain{}, err
	}
	defer f.stop()
	return f.watchedLoop(ctx, arrivals, func(i int) ([]int32, int) {
		return b.trace[i].Tokens(int(f.workers[0].GetVocabularySize()), 0), b.trace[i].Output
	})
}

// tally adds up the requests that were served, in the profile's time.
type tally struct {
	cached, local, peer, split int
	ttfts                      []time.Duration
	// The size of each prediction's error, against the gateway's own TTFT.
	errorsMS, errorShares []float64
}

func tallyOf(outcomes []outcome, speed float64) (t tally) {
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
			t.errorsMS, t.errorShares = append(t.errorsMS, off*speed), append(t.errorShares, off/o.record.GetTtftMs())
		}
	}
	return t
}

func (t tally) describePredictions() string {
	if len(t.errorsMS) == 0 {
		return "none given"
	}
	return fmt.Sprintf("median error %.0f ms, %.0f%%", spread.Median(t.errorsMS), 100*spread.Median(t.errorShares))
}
