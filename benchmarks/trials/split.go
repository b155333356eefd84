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
	// practice lets the cost models see the load before it counts.
	practice = time.Second
)

// The fixed modes follow auto.
var splitModes = []string{"auto", "always", "never"}

// between is a range of lengths, both ends included.
type between struct{ least, most int }

func (b between) draw(random *rand.Rand) int { return b.least + random.IntN(b.most-b.least+1) }
func (b between) String() string             { return fmt.Sprintf("%d-%d", b.least, b.most) }

var (
	shortInput, shortOutput = between{64, 512}, between{16, 48}
	longInput, longOutput   = between{4096, 12288}, between{64, 192}
)

// mix is a load. Its clients keep the prefill workers busy, and its speed gives 4,000 to 8,000 tokens a second of wall time.
type mix struct {
	name      string
	longShare float64
	clients   int
	speed     float64
}

var mixes = []mix{{"short", 0, 128, 1}, {"long", 1, 32, 5}, {"mixed", 0.2, 64, 3}}

// requests of different seeds, or places, share no prefix.
func (m mix) requests(seed int) requestAt {
	return func(i int) ([]int32, int) {
		random := seeded(seed, i)
		input, output := shortInput, shortOutput
		if random.Float64() < m.longShare {
			input, output = longInput, longOutput
		}
		prompt := make([]int32, input.draw(random))
		fillBytes(random, prompt)
		return prompt, output.draw(random)
	}
}

// split compares the three modes on each load.
func (b *bench) split(ctx context.Context) error {
	fmt.Printf("\nsplit (simulated, %s, %d + %d workers): short is %s tokens in and %s out, long %s in and %s out\n"+
		"Rates and times are the profile's. Attainment is TTFT ≤ %s and the request's p95 gap ≤ %s. Each arm has %s of wall time.\n",
		b.profile, splitWorkers, splitWorkers, shortInput, shortOutput, longInput, longOutput, ttftObjective, itlObjective, b.arm)
	for _, m := range mixes {
		if err := b.splitOn(ctx, m); err != nil {
			return fmt.Errorf("the %s load: %w", m.name, err)
		}
	}
	return nil
}

func (b *bench) splitOn(ctx context.Context, m mix) error {
	const practiceSeed, closedSeed, openSeed = 1, 2, 3
	speed := m.speed * b.pace
	var flags [][]string
	for _, mode := range splitModes {
		flags = append(flags, simFlags(b.profile, speed, splitWorkers, "--split", mode, "--speculate", "off", "--kv-store", "16MiB"))
	}
	arms, err := b.upEach(ctx, flags...)
	if err != nil {
		return err
	}
	defer arms.stop()
	r := newReport("%s (simulated): %.0f%% long prompts, at speed %g", m.name, 100*m.longShare, speed)

	rates := make([]float64, len(arms))
	for i, f := range arms {
		if _, err := f.closedLoop(ctx, m.clients, practice, m.requests(practiceSeed)); err != nil {
			return err
		}
		strain, err := watch(ctx, func() (err error) {
			rates[i], err = f.closedLoop(ctx, m.clients, b.arm, m.requests(closedSeed))
			return err
		})
		if err != nil {
			return err
		}
		r.row(fmt.Sprintf("%s, %d clients", splitModes[i], m.clients), "%.1f requests/s; %s", rates[i]/speed, strain.describe(speed))
	}
	better := max(rates[1], rates[2])
	r.ratio("Throughput, auto ÷ the better", rates[0]/better, atLeast(0.95))

	rate := better * b.utilization
	arrivals := poisson(rate, b.arm)
	attained := make([]int, len(arms))
	for i, f := range arms {
		outcomes, strain, err := f.watchedLoop(ctx, arrivals, m.requests(openSeed))
		if err != nil {
			return err
		}
		attained[i] = attaining(outcomes, speed)
		t := tallyOf(outcomes, speed)
		r.row(fmt.Sprintf("%s, %.1f requests/s", splitModes[i], rate/speed), "%s of %d attain; p90 TTFT %.0f ms; %s split; %s; %s",
			percent(attained[i], len(outcomes)), len(outcomes), stats.Percentiles(t.ttfts).GetP90(), percent(t.split, len(outcomes)),
			describeRefusals(outcomes), strain.describe(speed))
	}
	r.ratio("Attainment, auto ÷ the better", float64(attained[0])/float64(max(attained[1], attained[2])), atLeast(0.95))
	return r.print()
}

func poisson(perSecond float64, length time.Duration) (arrivals []time.Duration) {
	// Without a trace, this spec cannot be refused.
	source, _ := workload.Open(workload.Spec{Burst: 1, Seconds: length.Seconds()})
	for _, r := range source.Generate(perSecond, 0, 0) {
		arrivals = append(arrivals, r.At)
	}
	return arrivals
}

func attaining(outcomes []outcome, speed float64) (count int) {
	for _, o := range outcomes {
		if o.refusal == nil && scale(o.first, speed) <= ttftObjective && o.record.GetItlMs().GetP95()*speed <= stats.Milliseconds(itlObjective) {
			count++
		}
	}
	return count
}
