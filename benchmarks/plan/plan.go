// Package plan predicts the cheapest fleet that serves a workload within an objective, and whether splitting prefill from decode pays.
//
// It estimates each worker's speed (hardware.go), searches for the cheapest split fleet and the cheapest colocated one (search.go)
// by simulating candidates (evaluate.go), and reports the two side by side (result.go).
package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/term/progress"
)

const (
	defaultLink       kvtransfer.Rate = 100 * giga / 8
	maxTensorParallel                 = 64
)

// Config says what to plan for.
type Config struct {
	Model      string  `json:"-"`
	WeightBits float64 `json:"-"`
	KVType     string  `json:"-"`
	// GPUs are the GPU types to choose from, for each role that has no list of its own. Without any, the whole catalogue is searched.
	GPUs           []string `json:"gpu_types,omitempty"`
	PrefillGPUs    []string `json:"prefill_gpu_types,omitempty"`
	DecodeGPUs     []string `json:"decode_gpu_types,omitempty"`
	TensorParallel []int    `json:"tensor_parallel,omitempty"`
	Catalogue      string   `json:"catalogue,omitempty"`
	Prices         []string `json:"prices,omitempty"`
	Profile        string   `json:"profile,omitempty"`
	// Link is the speed of each worker's KV link. If it is nil, the profile's measured speed or defaultLink is used.
	Link *kvtransfer.Rate `json:"-"`

	Workload workload.Spec `json:"-"`
	// Rate is in requests a second. It may be 0 for a trace with timestamps.
	Rate      float64         `json:"rate"`
	Objective score.Objective `json:"objective"`
	// Fleet, if it has workers, is evaluated instead of searching for one.
	Fleet policy.Fleet `json:"fleet,omitzero"`
	// Split and Roles are the gateway's settings in a fleet with prefill workers. They are by default always and fixed.
	Split route.Split `json:"split,omitempty"`
	Roles route.Roles `json:"roles,omitempty"`
	// Goodput asks for the given Fleet's goodput and break-even link too. A search always finds them.
	Goodput bool `json:"-"`

	CacheDir, Out string `json:"-"`
}

func (c Config) check() error {
	switch {
	case c.Objective == score.Objective{}:
		return errors.New("a plan needs an objective; give --ttft, --tpot or --worst-gap")
	case slices.ContainsFunc(c.TensorParallel, func(n int) bool { return n < 1 || n > maxTensorParallel }):
		return fmt.Errorf("--tensor-parallel must be 1 to %d", maxTensorParallel)
	case c.WeightBits != 0 && !(c.WeightBits >= 1 && c.WeightBits <= 32):
		return errors.New("--weight-bits must be 1 to 32")
	case c.Fleet.Decode > 0 && c.Profile == "" && !c.hasOneMachinePerRole():
		return errors.New("--fleet needs one GPU type for each role, as in --gpu-type h100, and at most one --tensor-parallel")
	case c.Rate != 0:
		return cmp.Or(workload.CheckRate(c.Rate), c.Objective.Check())
	}
	return c.Objective.Check()
}

func (c Config) hasOneMachinePerRole() bool {
	hasOneType := func(ofRole []string) bool { return len(ofRole) == 1 || len(ofRole) == 0 && len(c.GPUs) == 1 }
	return hasOneType(c.DecodeGPUs) && (hasOneType(c.PrefillGPUs) || c.Fleet.Prefill == 0) && len(c.TensorParallel) <= 1
}

// searches reports whether a fleet is to be searched for, rather than given.
func (c Config) searches() bool { return c.Fleet == policy.Fleet{} }

// Run makes the prediction, and writes its files to c.Out if that is set.
func Run(ctx context.Context, c Config, display progress.Display) (*Result, error) {
	p, err := newPlanner(ctx, c, display)
	if err != nil {
		return nil, err
	}
	p.eval.progress = display.Count("Simulating", -1, "runs")
	result := p.plan(ctx)
	p.eval.progress.End()
	switch {
	case p.eval.err != nil:
		return nil, p.eval.err
	case len(result.Fleets) == 0:
		return nil, p.noFleetError(ctx)
	}
	return result, result.save(report.Folder(c.Out))
}

