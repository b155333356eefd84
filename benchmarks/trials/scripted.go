package main

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/baton/baton/benchmarks/internal/scripted"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/services/telemetry/stats"
)

// scriptedTrial checks the load generator: it compares the latencies that the generator reports with the times that a server recorded.
func scriptedTrial(ctx context.Context, e *env) error {
	server := scripted.Start(scripted.Script{TTFT: 50 * time.Millisecond, Gap: 10 * time.Millisecond})
	defer server.Close()
	target, err := load.OpenAI(ctx, server.Base(), "", load.RequestOptions{API: load.Completions})
	if err != nil {
		return err
	}
	defer target.Close()
	shape := loadShape{input: 512, output: 20, requests: 400, rate: 40}
	run, err := shape.sendTo(ctx, target)
	if err != nil {
		return err
	}
	var ttfts, gaps, totals []time.Duration
	for _, request := range server.Requests() {
		ttfts = append(ttfts, request.Sent[0])
		totals = append(totals, slices.Max(request.Sent))
		for i, at := range request.Sent[1:] {
			gaps = append(gaps, at-request.Sent[i])
		}
	}
	r := newReport("scripted: %d requests at %g a second; the generator's figure, and the server's own, in ms", shape.requests, shape.rate)
	for _, pair := range []struct {
		name      string
		got, want float64
	}{
		{"TTFT p50", run.TTFT.P50, stats.Percentiles(ttfts).GetP50()}, {"TTFT p90", run.TTFT.P90, stats.Percentiles(ttfts).GetP90()},
		{"TTFT p99", run.TTFT.P99, stats.Percentiles(ttfts).GetP99()},
		{"ITL p50", run.ITL.P50, stats.Percentiles(gaps).GetP50()}, {"ITL p99", run.ITL.P99, stats.Percentiles(gaps).GetP99()},
		{"Total time p50", run.Total.P50, stats.Percentiles(totals).GetP50()},
	} {
		added := pair.got - pair.want
		r.row(pair.name, "%.2f and %.2f  difference's %s", pair.got, pair.want, atMost(1).judge(math.Abs(added)))
		e.figures.add("Added to "+pair.name+" (ms)", added, 2)
	}
	return r.print()
}
