package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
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

// planner chooses the fleets that a Result shows, and compares them.
type planner struct {
	config   Config
	hardware *hardware
	link     kvtransfer.Rate
	eval     *evaluator
	// shownLevel is the rate at which the fleets' latencies are given.
	shownLevel int
}

// choice is the answer to one of plan's questions, before its figures are worked out.
type choice struct {
	// Either of split and colocated may be nil. Their levels are known only if the plan finds goodputs.
	split, colocated *ranked
	// rivals are the best colocated layouts of the split fleet's GPUs, one for each size of worker.
	rivals []ranked
	// otherSplits are the best split fleets under the gateway's other settings.
	otherSplits []ranked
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

	p := &planner{config: c, hardware: h, link: cmp.Or(h.measuredLink, defaultLink), eval: eval}
	if c.Link != nil {
		p.link = *c.Link
	}
	if c.Out != "" {
		err = report.Folder(c.Out).Prepare()
	}
	return p, err
}

func (p *planner) plan(ctx context.Context) (*Result, error) {
	choose := p.cheapest
	switch {
	case p.config.GPUCount > 0:
		choose = p.bestUse
	case p.config.Fleet.Decode > 0:
		choose = p.given
	}
	c, err := choose(ctx)
	if err != nil {
		return nil, err
	}
	r := &Result{
		Header:     report.Header{Format: "baton-plan", Version: 1},
		Prediction: true,
		Setup:      Setup{report.Here(), p.config, p.hardware, p.link, p.eval.source},
		requestsAt: p.eval.requestsAt,
	}
	r.Setup.Rate = p.eval.rateAt(p.shownLevel)
	shown := slices.DeleteFunc([]*ranked{c.split, c.colocated}, func(f *ranked) bool { return f == nil })
	r.Fleets = mapAll(shown, func(f *ranked) Fleet { return p.withRanges(ctx, p.evaluate(ctx, *f), *f) })
	others := slices.DeleteFunc(slices.Concat(c.otherSplits, c.rivals), func(f ranked) bool { return c.colocated != nil && f == *c.colocated })
	r.Others = mapAll(others, func(f ranked) Fleet { return p.evaluate(ctx, f) })
	slices.SortStableFunc(r.Others, func(a, b Fleet) int { return cmp.Compare(b.goodputOrZero()/b.Cost, a.goodputOrZero()/a.Cost) })
	if c.split != nil && c.rivals != nil {
		p.setGain(ctx, r, c)
	}
	if len(r.Fleets) == 2 && p.config.Fleet.Decode == 0 {
		p.putBetterFirst(r)
	}
	if r.Fleets[0].Prefill > 0 && p.config.GPUCount > 0 {
		r.Ratios = p.ratios(ctx, *c.split)
	}
	r.Helm = helmValuesOf(r.Fleets[0].design, p.hardware, p.config.Objective)
	r.Notes = slices.Concat(p.hardware.notes, p.eval.source.Notes, p.notes(r))
	return r, nil
}

// cheapest searches for the cheapest split fleet and the cheapest colocated one that serve the planned rate.
func (p *planner) cheapest(ctx context.Context) (c choice, _ error) {
	s := search{evaluator: p.eval, link: p.link}
	var split *design
	if p.config.Split != route.Never {
		split = s.cheapestSplit(ctx, p.hardware.prefill, p.hardware.decode)
	}
	if split != nil && p.config.Split == route.Auto {
		split = s.resize(ctx, p.withSettings(*split))
	}
	colocated := s.cheapestColocated(ctx, p.hardware.colocated)
	if split == nil && colocated == nil {
		return c, p.noFleetError(ctx)
	}
	if colocated != nil {
		c.colocated = new(p.eval.bestOfSimilar(ctx, atChunkSizes(*colocated, rivalChunkSizes), 0))
	}
	if split == nil {
		return c, nil
	}
	c.split = new(p.eval.best(ctx, []design{*split}, ratesNear(1)))
	c.rivals = bestOfEach(ctx, p.eval, p.rivalLayouts(*split))
	if c.colocated != nil {
		// A rival of the same machine and size is the same fleet, whichever of two equal chunk sizes its search ended on.
		c.rivals = slices.DeleteFunc(c.rivals, func(r ranked) bool { return r.decodeOn == colocated.decodeOn && r.Fleet == colocated.Fleet })
		c.rivals = slices.Insert(c.rivals, 0, *c.colocated)
	}
	return c, nil
}