// planner chooses the fleets that a Result shows, and compares them.
type planner struct {
	config   Config
	hardware *hardware
	link     kvtransfer.Rate
	eval     *evaluator
}

func newPlanner(ctx context.Context, c Config, display progress.Display) (*planner, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	eval, err := newEvaluator(c)
	if err != nil {
		return nil, err
	}
	var h *hardware
	if c.Profile != "" {
		h, err = hardwareFromProfile(c, eval.longestSequence())
	} else {
		h, err = hardwareFromCatalogue(ctx, c, eval.longestSequence(), display)
	}
	if err != nil {
		return nil, err
	}
	eval.overheadMS = h.Overhead
	c.Rate = eval.rate

	p := &planner{config: c, hardware: h, link: cmp.Or(h.measuredLink, defaultLink), eval: eval}
	if c.Link != nil {
		p.link = *c.Link
	}
	if c.Out != "" {
		err = report.Folder(c.Out).Prepare()
	}
	return p, err
}

func (p *planner) plan(ctx context.Context) *Result {
	r := &Result{
		Header:     report.Header{Format: "baton-plan", Version: 1},
		Prediction: true,
		Notes: slices.Concat(p.hardware.notes, p.eval.source.Notes, []string{
			"Colocated workers are Baton's own, which compute a chunk and a step in separate calls; an engine that mixes them does better. " +
				"Speculation is left out.",
		}),
		Setup: Setup{report.Here(), p.config, p.hardware, p.link, p.eval.source},
	}
	split, colocated := p.candidates(ctx)
	if split != nil {
		r.Fleets = append(r.Fleets, p.evaluate(ctx, *split))
	}
	if colocated != nil {
		r.Fleets = append(r.Fleets, p.bestColocated(ctx, colocated))
	}
	if len(r.Fleets) == 0 {
		return r
	}
	if len(r.Fleets) == 2 {
		p.compare(ctx, r)
	}
	r.Helm = helmValuesOf(r.Fleets[0].design, p.hardware, p.config.Objective)

	requests := p.eval.requestsAt(max(p.eval.rate, r.Fleets[0].goodputOrZero()))
	// The last conversation starts a little before the time that the requests were generated for, hence the margin.
	const margin = 0.9
	switch span := requests[len(requests)-1].At; {
	case span.Seconds() < margin*p.eval.source.SteadySeconds():
		r.Notes = append(r.Notes, fmt.Sprintf("TOO SHORT: the conversations start within %.0f s, so their turns may never reach the rate. "+
			"That takes %.0f s: raise --requests or --duration, or lower --max-think-time.", span.Seconds(), p.eval.source.SteadySeconds()))
	case span < steadyStateTTFTs*p.config.Objective.Class().TTFT:
		r.Notes = append(r.Notes, fmt.Sprintf(
			"TOO SHORT: the requests arrive within %.3g s, so a fleet may pass on a backlog that is still growing. Give more of them.",
			span.Seconds()))
	}
	return r
}

// candidates returns the split fleet to show, and the colocated fleets of which the best is shown beside it. Either may be nil.
func (p *planner) candidates(ctx context.Context) (split *design, colocated []design) {
	if p.config.searches() {
		s := search{evaluator: p.eval, link: p.link}
		if p.config.Split != route.Never {
			split = s.cheapestSplit(ctx, p.hardware.prefill, p.hardware.decode)
		}
		if split != nil && p.config.Split == route.Auto {
			split = s.resize(ctx, p.withSettings(*split))
		}
		if cheapest := s.cheapestColocated(ctx, p.hardware.colocated); cheapest != nil {
			colocated = []design{*cheapest}
		}
		return split, colocated
	}
	given := design{Fleet: p.config.Fleet, prefillOn: p.hardware.prefill[0], decodeOn: p.hardware.decode[0], link: p.link}
	given = p.withSettings(given)
	if given.Prefill > 0 {
		split = &given
	}
	return split, p.colocatedForCostOf(given)
}

// withSettings gives a design the gateway's settings that the plan is for.
func (p *planner) withSettings(d design) design {
	d.split = cmp.Or(p.config.Split, route.Always)
	if p.config.Roles.Lends(route.ByCost, d.split) {
		d.roles = route.Elastic
	}
	return d
}

