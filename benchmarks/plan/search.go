package plan

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sort"

	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

const (
	// maxPairs is how many pairs of a prefill and a decode machine are searched. While none has worked, four times as many are.
	maxPairs = 6
	// A split fleet that misses the objective is enlarged by the factor growth, at most maxGrowths times.
	maxGrowths = 8
	growth     = 1.2
)

// chunkSizes are the settings of --chunk at which a colocated fleet is tried. 0 is auto.
var chunkSizes = []int{0, 512, sched.Unchunked}

// search finds the cheapest fleets that meet the objective. It assumes that adding a worker never makes a fleet worse.
type search struct {
	*evaluator
	link kvtransfer.Rate
}

func (s search) meets(ctx context.Context, d design) bool { return s.meetsAt(ctx, d, 0) }

// cheapestColocated returns nil if no colocated fleet meets the objective.
func (s search) cheapestColocated(ctx context.Context, machines []*machine) (best *design) {
	for _, chunk := range chunkSizes {
		for _, m := range mostExpensiveFirst(machines) {
			designOf := func(workers int) design {
				d := colocatedDesign(m, workers, s.link)
				d.chunk = chunk
				return d
			}
			prefill, decode := s.busyWorkers(m, false)
			meets := func(workers int) bool { return s.meets(ctx, designOf(workers)) }
			if workers := lowestPassing(wholeWorkers(prefill+decode), m.affordable(costToBeat(best)), meets); workers > 0 {
				best = s.cheaper(ctx, best, designOf(workers))
			}
		}
	}
	return best
}

// cheapestSplit finds a lower bound for each role on each machine, and then searches upward from the cheapest pairs of bounds.
// It returns nil if no split fleet meets the objective.
func (s search) cheapestSplit(ctx context.Context, prefillMachines, decodeMachines []*machine) (best *design) {
	prefillPools := s.smallestPools(ctx, roles.Prefill, prefillMachines)
	decodePools := s.smallestPools(ctx, roles.Decode, decodeMachines)
	var lowerBounds []design
	for _, prefill := range prefillPools {
		for _, decode := range decodePools {
			lowerBounds = append(lowerBounds, design{
				Fleet:     policy.Fleet{Prefill: prefill.workers, Decode: decode.workers},
				prefillOn: prefill.machine, decodeOn: decode.machine, split: route.Always, link: s.link,
			})
		}
	}
	slices.SortStableFunc(lowerBounds, func(a, b design) int { return cmp.Compare(a.cost(), b.cost()) })
	for i, bound := range lowerBounds {
		searchedEnough := i >= maxPairs && best != nil || i >= 4*maxPairs
		if searchedEnough || bound.cost() > costToBeat(best) {
			break
		}
		for _, d := range s.growAndTrim(ctx, bound, bound.Fleet) {
			best = s.cheaper(ctx, best, d)
		}
	}
	return best
}

// resize returns the cheapest fleet near one that was found for --split always, under the design's own settings. It may need fewer
// workers than either role's lower bound, since the router can give the roles each other's work.
func (s search) resize(ctx context.Context, from design) (best *design) {
	for _, d := range s.growAndTrim(ctx, from, policy.Fleet{Prefill: 1, Decode: 1}) {
		best = s.cheaper(ctx, best, d)
	}
	return best
}

// pool is some workers of one role, on one kind of machine.
type pool struct {
	machine *machine
	workers int
}