// given takes the fleet of the config, and finds the best colocated one of its cost.
func (p *planner) given(ctx context.Context) (c choice, _ error) {
	d := p.withSettings(design{Fleet: p.config.Fleet, prefillOn: p.hardware.prefill[0], decodeOn: p.hardware.decode[0], link: p.link})
	layouts := [][]design{atChunkSizes(colocatedDesign(d.decodeOn, d.Decode, p.link), rivalChunkSizes)}
	if d.Prefill > 0 {
		c.split = &ranked{design: d}
		layouts = p.rivalLayouts(d)
	}
	if !p.config.Goodput {
		c.colocated = &ranked{design: p.highestAttainment(ctx, slices.Concat(layouts...))}
		return c, nil
	}
	colocated := bestOfEach(ctx, p.eval, layouts)
	c.colocated = new(mostForCost(colocated))
	if c.split != nil {
		c.split = new(p.eval.best(ctx, []design{d}, ratesFrom(c.colocated.levelForCost(d.cost()))))
		c.rivals = colocated
	}
	return c, nil
}

// highestAttainment returns the design that does best at the planned rate. If the first leaves nothing to improve, no other is tried.
func (p *planner) highestAttainment(ctx context.Context, designs []design) design {
	attainment := func(d design) float64 { return p.eval.summarize(ctx, d, 0).Attainment }
	if attainment(designs[0]) == 1 {
		return designs[0]
	}
	attainments := mapAll(designs, attainment)
	return designs[slices.Index(attainments, slices.Max(attainments))]
}

// bestUse finds the split fleet and the colocated one that serve the most on the config's GPUs.
func (p *planner) bestUse(ctx context.Context) (c choice, _ error) {
	gpus := p.config.GPUCount
	var layouts [][]design
	for _, m := range p.hardware.colocated {
		if workers := gpus / m.gpuCount(); workers > 0 {
			layouts = append(layouts, atChunkSizes(colocatedDesign(m, workers, p.link), rivalChunkSizes))
		}
	}
	if layouts == nil {
		return c, fmt.Errorf("a worker needs %d GPUs, and --gpu-count is %d; lower --weight-bits, or choose larger GPUs",
			p.hardware.colocated[0].gpuCount(), gpus)
	}
	c.rivals = bestOfEach(ctx, p.eval, layouts)
	c.colocated = new(mostForCost(c.rivals))
	best := c.colocated.level

	start := p.eval.roughLevel(c.colocated.design)
	if c.colocated.hasGoodput() {
		start = c.colocated.level
	}
	for _, settings := range splitSettings(p.config, p.link) {
		if split, fits := bestSplitOf(ctx, p.eval, p.hardware, settings, gpus, start); fits {
			c.otherSplits = append(c.otherSplits, split)
			if split.hasGoodput() {
				start = split.level
			}
		}
	}
	if c.otherSplits != nil {
		c.split = new(slices.MaxFunc(c.otherSplits, func(a, b ranked) int { return cmp.Compare(a.level, b.level) }))
		c.otherSplits = slices.DeleteFunc(c.otherSplits, func(r ranked) bool { return r == *c.split })
		best = max(best, c.split.level)
	}
	switch {
	case best < -maxLevel:
		return c, p.noFleetError(ctx)
	case best == maxLevel:
		return c, errors.New("these GPUs meet the objective even if all requests arrive at once; give more --requests, or a longer --trace")
	case p.config.Rate == 0 && p.eval.source.ReplayRate() == 0:
		// At the goodput itself, the slightest error in a speed would swamp the latencies.
		const shownShare = 0.8
		p.shownLevel = best + levelsOf(shownShare)
	}
	return c, nil
}

// withSettings gives a design the gateway's settings that the plan is for.
func (p *planner) withSettings(d design) design {
	d.split = cmp.Or(p.config.Split, route.Always)
	if p.config.Roles.Lends(route.ByCost, d.split) {
		d.roles = route.Elastic
	}
	return d
}

