package main

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/baton/baton/services/telemetry/stats"
)

// telemetry measures what observing requests costs, and how far the gateway's TTFT is from its client's.
func (b *bench) telemetry(ctx context.Context) error {
	const rounds, clients, round = 40, 32, 500 * time.Millisecond
	arms, err := b.upEach(ctx, simFlags("instant", 1, 1, "--speculate", "off"), simFlags("instant", 1, 1, "--speculate", "off", "--telemetry", "off"))
	if err != nil {
		return err
	}
	defer arms.stop()
	r := newReport("telemetry (simulated, instant steps): %d gRPC clients, 256 tokens in; medians (quartiles) of %d rounds", clients, rounds*b.repeats)
	for _, output := range []int{128, 16} {
		var rates, perCPU [2][]float64
		for i := range rounds * b.repeats {
			err := arms.inTurn(i, func(arm int, f *fleet) error {
				cpu, err := f.gatewayCPU(ctx)
				if err != nil {
					return err
				}
				began := time.Now()
				rate, err := f.closedLoop(ctx, clients, round, func(request int) ([]int32, int) {
					prompt := make([]int32, 256)
					fillBytes(seeded(i+output<<20, request), prompt)
					return prompt, output
				})
				if err != nil {
					return err
				}
				served := rate * time.Since(began).Seconds()
				after, err := f.gatewayCPU(ctx)
				rates[arm], perCPU[arm] = append(rates[arm], rate), append(perCPU[arm], served/(after-cpu))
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
	return b.compareClocks(ctx)
}

// gatewayCPU is in seconds. It includes the embedded broker.
func (f *fleet) gatewayCPU(ctx context.Context) (float64, error) {
	gateway, err := f.gateway(ctx)
	if err != nil {
		return 0, err
	}
	return cpuSeconds(ctx, gateway)
}

func (b *bench) compareClocks(ctx context.Context) error {
	const requests = 30
	f, err := b.up(ctx, b.realFlags("--split", "always"))
	if err != nil {
		return err
	}
	defer f.stop()
	var differences []float64
	worst, unaccounted := 0.0, 0.0
	for i := range requests * b.repeats {
		got, err := f.alone(ctx, words(seeded(i, 0), 128), 4)
		if err != nil {
			return err
		}
		rest := got.record.GetTtftMs()
		for _, ms := range stats.EachStage(got.record.GetStagesMs()) {
			rest -= ms
		}
		differences = append(differences, got.ttftMS()-got.record.GetTtftMs())
		worst, unaccounted = max(worst, math.Abs(differences[i])), max(unaccounted, math.Abs(rest)/got.record.GetTtftMs())
	}
	r := newReport("telemetry: %d lone requests of 128 tokens to %s", len(differences), b.model)
	r.rounds("Client's TTFT - gateway's (ms)", differences)
	r.ratio("The largest (ms)", worst, atMost(5))
	r.ratio("Largest share of a TTFT that is in no stage", unaccounted, atMost(0.02))
	return r.print()
}
