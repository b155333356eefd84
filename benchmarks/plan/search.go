package plan

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sort"

	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/cluster/roles"

	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

const (
	// maxPairs bounds the pairs of machines that are searched, and maxGrowths how often one's fleet is enlarged.
	maxPairs, maxGrowths = 6, 8
	growth               = 1.2
)

// chunks are the settings that a colocated fleet is tried at.
var chunks = []int{0, 512, sched.Unchunked}

// least returns the lowest count from fewest to most that passes, or 0. It takes more workers to be no worse.
func least(fewest, most int, passes func(count int) bool) int {
	// A low ceiling is tried first, since it mostly fails.
	if most < fewest || most < policy.MaxFleet && !passes(most) {
		return 0
	}
	failed, count := fewest-1, fewest
	for stride := max(1, fewest/8); !passes(count); stride *= 2 {
		if count == most {
			return 0
		}
		failed, count = count, min(most, count+stride)
	}
	return failed + 1 + sort.Search(count-failed-1, func(i int) bool { return passes(failed + 1 + i) })
}

// demand returns how many of a machine the arithmetic alone keeps busy, for the requests that must be served.
// Where prompts share prefixes, their prefill is not counted on.
func (p *planner) demand(m *machine) (prefill, decode float64) {
	c, shares := m.kind.Costs, workload.Shares(p.requests)
	for _, r := range p.requests {
		if !shares {
			prefill += cost.PrefillTime(c, 0, r.Input-1, r.Input) - c.GetChunk()
		}
		decode += float64(r.Output) * (cost.StepTime(c, 1, r.Input+r.Output/2) - c.GetStep())
	}
	// The tenth that may miss could be the largest.
	const counted = 0.75
	seconds := (float64(len(p.requests))/p.Rate + p.Objective.TTFT.Seconds()) / counted
	return prefill / seconds, decode / seconds
}

func atLeast(busy float64) int { return int(min(policy.MaxFleet, max(1, busy))) }

// within is how many of a machine cost no more than a budget.
func within(budget float64, m *machine) int {
	const rounding = 1e-9
	return int(min(policy.MaxFleet, budget/m.Price+rounding))
}

// cheaper prefers, at one cost, the fleet that attains more.
func (p *planner) cheaper(ctx context.Context, best *design, d design) *design {
	const rounding = 1e-6
	if best == nil || d.cost() < best.cost()-rounding ||
		d.cost() < best.cost()+rounding && p.summarize(ctx, d, p.requests).Attainment > p.summarize(ctx, *best, p.requests).Attainment {
		return &d
	}
	return best
}

func budgetOf(best *design) float64 {
	if best == nil {
		return math.Inf(1)
	}
	return best.cost()
}

// dearestFirst makes for a small fleet early on, which bounds the other searches.
func dearestFirst(machines []*machine) []*machine {
	return slices.SortedStableFunc(slices.Values(machines), func(a, b *machine) int { return cmp.Compare(b.Price, a.Price) })
}

func (p *planner) cheapestColocated(ctx context.Context) (best *design) {
	for _, chunk := range chunks {
		for _, m := range dearestFirst(p.whole) {
			of := func(count int) design {
				return design{Fleet: policy.Fleet{Decode: count}, decoder: m, split: route.Never, chunk: chunk, link: p.link}
			}
			prefill, decode := p.demand(m)
			if count := least(atLeast(prefill+decode), within(budgetOf(best), m), func(count int) bool { return p.meets(ctx, of(count)) }); count > 0 {
				best = p.cheaper(ctx, best, of(count))
			}
		}
	}
	return best
}

// pool is the fewest of a machine that would do for a role, if the other role and the link took no time.
type pool struct {
	*machine
	count int
}

func (p *planner) pools(ctx context.Context, role string, machines []*machine) (pools []pool) {
	const pilotRequests, idealSlots, slack = 2000, 64, 1.5
	ideal := &machine{kind: simulate.Kind{Costs: new(batonv1.Costs), Capacity: &batonv1.Capacity{
		ContextTokens: maxKVTokens, KvTokens: maxKVTokens, Slots: idealSlots, BatchTokens: maxKVTokens, KvTokenBytes: 1,
	}}}
	// The beginning of the workload is enough for a lower bound.
	pilot := slices.Clone(p.requests[:max(len(p.requests)/4, min(pilotRequests, len(p.requests)))])
	if role == roles.Prefill {
		for i := range pilot {
			pilot[i].Output = 1
		}
	}
	// A role that costs far more than the cheapest is not made up for by the other.
	budget := math.Inf(1)
	for _, m := range dearestFirst(machines) {
		prefill, decode := p.demand(m)
		fewest := map[string]float64{roles.Prefill: prefill, roles.Decode: decode}[role]
		count := least(atLeast(fewest), within(slack*budget, m), func(count int) bool {
			d := design{Fleet: policy.Fleet{Prefill: 1, Decode: count}, prefiller: ideal, decoder: m, split: route.Always}
			if role == roles.Prefill {
				d.Prefill, d.prefiller, d.decoder = count, m, ideal
			}
			return p.meetsWith(ctx, d, pilot)
		})
		if count > 0 {
			pools, budget = append(pools, pool{m, count}), min(budget, float64(count)*m.Price)
		}
	}
	return pools
}