// rivalLayouts returns the colocated layouts of a split fleet's GPU types that cost no more than it, whatever the size of their workers.
// Those on the fleet's own decode machine come first.
func (p *planner) rivalLayouts(split design) [][]design {
	machines := []*machine{split.decodeOn}
	for _, m := range p.hardware.colocated {
		sameType := m.Name == split.decodeOn.Name || m.Name == split.prefillOn.Name
		if sameType && m != split.decodeOn {
			machines = append(machines, m)
		}
	}
	return colocatedLayouts(machines, split.cost(), p.link)
}

func (p *planner) evaluate(ctx context.Context, r ranked) Fleet {
	f := Fleet{
		Prefill: r.Prefill, Decode: r.Decode, Prefiller: r.prefillOn, Decoder: r.decodeOn, Split: r.split, Roles: r.roles,
		Chunk: sched.ChunkName(r.chunk), Cost: r.cost(), Summary: p.eval.summarize(ctx, r.design, p.shownLevel), design: r.design,
	}
	switch {
	case r.level == maxLevel:
		// No rate is too high, so nothing limits the fleet.
	case p.config.findsGoodput() && r.hasGoodput():
		f.Goodput = new(p.eval.goodputOf(r))
		// A tenth above the goodput, enough requests miss for a remedy to show.
		level := r.level + levelsOf(1.1)
		f.Limit = limitAt(ctx, p.eval, r.design, level, p.eval.lazyRequests(level))
	case f.Attainment < score.Target:
		f.Limit = limitAt(ctx, p.eval, r.design, p.shownLevel, p.eval.lazyRequests(p.shownLevel))
	default:
		f.Limit = limitAbove(ctx, p.eval, r.design, p.shownLevel)
	}
	return f
}

func (p *planner) withRanges(ctx context.Context, f Fleet, r ranked) Fleet {
	if p.config.Uncertainty == 0 {
		return f
	}
	cases := speedCases(p.config.Uncertainty)
	f.Ranges = latencyRanges(ctx, p.eval, r.design, p.shownLevel, cases)
	if f.Goodput != nil {
		f.Ranges.Goodput = goodputRange(ctx, p.eval, r, cases)
	}
	return f
}

// setGain compares the split fleet with the strongest of its rivals.
func (p *planner) setGain(ctx context.Context, r *Result, c choice) {
	strongest := mostForCost(c.rivals)
	if !strongest.hasGoodput() || c.split.level == maxLevel {
		return
	}
	// A rival that is far behind cannot become the strongest at slightly different speeds.
	lowestLevel := strongest.level - levelsOf((1+p.config.Uncertainty)/(1-p.config.Uncertainty))
	rivals := slices.DeleteFunc(slices.Clone(c.rivals), func(r ranked) bool { return r.levelForCost(strongest.cost()) < lowestLevel })
	cases := []whatIf{{}}
	if p.config.Uncertainty > 0 {
		cases = speedCases(p.config.Uncertainty)
	}
	duels := mapAll(cases, func(speeds whatIf) duel { return duelUnder(ctx, p.eval, *c.split, rivals, speeds) })
	r.Rival = strongest.String()
	r.GoodputGain = &duels[0].gain
	r.BreakEven = duels[0].breakEven
	if len(duels) > 1 {
		r.GainRange, r.BreakEvenRange = duelRanges(duels)
	}
}

// putBetterFirst follows a search, whose result has the split fleet first so far.
func (p *planner) putBetterFirst(r *Result) {
	split, colocated := r.Fleets[0], r.Fleets[1]
	const rounding = 1e-9
	splitIsBetter := r.GoodputGain != nil && *r.GoodputGain > leastGain
	if p.config.GPUCount > 0 {
		splitIsBetter = splitIsBetter || colocated.Goodput == nil
	} else {
		r.CostGain = new(colocated.Cost / split.Cost)
		splitIsBetter = *r.CostGain > 1+rounding || *r.CostGain > 1-rounding && splitIsBetter
	}
	if !splitIsBetter {
		slices.Reverse(r.Fleets)
	}
}

