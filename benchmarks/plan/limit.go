package plan

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/telemetry/stats"
)

// Limit is what keeps a fleet from serving more. It is found by experiment, at a rate at which the fleet misses the objective:
// each resource is doubled in turn. Queues would mislead, since requests that wait for prefill fill the decode workers' KV space.
type Limit struct {
	// Resource is "KV space", "slots", "link", "prefill" or "decode".
	Resource string  `json:"resource"`
	Rate     float64 `json:"at_rate"`
	// AsItIs has the figures at that rate, and Doubled those with twice as much of the resource.
	AsItIs  outcome `json:"as_it_is"`
	Doubled outcome `json:"doubled"`
}

// outcome is how a simulated run went.
type outcome struct {
	Attainment float64 `json:"attainment"`
	TTFT       float64 `json:"ttft_p90_ms"`
	// excess is the mean logarithm of the factor by which a request misses the objective. Unlike attainment, it still falls when a change
	// helps an overloaded fleet without curing it.
	excess float64
}

func outcomeOf(samples []score.Sample, o score.Objective) outcome {
	// A request that is refused counts as missing the objective by this factor.
	const refusedFactor = 1e4
	out := outcome{Attainment: o.Attainment(samples)}
	if ttft := score.TTFT.Percentile(90)(samples); !math.IsNaN(ttft) {
		out.TTFT = ttft
	}
	factor := func(ms float64, limit time.Duration) float64 {
		if limit == 0 {
			return 1
		}
		return ms / stats.Milliseconds(limit)
	}
	for _, s := range samples {
		worst := max(1, factor(s.TTFT, o.TTFT), factor(s.TPOT, o.TPOT), factor(s.WorstGap, o.Gap))
		if s.Error != "" {
			worst = refusedFactor
		}
		out.excess += math.Log(worst) / float64(len(samples))
	}
	return out
}

// resource is something that can limit a fleet.
type resource struct {
	name, doubled string
	double        func(*design)
}

// resources begin with those that make no engine call faster. A faster engine also frees KV space and slots sooner, and leaves
// more time for the link, so it helps whatever the limit is. So one of the others is taken if it helps nearly as much.
var resources = []resource{
	{"link", "a link twice as fast", func(d *design) { d.link *= 2 }},
	{"KV space", "twice the KV space", func(d *design) { d.whatIf.doubleKV = true }},
	{"slots", "twice the slots", func(d *design) { d.whatIf.doubleSlots = true }},
	{"prefill", "prefill twice as fast", func(d *design) { d.whatIf.prefillTime = -0.5 }},
	{"decode", "decode twice as fast", func(d *design) { d.whatIf.decodeTime = -0.5 }},
}

// limitAbove doubles the rate of a design that meets the objective at a level until it misses, and returns what limits it there.
// The runs are short, because nobody asked for a goodput, and judging one fleet should be quick.
// It gives up at a rate at which they would be no more than a burst.
func limitAbove(ctx context.Context, e *evaluator, d design, level int) *Limit {
	const leastSeconds = 10
	highest := levelsOf(searchRequests / leastSeconds / e.rate)
	for level = max(level+levelsPerDoubling, e.roughLevel(d)); level <= highest; level += levelsPerDoubling {
		requests := sync.OnceValue(func() []workload.Request {
			all := e.requestsAt(e.rateAt(level))
			return all[:min(len(all), searchRequests)]
		})
		if !e.meetsUnder(ctx, d, requests) {
			return limitAt(ctx, e, d, level, requests)
		}
	}
	return nil
}

// limitAt returns what limits a design at a level at which it misses the objective, or nil if doubling nothing helps.
func limitAt(ctx context.Context, e *evaluator, d design, level int, requests func() []workload.Request) *Limit {
	const engineResources, nearlyAsMuch = 2, 0.7
	designs := []design{d}
	for _, r := range resources {
		changed := d
		r.double(&changed)
		designs = append(designs, changed)
	}
	outcomes := mapAll(designs, func(d design) outcome { return outcomeOf(e.run(ctx, d, requests), e.objective) })
	var help []float64
	for _, doubled := range outcomes[1:] {
		help = append(help, outcomes[0].excess-doubled.excess)
	}
	most := slices.Max(help)
	if most <= 0 {
		return nil
	}
	chosen := slices.Index(help, most)
	if others := help[:len(help)-engineResources]; slices.Max(others) >= nearlyAsMuch*most {
		chosen = slices.Index(help, slices.Max(others))
	}
	return &Limit{Resource: resources[chosen].name, Rate: e.rateAt(level), AsItIs: outcomes[0], Doubled: outcomes[1+chosen]}
}

// explain returns the experiment that found the limit, as a sentence.
func (l *Limit) explain() string {
	r := resources[slices.IndexFunc(resources, func(r resource) bool { return r.name == l.Resource })]
	return fmt.Sprintf("At %s requests/s, %s takes its attainment from %s to %s, and its p90 TTFT from %s to %s ms.",
		report.Number(l.Rate), r.doubled, report.Percent(l.AsItIs.Attainment), report.Percent(l.Doubled.Attainment),
		report.Number(l.AsItIs.TTFT), report.Number(l.Doubled.TTFT))
}
