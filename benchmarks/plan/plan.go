// Package plan predicts the cheapest fleet for a workload, and whether splitting it pays.
package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/term/progress"
)

// Config is a question.
type Config struct {
	Model      string  `json:"-"`
	WeightBits float64 `json:"-"`
	KVType     string  `json:"-"`
	// GPUs are the types for both roles, unless a role has its own. None is all of the catalogue.
	GPUs           []string `json:"gpu_types,omitempty"`
	PrefillGPUs    []string `json:"prefill_gpu_types,omitempty"`
	DecodeGPUs     []string `json:"decode_gpu_types,omitempty"`
	TensorParallel []int    `json:"tensor_parallel,omitempty"`
	Catalogue      string   `json:"catalogue,omitempty"`
	Prices         []string `json:"prices,omitempty"`
	Profile        string   `json:"profile,omitempty"`
	// Link is each worker's. If nil, it is the profile's or the usual one.
	Link *kvtransfer.Rate `json:"-"`

	Workload workload.Spec `json:"-"`
	// Rate may be 0 for a trace with times of its own.
	Rate      float64         `json:"rate"`
	Objective score.Objective `json:"objective"`
	// Fleet, if it has workers, is judged in place of a search; with Goodput also at other rates and links.
	Fleet   policy.Fleet `json:"fleet,omitzero"`
	Goodput bool         `json:"-"`

	CacheDir, Out string `json:"-"`
}

const (
	usualLink kvtransfer.Rate = 100 * giga / 8
	// A made-up workload lasts for usualSeconds, within these many requests.
	usualSeconds, fewestRequests, mostRequests = 120, 2000, 50_000
	// Arrivals for less than so many TTFT objectives can hide a backlog that is still growing.
	steadyObjectives  = 20
	maxTensorParallel = 64
)

type planner struct {
	Config
	*hardware
	load     *workload.Source
	requests []workload.Request
	link     kvtransfer.Rate
	task     *progress.Task
	// verdicts are those at the planned rate, and err is the first interruption.
	verdicts map[design]bool
	err      error
}

func (c Config) check() error {
	switch {
	case c.Objective == score.Objective{}:
		return errors.New("a plan needs an objective; give --ttft, --tpot or --worst-gap")
	case slices.ContainsFunc(c.TensorParallel, func(n int) bool { return n < 1 || n > maxTensorParallel }):
		return fmt.Errorf("--tensor-parallel must be 1 to %d", maxTensorParallel)
	case c.WeightBits != 0 && !(c.WeightBits >= 1 && c.WeightBits <= 32):
		return errors.New("--weight-bits must be 1 to 32")
	case c.Fleet.Decode > 0 && c.Profile == "" && !c.oneMachineEach():
		return errors.New("--fleet needs one GPU type for each role, as in --gpu-type h100, and at most one --tensor-parallel")
	case c.Rate != 0:
		return cmp.Or(workload.CheckRate(c.Rate), c.Objective.Check())
	}
	return c.Objective.Check()
}

func (c Config) oneMachineEach() bool {
	one := func(own []string) bool { return len(own) == 1 || len(own) == 0 && len(c.GPUs) == 1 }
	return one(c.DecodeGPUs) && (one(c.PrefillGPUs) || c.Fleet.Prefill == 0) && len(c.TensorParallel) <= 1
}

// Run writes the result's files too, if a folder is given.
func Run(ctx context.Context, c Config, display progress.Display) (*Result, error) {
	p, err := newPlanner(ctx, c, display)
	if err != nil {
		return nil, err
	}
	p.task = display.Count("Simulating", -1, "runs")
	result := p.answer(ctx)
	p.task.End()
	switch {
	case p.err != nil:
		return nil, p.err
	case len(result.Fleets) == 0:
		return nil, p.unreachable(ctx)
	}
	return result, result.save(report.Folder(c.Out))
}

