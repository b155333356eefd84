package main

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/baton/baton/services/telemetry/stats"
)

// telemetryTrial measures what observing requests costs, and how far the gateway's TTFT is from its client's.
func telemetryTrial(ctx context.Context, e *env) error {
	const rounds, clients, round = 40, 32, 500 * time.Millisecond
	arms, err := startFleets(ctx, e.baton, instantFlags(1), instantFlags(1, "--telemetry", "off"))
	if err != nil {
		return err
	}
	defer arms.stop()
	r := newReport("telemetry (simulated, instant steps): %d gRPC clients, 256 tokens in; medians (quartiles) of %d rounds",
		clients, rounds*e.repeats)
	for _, output := range []int{128, 16} {
		var rates, perCPU [2][]float64
		for i := range rounds * e.repeats {
			err := arms.visitInTurn(i, func(arm int, f *fleet) error {
				cpu, err := f.gatewayCPU(ctx)
				if err != nil {
					return err
				}
				began := time.Now()
				rate, err := closedLoop(ctx, f, clients, round, func(request int) ([]int32, int) {
					return byteTokens(seeded(i+output<<20, request), 256), output
				})
				if err != nil {
					return err
				}
				served := rate * time.Since(began).Seconds()
				after, err := f.gatewayCPU(ctx)
				rates[arm] = append(rates[arm], rate)
				perCPU[arm] = append(perCPU[arm], served/(after-cpu))
				return err
			})
			if err != nil {
				return err
			}
		}
		name := fmt.Sprintf("%d tokens out: ", output)
		r.rounds(name+"requests/s", rates[0])
		r.ratios(name+"that ÷ --telemetry off", rates[0], rates[1], atLeast(0.97))
		r.ratios(name+"for each second of the gateway's CPU", perCPU[0], perCPU[1], atLeast(0.97))
	}
	if err := r.print(); err != nil {
		return err
	}
	arms.stop()
	return compareClocks(ctx, e)
}

// compareClocks checks the gateway's TTFT against its client's, and that the record's stages add up to that TTFT.
func compareClocks(ctx context.Context, e *env) error {
	const requests = 30
	f, err := startFleet(ctx, e.baton, e.realFlags("--split", "always"))
	if err != nil {
		return err
	}
	defer f.stop()
	var differences []float64
	var worst, unaccounted float64
	for i := range requests * e.repeats {
		got, err := f.generateAlone(ctx, wordTokens(seeded(i, 0), 128), 4)
		if err != nil {
			return err
		}
		rest := got.record.GetTtftMs()
		for _, ms := range stats.EachStage(got.record.GetStagesMs()) {
			rest -= ms
		}
		differences = append(differences, got.ttftMS()-got.record.GetTtftMs())
		worst = max(worst, math.Abs(differences[i]))
		unaccounted = max(unaccounted, math.Abs(rest)/got.record.GetTtftMs())
	}
	r := newReport("telemetry: %d lone requests of 128 tokens to %s", len(differences), e.model)
	r.rounds("Client's TTFT - gateway's (ms)", differences)
	r.ratio("The largest (ms)", worst, atMost(5))
	r.ratio("Largest share of a TTFT that is in no stage", unaccounted, atMost(0.02))
	return r.print()
}