// colocatedForCostOf returns the colocated fleets that cost no more than a given fleet: one for each kind of machine in that fleet.
func (p *planner) colocatedForCostOf(given design) (designs []design) {
	machines := []*machine{given.decodeOn}
	// The list of colocated machines begins with the decode machine, so an index of 0 means that both roles use the same one.
	i := slices.IndexFunc(p.hardware.colocated, func(m *machine) bool { return m.String() == given.prefillOn.String() })
	if i > 0 && given.Prefill > 0 {
		machines = append(machines, p.hardware.colocated[i])
	}
	for _, m := range machines {
		designs = append(designs, colocatedDesign(m, max(1, m.affordable(given.cost())), p.link))
	}
	return designs
}

func (p *planner) evaluate(ctx context.Context, d design) Fleet {
	f := Fleet{
		Prefill: d.Prefill, Decode: d.Decode, Prefiller: d.prefillOn, Decoder: d.decodeOn, Split: d.split, Roles: d.roles,
		Chunk: sched.ChunkName(d.chunk), Cost: d.cost(), Summary: p.eval.summarize(ctx, d, p.eval.requests), design: d,
	}
	if p.config.searches() || p.config.Goodput {
		f.Goodput = p.eval.goodput(ctx, d)
	}
	return f
}

// bestColocated evaluates each design at each chunk size. It returns the fleet with the most goodput, or else the highest attainment.
func (p *planner) bestColocated(ctx context.Context, designs []design) Fleet {
	var tried []Fleet
	for _, d := range designs {
		for _, chunk := range chunkSizes {
			d.chunk = chunk
			f := p.evaluate(ctx, d)
			tried = append(tried, f)
			if f.Goodput == nil && f.Attainment == 1 {
				break
			}
		}
	}
	return slices.MaxFunc(tried, func(a, b Fleet) int {
		return cmp.Or(cmp.Compare(a.goodputOrZero(), b.goodputOrZero()), cmp.Compare(a.Attainment, b.Attainment))
	})
}

// compare sets the gains of the split fleet over the colocated one. After a search, it puts the better of the two first.
func (p *planner) compare(ctx context.Context, r *Result) {
	split, colocated := r.Fleets[0], r.Fleets[1]
	if split.Goodput != nil && colocated.Goodput != nil {
		// At this rate, the split fleet serves as much for its cost as the colocated one.
		breakEvenRate := *colocated.Goodput * split.Cost / colocated.Cost
		r.GoodputGain = new(*split.Goodput / breakEvenRate)
		r.BreakEven = p.eval.slowestLink(ctx, split.design, breakEvenRate)
	}
	if !p.config.searches() {
		return
	}
	const rounding = 1e-9
	r.CostGain = new(colocated.Cost / split.Cost)
	splitCostsMore := *r.CostGain < 1-rounding
	splitCostsLess := *r.CostGain >= 1+rounding
	splitServesMore := r.GoodputGain != nil && *r.GoodputGain > 1
	if splitCostsMore || !splitCostsLess && !splitServesMore {
		slices.Reverse(r.Fleets)
	}
}

// noFleetError says that no fleet meets the objective, and how close a request comes that has a worker to itself.
func (p *planner) noFleetError(ctx context.Context) error {
	const workers = 200
	requests := p.eval.requests[:min(workers, len(p.eval.requests))]
	var best score.Summary
	var bestMachine *machine
	for _, m := range p.hardware.colocated {
		s := p.eval.summarize(ctx, colocatedDesign(m, workers, 0), requests)
		lowerTTFT := s.TTFT != nil && best.TTFT != nil && s.TTFT.P90 < best.TTFT.P90
		if bestMachine == nil || s.Attainment > best.Attainment || s.Attainment == best.Attainment && lowerTTFT {
			best = s
			bestMachine = m
		}
	}
	return fmt.Errorf("no fleet of up to %d workers in a role is predicted to meet %s: "+
		"with a %s for each request, p90 TTFT is %s ms and p90 TPOT %s ms; loosen the objective, lower --rate, or raise --tensor-parallel",
		policy.MaxFleet, p.config.Objective, bestMachine, report.P90(best.TTFT), report.P90(best.TPOT))
}
