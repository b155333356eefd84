package plan

import (
	"cmp"
	"context"
	"slices"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

// maxRatios is how many ratios of one pair of machines are tried at first. The neighbours of the best are tried afterwards.
const maxRatios = 8

// rivalChunkSizes are the settings of --chunk at which a split fleet's rival is tried, in order of preference. 0 is auto.
var rivalChunkSizes = []int{0, 512, sched.Unchunked, 256, 1024}

// ranked is a design with the level of its goodput. That is below -maxLevel if it has none, and maxLevel if no rate was too high.
type ranked struct {
	design
	level int
}

func (r ranked) hasGoodput() bool { return r.level >= -maxLevel && r.level < maxLevel }

// levelForCost returns the level that the design would reach if it were scaled to a cost.
func (r ranked) levelForCost(cost float64) int {
	if !r.hasGoodput() {
		return r.level
	}
	return r.level + levelsOf(cost/r.cost())
}

// mostForCost returns the first of the designs that serves the most for its cost.
func mostForCost(designs []ranked) ranked {
	cost := designs[0].cost()
	return slices.MaxFunc(designs, func(a, b ranked) int { return cmp.Compare(a.levelForCost(cost), b.levelForCost(cost)) })
}

// colocatedLayouts returns, for each machine that a budget pays for, as many workers as it pays for at each chunk size.
func colocatedLayouts(machines []*machine, budget float64, link kvtransfer.Rate) (byMachine [][]design) {
	for _, m := range machines {
		if workers := m.affordable(budget); workers > 0 {
			byMachine = append(byMachine, atChunkSizes(colocatedDesign(m, workers, link), rivalChunkSizes))
		}
	}
	return byMachine
}

func atChunkSizes(d design, sizes []int) (designs []design) {
	for _, size := range sizes {
		d.chunk = size
		designs = append(designs, d)
	}
	return designs
}

// bestOfEach returns the design with the most goodput of each group.
func bestOfEach(ctx context.Context, e *evaluator, groups [][]design) []ranked {
	return mapAll(groups, func(group []design) ranked { return e.bestOfSimilar(ctx, group, e.roughLevel(group[0])) })
}

// ratiosOf returns every fleet of a design's two machines that leaves no room for another worker on so many GPUs,
// with the fewest prefill workers first.
func ratiosOf(d design, gpus int) (designs []design) {
	prefillGPUs, decodeGPUs := d.prefillOn.gpuCount(), d.decodeOn.gpuCount()
	for prefill := 1; prefill*prefillGPUs+decodeGPUs <= gpus; prefill++ {
		d.Fleet = policy.Fleet{Prefill: prefill, Decode: (gpus - prefill*prefillGPUs) / decodeGPUs}
		if gpus-d.gpuCount() < prefillGPUs {
			designs = append(designs, d)
		}
	}
	return designs
}

// thinOut returns at most maxRatios of the designs, evenly spaced, and the distance between them.
func thinOut(designs []design) (some []design, stride int) {
	stride = (len(designs) + maxRatios - 1) / maxRatios
	for i := stride / 2; i < len(designs); i += stride {
		some = append(some, designs[i])
	}
	return some, stride
}

// splitSettings returns the gateway's settings that a config allows, as designs without workers. Baton's defaults come first.
func splitSettings(c Config, link kvtransfer.Rate) (settings []design) {
	if c.Roles.Lends(route.ByCost, c.Split) {
		settings = append(settings, design{split: route.Auto, roles: route.Elastic, link: link})
	}
	if c.Split == route.Auto {
		settings = append(settings, design{split: route.Auto, link: link})
	}
	if c.Split != route.Never {
		settings = append(settings, design{split: route.Always, link: link})
	}
	return settings
}

// bestSplitOf returns the best way to divide so many GPUs between the roles, under the settings of a design.
// It reports false if the GPUs are too few for a worker of each role. The search begins at the level start.
func bestSplitOf(ctx context.Context, e *evaluator, h *hardware, settings design, gpus, start int) (ranked, bool) {
	var layouts []design
	for _, prefillOn := range h.prefill {
		for _, decodeOn := range h.decode {
			settings.prefillOn = prefillOn
			settings.decodeOn = decodeOn
			some, _ := thinOut(ratiosOf(settings, gpus))
			layouts = append(layouts, some...)
		}
	}
	if layouts == nil {
		return ranked{}, false
	}
	best := e.best(ctx, layouts, ratesFrom(start))
	// Each round tries the ratios between the best so far and its neighbours of the round before.
	ratios := ratiosOf(best.design, gpus)
	for _, stride := thinOut(ratios); stride > 1; {
		at := slices.Index(ratios, best.design)
		ratios = ratios[max(0, at-stride+1):min(len(ratios), at+stride)]
		layouts, stride = thinOut(ratios)
		best = e.best(ctx, append([]design{best.design}, layouts...), ratesNear(best.level))
	}
	return best, true
}