// smallestPools returns, for each machine, the fewest workers that a role would need if the other role and the link took no time.
func (s search) smallestPools(ctx context.Context, role string, machines []*machine) (pools []pool) {
	const (
		pilotRequests = 2000
		instantSlots  = 64
		// A pool that costs more than maxCostRatio times the cheapest is left out, because the other role cannot make up for it.
		maxCostRatio = 1.5
	)
	instant := &machine{kind: simulate.Kind{Costs: new(batonv1.Costs), Capacity: &batonv1.Capacity{
		ContextTokens: maxKVTokens, KvTokens: maxKVTokens, Slots: instantSlots, BatchTokens: maxKVTokens, KvTokenBytes: 1,
	}}}
	// The beginning of the workload is enough for a lower bound.
	pilot := slices.Clone(s.requests[:max(len(s.requests)/4, min(pilotRequests, len(s.requests)))])
	if role == roles.Prefill {
		for i := range pilot {
			pilot[i].Output = 1
		}
	}
	cheapest := math.Inf(1)
	for _, m := range mostExpensiveFirst(machines) {
		busyWithPrefill, busy := s.busyWorkers(m, false)
		if role == roles.Prefill {
			busy = busyWithPrefill
		}
		workers := lowestPassing(wholeWorkers(busy), m.affordable(maxCostRatio*cheapest), func(workers int) bool {
			d := design{Fleet: policy.Fleet{Prefill: 1, Decode: workers}, prefillOn: instant, decodeOn: m, split: route.Always}
			if role == roles.Prefill {
				d = design{Fleet: policy.Fleet{Prefill: workers, Decode: workers}, prefillOn: m, decodeOn: instant, split: route.Always}
			}
			return s.meetsUnder(ctx, d, func() []workload.Request { return pilot })
		})
		if workers > 0 {
			pools = append(pools, pool{m, workers})
			cheapest = min(cheapest, float64(workers)*m.Price)
		}
	}
	return pools
}

// growAndTrim enlarges both roles of a design until the fleet meets the objective, and then removes the workers that it can spare,
// down to a lower bound. The result depends on which role is trimmed first, so it returns both orders' fleets.
func (s search) growAndTrim(ctx context.Context, ample design, bound policy.Fleet) []design {
	grow := func(workers int) int { return min(policy.MaxFleet, int(growth*float64(workers))+1) }
	for growths := 0; !s.meets(ctx, ample); growths++ {
		if growths == maxGrowths {
			return nil
		}
		ample.Prefill = grow(ample.Prefill)
		ample.Decode = grow(ample.Decode)
	}
	trimPrefill := func(d design) design {
		d.Prefill = firstPassing(bound.Prefill, d.Prefill, func(workers int) bool {
			d.Prefill = workers
			return s.meets(ctx, d)
		})
		return d
	}
	trimDecode := func(d design) design {
		d.Decode = firstPassing(bound.Decode, d.Decode, func(workers int) bool {
			d.Decode = workers
			return s.meets(ctx, d)
		})
		return d
	}
	return slices.Compact([]design{trimDecode(trimPrefill(ample)), trimPrefill(trimDecode(ample))})
}

// cheaper returns the cheaper of the best design so far, which may be nil, and d. At equal cost, the higher attainment wins.
func (s search) cheaper(ctx context.Context, best *design, d design) *design {
	const rounding = 1e-6
	if best == nil || d.cost() < best.cost()-rounding {
		return &d
	}
	sameCost := d.cost() < best.cost()+rounding
	if sameCost && s.summarize(ctx, d, 0).Attainment > s.summarize(ctx, *best, 0).Attainment {
		return &d
	}
	return best
}

func costToBeat(best *design) float64 {
	if best == nil {
		return math.Inf(1)
	}
	return best.cost()
}

func wholeWorkers(busy float64) int { return int(min(policy.MaxFleet, max(1, busy))) }

// mostExpensiveFirst orders a search so that it finds a small fleet early, whose cost then bounds the search on the other machines.
func mostExpensiveFirst(machines []*machine) []*machine {
	return slices.SortedStableFunc(slices.Values(machines), func(a, b *machine) int { return cmp.Compare(b.Price, a.Price) })
}

// lowestPassing returns the lowest count from low to high that passes, or 0 if none does. The answer is usually near low,
// so it steps up from there in growing strides, and bisects the last stride.
func lowestPassing(low, high int, passes func(count int) bool) int {
	// A high end that comes from a budget usually fails, and trying it first then saves the whole search.
	if high < low || high < policy.MaxFleet && !passes(high) {
		return 0
	}
	failed := low - 1
	count := low
	for stride := max(1, low/8); !passes(count); stride *= 2 {
		if count == high {
			return 0
		}
		failed = count
		count = min(high, count+stride)
	}
	return firstPassing(failed+1, count, passes)
}

// firstPassing bisects for the lowest count from low to high that passes. The count high is known to pass.
func firstPassing(low, high int, passes func(count int) bool) int {
	return low + sort.Search(high-low, func(i int) bool { return passes(low + i) })
}