func newPlanner(ctx context.Context, c Config, display progress.Display) (p *planner, err error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	p = &planner{Config: c, verdicts: map[design]bool{}, link: usualLink}
	p.load, err = workload.Open(c.Workload)
	if err != nil {
		return nil, err
	}
	p.Rate = cmp.Or(c.Rate, p.load.OwnRate())
	if p.Rate == 0 {
		return nil, errors.New("give --rate, the requests a second to plan for, or a --trace with timestamps")
	}
	p.requests = p.generate(c.Rate)
	p.Rate = cmp.Or(c.Rate, workload.Rate(p.requests), p.Rate)
	longest := 0
	for _, r := range p.requests {
		longest = max(longest, r.Input+r.Output-1)
	}
	if c.Profile != "" {
		p.hardware, err = c.fromProfile(longest)
	} else {
		p.hardware, err = c.fromCatalogue(ctx, longest, display)
	}
	if err != nil {
		return nil, err
	}
	if c.Link != nil {
		p.link = *c.Link
	} else if p.linkToken > 0 {
		p.link = roughly(kvtransfer.Rate(float64(p.decode[0].kind.Capacity.GetKvTokenBytes()) / p.linkToken))
	}
	if c.Out != "" {
		err = report.Folder(c.Out).Prepare()
	}
	return p, err
}

func (p *planner) generate(rate float64) []workload.Request {
	seconds := max(usualSeconds, steadyObjectives*p.Objective.TTFT.Seconds())
	return p.load.Generate(rate, 0, int(min(mostRequests, max(fewestRequests, math.Ceil(rate*seconds)))))
}

// atRate returns the same requests, arriving faster or slower; or more of them, where those would be over too soon.
func (p *planner) atRate(rate float64) []workload.Request {
	if p.load.Trace == "" && p.load.Seconds == 0 && float64(len(p.requests))/rate < usualSeconds/3 {
		return p.generate(rate)
	}
	requests := slices.Clone(p.requests)
	for i, r := range requests {
		requests[i].At = cost.Duration(r.At.Seconds() * p.Rate / rate)
	}
	return requests
}

// design is a fleet and its settings.
type design struct {
	policy.Fleet
	prefiller, decoder *machine
	split              route.Split
	chunk              int
	link               kvtransfer.Rate
}

func (d design) cost() float64 {
	cost := float64(d.Decode) * d.decoder.Price
	if d.Prefill > 0 {
		cost += float64(d.Prefill) * d.prefiller.Price
	}
	return cost
}

func (p *planner) cluster(d design) simulate.Cluster {
	c := simulate.Cluster{Fleet: d.Fleet, Decoder: d.decoder.kind, Split: d.split, Chunk: d.chunk, Overhead: p.Overhead / 1000, Objective: p.Objective}
	if d.Prefill > 0 {
		c.Prefiller = d.prefiller.kind
	}
	if d.link > 0 {
		c.LinkToken = float64(c.Decoder.Capacity.GetKvTokenBytes()) / float64(d.link)
	}
	return c
}

// meetsWith is false after an interruption, which ends every search quickly.
func (p *planner) meetsWith(ctx context.Context, d design, requests []workload.Request) bool {
	if p.err != nil {
		return false
	}
	met, err := p.cluster(d).Meets(ctx, requests)
	p.task.Add(1)
	p.err = cmp.Or(p.err, err)
	return met && p.err == nil
}

func (p *planner) meets(ctx context.Context, d design) bool {
	if _, known := p.verdicts[d]; !known {
		p.verdicts[d] = p.meetsWith(ctx, d, p.requests)
	}
	return p.verdicts[d]
}

func (p *planner) summarize(ctx context.Context, d design, requests []workload.Request) score.Summary {
	samples, err := p.cluster(d).Run(ctx, requests)
	p.task.Add(1)
	p.err = cmp.Or(p.err, err)
	summary := score.Summarize(samples, p.Objective)
	summary.Late, summary.Stages = nil, nil
	return summary
}

// unreachable says how close an idle worker comes.
func (p *planner) unreachable(ctx context.Context) error {
	const few = 200
	var best score.Summary
	var on *machine
	for _, m := range p.whole {
		d := design{Fleet: policy.Fleet{Decode: few}, decoder: m, split: route.Never}
		if s := p.summarize(ctx, d, p.requests[:min(few, len(p.requests))]); on == nil || s.Attainment > best.Attainment ||
			s.Attainment == best.Attainment && s.TTFT != nil && best.TTFT != nil && s.TTFT.P90 < best.TTFT.P90 {
			best, on = s, m
		}
	}
	return fmt.Errorf("no fleet of up to %d workers in a role is predicted to meet %s: with a %s for each request, p90 TTFT is %s ms and p90 TPOT %s ms; "+
		"loosen the objective, lower --rate, or raise --tensor-parallel", policy.MaxFleet, p.Objective, on, report.P90(best.TTFT), report.P90(best.TPOT))
}