func (p *planner) cheapestSplit(ctx context.Context) (best *design) {
	prefills, decodes := p.pools(ctx, roles.Prefill, p.prefill), p.pools(ctx, roles.Decode, p.decode)
	var floors []design
	for _, prefill := range prefills {
		for _, decode := range decodes {
			floors = append(floors, design{policy.Fleet{Prefill: prefill.count, Decode: decode.count}, prefill.machine, decode.machine, route.Always, 0, p.link})
		}
	}
	slices.SortStableFunc(floors, func(a, b design) int { return cmp.Compare(a.cost(), b.cost()) })
	for i, floor := range floors {
		if floor.cost() > budgetOf(best) || i >= maxPairs && best != nil || i >= 4*maxPairs {
			break
		}
		for _, d := range p.fleetsFrom(ctx, floor) {
			best = p.cheaper(ctx, best, d)
		}
	}
	return best
}

// fleetsFrom enlarges both roles until they do, and then trims one and the other, in both orders.
func (p *planner) fleetsFrom(ctx context.Context, floor design) []design {
	grow := func(count int) int { return min(policy.MaxFleet, int(growth*float64(count))+1) }
	ample := floor
	for growths := 0; !p.meets(ctx, ample); growths++ {
		if growths == maxGrowths {
			return nil
		}
		ample.Prefill, ample.Decode = grow(ample.Prefill), grow(ample.Decode)
	}
	trim := func(d design, role func(*design) *int) design {
		fewest, most := *role(&floor), *role(&d)
		*role(&d) = fewest + sort.Search(most-fewest, func(more int) bool {
			*role(&d) = fewest + more
			return p.meets(ctx, d)
		})
		return d
	}
	prefill, decode := func(d *design) *int { return &d.Prefill }, func(d *design) *int { return &d.Decode }
	return slices.Compact([]design{trim(trim(ample, prefill), decode), trim(trim(ample, decode), prefill)})
}

// bisect narrows the border between a value that passes and one that does not, and returns the passing side.
func bisect(passing, failing, precision float64, passes func(float64) bool) float64 {
	for max(passing/failing, failing/passing) > 1+precision {
		if middle := math.Sqrt(passing * failing); passes(middle) {
			passing = middle
		} else {
			failing = middle
		}
	}
	return passing
}

// goodput is the highest rate that a fleet meets the objective at. It is nil if that is far from the planned one.
func (p *planner) goodput(ctx context.Context, d design) *float64 {
	const doublings, precision = 12, 0.02
	passes := func(rate float64) bool { return p.meetsWith(ctx, d, p.atRate(rate)) }
	rate, upward, factor := p.Rate, p.meets(ctx, d), 0.5
	if upward {
		factor = 2
	}
	for range doublings {
		switch next := rate * factor; {
		case passes(next) == upward:
			rate = next
		case upward:
			return new(bisect(rate, next, precision, passes))
		default:
			return new(bisect(next, rate, precision, passes))
		}
	}
	return nil
}

// breakEven is the slowest link over which the split fleet carries a rate. It is nil if none does.
func (p *planner) breakEven(ctx context.Context, d design, rate float64) *kvtransfer.Rate {
	const slowest, fastest, precision = 1e6 / 8, 10e12 / 8, 0.05
	requests := p.atRate(rate)
	passes := func(link float64) bool {
		d.link = kvtransfer.Rate(link)
		return p.meetsWith(ctx, d, requests)
	}
	if !passes(fastest) {
		return nil
	}
	return new(roughly(kvtransfer.Rate(bisect(fastest, slowest, precision, passes))))
}

// roughly rounds up to two digits of bits a second.
func roughly(r kvtransfer.Rate) kvtransfer.Rate {
	if r == 0 {
		return 0
	}
	unit := math.Pow(10, math.Floor(math.Log10(float64(r)*8))-1)
	return kvtransfer.Rate(math.Ceil(float64(r)*8/unit) * unit / 8)
}
