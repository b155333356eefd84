package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/baton/baton/benchmarks/workload"

	"github.com/baton/baton/services/telemetry/stats"
)

const (
	splitWorkers = 2 // of each role
	// warmUp lets the workers' cost models learn from the load before it is measured.
	warmUp = time.Second
)

// splitModes begins with auto, which is compared with the better of the two fixed modes after it.
var splitModes = []string{"auto", "always", "never"}

// lengthRange is a range of lengths, both ends included.
type lengthRange struct{ least, most int }

func (b lengthRange) draw(random *rand.Rand) int { return b.least + random.IntN(b.most-b.least+1) }
func (b lengthRange) String() string             { return fmt.Sprintf("%d-%d", b.least, b.most) }

var (
	shortInput, shortOutput = lengthRange{64, 512}, lengthRange{16, 48}
	longInput, longOutput   = lengthRange{4096, 12288}, lengthRange{64, 192}
)

// mix is a load of short and long requests. It has enough clients to keep the prefill workers busy,
// and a sim speed that gives 4,000 to 8,000 tokens for each second of wall time.
type mix struct {
	name      string
	longShare float64
	clients   int
	speed     float64
}

var mixes = []mix{{"short", 0, 128, 1}, {"long", 1, 32, 5}, {"mixed", 0.2, 64, 3}}

// requests returns the mix's requests for a seed. No two prompts share a prefix, whether of one seed or of two.
func (m mix) requests(seed int) requestAt {
	return func(i int) ([]int32, int) {
		random := seeded(seed, i)
		input, output := shortInput, shortOutput
		if random.Float64() < m.longShare {
			input, output = longInput, longOutput
		}
		prompt := byteTokens(random, input.draw(random))
		return prompt, output.draw(random)
	}
}

// splitTrial compares the three modes on each load.
func splitTrial(ctx context.Context, e *env) error {
	fmt.Printf("\nsplit (simulated, %s, %d + %d workers): short is %s tokens in and %s out, long %s in and %s out\n"+
		"Rates and times are the profile's. Attainment is TTFT ≤ %s and the request's p95 gap ≤ %s. Each arm has %s of wall time.\n",
		e.profile, splitWorkers, splitWorkers, shortInput, shortOutput, longInput, longOutput, ttftObjective, itlObjective, e.arm)
	for _, m := range mixes {
		if err := splitOn(ctx, e, m); err != nil {
			return fmt.Errorf("the %s load: %w", m.name, err)
		}
	}
	return nil
}

func splitOn(ctx context.Context, e *env, m mix) error {
	warmUpSeed, closedSeed, openSeed := 3*e.seed, 3*e.seed+1, 3*e.seed+2
	speed := m.speed * e.pace
	var flags [][]string
	for _, mode := range splitModes {
		flags = append(flags, simFlags(e.profile, speed, splitWorkers, "--split", mode, "--speculate", "off", "--kv-store", "16MiB"))
	}
	arms, err := startFleets(ctx, e.baton, flags...)
	if err != nil {
		return err
	}
	defer arms.stop()
	r := newReport("%s (simulated): %.0f%% long prompts, at speed %g", m.name, 100*m.longShare, speed)

	rates := make([]float64, len(arms))
	for i, f := range arms {
		if _, err := closedLoop(ctx, f, m.clients, warmUp, m.requests(warmUpSeed)); err != nil {
			return err
		}
		host, err := measureHostLoad(ctx, func() (err error) {
			rates[i], err = closedLoop(ctx, f, m.clients, e.arm, m.requests(closedSeed))
			return err
		})
		if err != nil {
			return err
		}
		r.row(fmt.Sprintf("%s, %d clients", splitModes[i], m.clients), "%.1f requests/s; %s", rates[i]/speed, host.describe(speed))
	}
	better := max(rates[1], rates[2])
	r.ratio("Throughput, auto ÷ the better", rates[0]/better, atLeast(0.95))
	e.figures.add(m.name+": throughput, auto ÷ the better", rates[0]/better, 2)

	rate := better * e.utilization
	arrivals := poisson(rate, e.arm, e.seed)
	attained := make([]int, len(arms))
	for i, f := range arms {
		outcomes, host, err := watchedOpenLoop(ctx, f, arrivals, m.requests(openSeed))
		if err != nil {
			return err
		}
		attained[i] = attaining(outcomes, speed)
		t := totalsOf(outcomes, speed)
		r.row(fmt.Sprintf("%s, %.1f requests/s", splitModes[i], rate/speed), "%s of %d attain; p90 TTFT %.0f ms; %s split; %s; %s",
			percent(attained[i], len(outcomes)), len(outcomes), stats.Percentiles(t.ttfts).GetP90(), percent(t.split, len(outcomes)),
			describeRefusals(outcomes), host.describe(speed))
		if splitModes[i] == "auto" {
			e.figures.add(m.name+": requests that auto splits (%)", 100*float64(t.split)/float64(len(outcomes)), 0)
		}
	}
	attainmentRatio := float64(attained[0]) / float64(max(attained[1], attained[2]))
	r.ratio("Attainment, auto ÷ the better", attainmentRatio, atLeast(0.95))
	e.figures.add(m.name+": attainment, auto ÷ the better", attainmentRatio, 2)
	return r.print()
}

func poisson(perSecond float64, length time.Duration, seed int) (arrivals []time.Duration) {
	// Open cannot fail on this spec, which names no file.
	source, _ := workload.Open(workload.Spec{Burst: 1, Seconds: length.Seconds(), Seed: uint64(seed)})
	for _, r := range source.Generate(perSecond, 0, 0) {
		arrivals = append(arrivals, r.At)
	}
	return arrivals
}

// attaining counts the requests that met both objectives, in simulated time.
func attaining(outcomes []outcome, speed float64) (count int) {
	for _, o := range outcomes {
		metTTFT := scale(o.first, speed) <= ttftObjective
		metITL := o.record.GetItlMs().GetP95()*speed <= stats.Milliseconds(itlObjective)
		if o.refusal == nil && metTTFT && metITL {
			count++
		}
	}
	return count
}