// ratios returns the goodputs of the other ratios of the best split fleet's machines, under its own settings and under --split always.
func (p *planner) ratios(ctx context.Context, best ranked) []Ratio {
	all := ratiosOf(best.design, p.config.GPUCount)
	some, _ := thinOut(all)
	shown := slices.DeleteFunc(all, func(d design) bool { return d != best.design && !slices.Contains(some, d) })
	if len(shown) < 2 {
		return nil
	}
	settings := slices.DeleteFunc(splitSettings(p.config, p.link), func(s design) bool {
		return s.split != route.Always && (s.split != best.split || s.roles != best.roles)
	})
	return mapAll(shown, func(d design) Ratio {
		ratio := Ratio{Fleet: d.Fleet}
		for _, s := range settings {
			d.split = s.split
			d.roles = s.roles
			found := p.eval.best(ctx, []design{d}, ratesFrom(best.level))
			ratio.Goodputs = append(ratio.Goodputs, kindGoodput{d.kind(), p.eval.goodputOf(found)})
		}
		return ratio
	})
}

func (p *planner) notes(r *Result) []string {
	notes := []string{
		"Colocated workers are Baton's own, which compute a chunk and a step in separate calls; an engine that mixes them does better. " +
			"Speculation is left out.",
	}
	if r.Others != nil || r.Ratios != nil {
		notes = append(notes, "A split fleet is called split if it always splits, auto if it splits where that pays, "+
			"and elastic if its workers may also take each other's role.")
	}
	if p.config.Uncertainty > 0 {
		notes = append(notes, fmt.Sprintf("Figures in brackets are the lowest and highest if prefill and decode each take %.3g%% more or less "+
			"time than assumed; see --uncertainty.", 100*p.config.Uncertainty))
	}
	if _, colocated := r.splitAndColocated(); colocated.Decoder != nil && p.config.TensorParallel != nil &&
		!slices.Contains(p.config.TensorParallel, colocated.Decoder.GPUs) {
		notes = append(notes, "--tensor-parallel limits only the split fleet, since a gain over a weaker colocated one would mislead.")
	}
	if r.Fleets[0].Limit == nil && !p.config.findsGoodput() {
		notes = append(notes, "No limit was found near this rate. To search for the fleet's highest rate and its limit there, give --goodput.")
	}
	if p.config.Out != "" && len(r.Fleets) == 2 {
		notes = append(notes, "To check this on the sim engine, run: baton compare --config "+filepath.Join(p.config.Out, experimentFile))
	}

	requests := p.eval.requestsAt(max(r.Setup.Rate, r.Fleets[0].goodputOrZero()))
	// The last conversation starts a little before the time that the requests were generated for, hence the margin.
	const margin = 0.9
	switch span := requests[len(requests)-1].At; {
	case span.Seconds() < margin*p.eval.source.SteadySeconds():
		notes = append(notes, fmt.Sprintf("TOO SHORT: the conversations start within %.0f s, so their turns may never reach the rate. "+
			"That takes %.0f s: raise --requests or --duration, or lower --max-think-time.", span.Seconds(), p.eval.source.SteadySeconds()))
	case span.Seconds() < margin*steadyStateTTFTs*p.config.Objective.Class().TTFT.Seconds():
		notes = append(notes, fmt.Sprintf(
			"TOO SHORT: the requests arrive within %.3g s, so a fleet may pass on a backlog that is still growing. Give more of them.",
			span.Seconds()))
	}
	return notes
}

// noFleetError says that no fleet meets the objective, and how close a request comes that has a worker to itself.
func (p *planner) noFleetError(ctx context.Context) error {
	const workers = 200
	requests := p.eval.requests[:min(workers, len(p.eval.requests))]
	var best score.Summary
	var bestMachine *machine
	for _, m := range p.hardware.colocated {
		s := score.Summarize(p.eval.run(ctx, colocatedDesign(m, workers, 0), func() []workload.Request { return requests }), p.eval.objective)
		lowerTTFT := s.TTFT != nil && best.TTFT != nil && s.TTFT.P90 < best.TTFT.P90
		if bestMachine == nil || s.Attainment > best.Attainment || s.Attainment == best.Attainment && lowerTTFT {
			best = s
			bestMachine = m
		}
	}
	size := fmt.Sprintf("up to %d workers in a role", policy.MaxFleet)
	if p.config.GPUCount > 0 {
		size = fmt.Sprintf("%d GPUs", p.config.GPUCount)
	}
	return fmt.Errorf("no fleet of %s is predicted to meet %s: with a %s for each request, p90 TTFT is %s ms and p90 TPOT %s ms; "+
		"loosen the objective, lower --rate, or raise --tensor-parallel",
		size, p.config.Objective, bestMachine, report.P90(best.TTFT), report.P90(best.TPOT))
}
