package plan

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
)

// Result is a prediction.
type Result struct {
	report.Header
	Prediction bool `json:"prediction"`
	// Fleets begins with the one to take, or the one that was asked about. The other is of the other kind.
	Fleets []Fleet `json:"fleets"`
	// CostGain is the colocated fleet's cost over the split one's, and GoodputGain the split one's goodput for its cost over the colocated one's.
	CostGain    *float64 `json:"cost_gain,omitempty"`
	GoodputGain *float64 `json:"goodput_gain,omitempty"`
	// BreakEven is the link below which GoodputGain falls under 1. It is absent if it is under 1 at any speed.
	BreakEven *kvtransfer.Rate `json:"break_even_link,omitempty"`
	Helm      string           `json:"helm_values"`
	Notes     []string         `json:"notes"`
	Setup     Setup            `json:"setup"`
}

// Fleet is one, with its figures at the planned rate.
type Fleet struct {
	Prefill   int         `json:"prefill_workers"`
	Decode    int         `json:"decode_workers"`
	Prefiller *machine    `json:"prefill_on,omitempty"`
	Decoder   *machine    `json:"decode_on"`
	Split     route.Split `json:"split"`
	Chunk     string      `json:"chunk"`
	Cost      float64     `json:"cost_per_hour"`
	Goodput   *float64    `json:"goodput,omitempty"`
	score.Summary

	design design
}

// Setup is all that a result depends on.
type Setup struct {
	report.Origin
	Config
	Hardware *hardware        `json:"hardware"`
	Link     kvtransfer.Rate  `json:"link"`
	Workload *workload.Source `json:"workload"`
}

func (p *planner) judge(ctx context.Context, d design) Fleet {
	return Fleet{
		Prefill: d.Prefill, Decode: d.Decode, Prefiller: d.prefiller, Decoder: d.decoder, Split: d.split, Chunk: sched.ChunkName(d.chunk),
		Cost: d.cost(), Summary: p.summarize(ctx, d, p.requests), design: d,
	}
}

func (p *planner) withGoodput(ctx context.Context, d design) Fleet {
	f := p.judge(ctx, d)
	f.Goodput = p.goodput(ctx, d)
	return f
}

// bestColocated judges fleets at each chunk setting, and takes the one with the most goodput, or else the highest attainment.
func (p *planner) bestColocated(ctx context.Context, designs []design, judge func(context.Context, design) Fleet) Fleet {
	var tried []Fleet
	for _, d := range designs {
		for _, d.chunk = range chunks {
			f := judge(ctx, d)
			tried = append(tried, f)
			if f.Goodput == nil && f.Attainment == 1 {
				break
			}
		}
	}
	return slices.MaxFunc(tried, func(a, b Fleet) int {
		return cmp.Or(cmp.Compare(*cmp.Or(a.Goodput, new(0.0)), *cmp.Or(b.Goodput, new(0.0))), cmp.Compare(a.Attainment, b.Attainment))
	})
}

// forTheSameCost are the colocated fleets that a fleet's money buys of either role's machine.
func (p *planner) forTheSameCost(given design) (designs []design) {
	machines := []*machine{given.decoder}
	if i := slices.IndexFunc(p.whole, func(m *machine) bool { return m.String() == given.prefiller.String() }); i > 0 && given.Prefill > 0 {
		machines = append(machines, p.whole[i])
	}
	for _, m := range machines {
		designs = append(designs, design{Fleet: policy.Fleet{Decode: max(1, within(given.cost(), m))}, decoder: m, split: route.Never, link: p.link})
	}
	return designs
}

func (p *planner) answer(ctx context.Context) *Result {
	r := &Result{
		Header: report.Header{Format: "baton-plan", Version: 1}, Prediction: true,
		Notes: slices.Concat(p.notes, p.load.Notes, []string{
			"Colocated workers are Baton's own, which compute a chunk and a step in separate calls; an engine that mixes them does better. Speculation is left out.",
		}),
		Setup: Setup{report.Here(), p.Config, p.hardware, p.link, p.load},
	}
	split := &design{p.Fleet, p.prefill[0], p.decode[0], route.Always, 0, p.link}
	searched, judge, colocated := p.Fleet == policy.Fleet{}, p.judge, p.forTheSameCost(*split)
	if searched {
		split, colocated = p.cheapestSplit(ctx), nil
		if cheapest := p.cheapestColocated(ctx); cheapest != nil {
			colocated = append(colocated, *cheapest)
		}
	}
	if searched || p.Goodput {
		judge = p.withGoodput
	}
	if split != nil && split.Prefill > 0 {
		r.Fleets = append(r.Fleets, judge(ctx, *split))
	}
	if colocated != nil {
		r.Fleets = append(r.Fleets, p.bestColocated(ctx, colocated, judge))
	}
	if len(r.Fleets) == 2 {
		p.weigh(ctx, r, searched)
	}
	if len(r.Fleets) > 0 {
		r.Helm = p.helmValues(r.Fleets[0].design)
		requests := p.atRate(max(p.Rate, *cmp.Or(r.Fleets[0].Goodput, new(0.0))))
		if span := requests[len(requests)-1].At; span < steadyObjectives*p.Objective.Class().TTFT {
			r.Notes = append(r.Notes, fmt.Sprintf("TOO SHORT: the requests arrive within %.3g s, so a fleet may pass on a backlog that is still growing. Give more of them.", span.Seconds()))
		}
	}
	return r
}

func (p *planner) weigh(ctx context.Context, r *Result, searched bool) {
	split, colocated := r.Fleets[0], r.Fleets[1]
	if split.Goodput != nil && colocated.Goodput != nil {
		even := *colocated.Goodput * split.Cost / colocated.Cost
		r.GoodputGain, r.BreakEven = new(*split.Goodput/even), p.breakEven(ctx, split.design, even)
	}
	if !searched {
		return
	}
	const rounding = 1e-9
	r.CostGain = new(colocated.Cost / split.Cost)
	if *r.CostGain < 1-rounding || *r.CostGain < 1+rounding && (r.GoodputGain == nil || *r.GoodputGain <= 1) {
		slices.Reverse(r.Fleets)
	}
}
