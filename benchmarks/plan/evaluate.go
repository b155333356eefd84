package plan

import (
	"cmp"
	"context"
	"errors"
	"math"
	"runtime"
	"slices"
	"sync"

	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/term/progress"
)

const (
	// A synthetic workload lasts for defaultSeconds, as long as that takes minRequests to maxRequests.
	// At the higher rates that a search tries, it lasts for at least searchSeconds or searchRequests.
	defaultSeconds = 120
	searchSeconds  = 40
	searchRequests = 4000
	minRequests    = 2000
	maxRequests    = 50_000
	// steadyStateTTFTs is how long arrivals must go on, in multiples of the TTFT objective, to expose a backlog that keeps growing.
	steadyStateTTFTs = 20
)

// evaluator simulates designs under one workload and one objective. Its methods may be called concurrently.
type evaluator struct {
	objective score.Objective
	source    *workload.Source
	// requests arrive at rate, the rate that is planned for.
	requests   []workload.Request
	rate       float64
	overheadMS float64
	// minSeconds is how long arrivals must go on, if the workload can be made that long.
	minSeconds float64
	// running has an element for each simulation under way, which bounds them to one for each core.
	running chan struct{}

	// mu guards the fields below it.
	mu       sync.Mutex
	progress *progress.Task
	// These cache the results of meetsAt and of summarize.
	met       map[trial]func() bool
	summaries map[trial]func() score.Summary
	// err is the first failure of a simulation, such as an interrupt. After it every design fails, which ends each search quickly.
	err error
}

// trial is a design at the rate of a level.
type trial struct {
	design
	level int
}

func newEvaluator(c Config) (*evaluator, error) {
	source, err := workload.Open(c.Workload)
	if err != nil {
		return nil, err
	}
	rate := c.Rate
	if rate == 0 && source.ReplayRate() == 0 {
		if c.GPUCount == 0 {
			return nil, errors.New("give --rate, the requests a second to plan for, or a --trace with timestamps, or --gpu-count")
		}
		// Any rate will do as the origin of the levels.
		rate = 1
	}
	e := &evaluator{
		objective: c.Objective, source: source, running: make(chan struct{}, runtime.GOMAXPROCS(0)),
		met: map[trial]func() bool{}, summaries: map[trial]func() score.Summary{},
	}
	e.minSeconds = max(steadyStateTTFTs*e.objective.TTFT.Seconds(), source.SteadySeconds())
	e.requests = e.generate(rate, max(defaultSeconds, e.minSeconds))
	e.rate = cmp.Or(rate, workload.Rate(e.requests), source.ReplayRate())
	return e, nil
}

func (e *evaluator) generate(rate, seconds float64) []workload.Request {
	if e.source.HasConversations() {
		return e.source.AtLeast(int(min(maxRequests, math.Ceil(rate*seconds)))).Generate(rate, 0, 0)
	}
	return e.source.Generate(rate, 0, int(min(maxRequests, max(minRequests, math.Ceil(rate*seconds)))))
}

// longestSequence is the most tokens of KV that any request needs. The last output token needs none.
func (e *evaluator) longestSequence() (tokens int) {
	for _, r := range e.requests {
		tokens = max(tokens, r.Input+r.Output-1)
	}
	return tokens
}

// requestsAt returns the same requests, arriving faster or slower. If a synthetic workload or a trace of conversations would then be
// over too soon, it generates a longer one.
func (e *evaluator) requestsAt(rate float64) []workload.Request {
	if rate == e.rate {
		return e.requests
	}
	seconds := max(e.minSeconds, min(searchSeconds, searchRequests/rate))
	canGrow := (e.source.Trace == "" || e.source.HasConversations()) && e.source.Seconds == 0
	if canGrow && float64(len(e.requests))/rate < seconds {
		return e.generate(rate, seconds)
	}
	requests := slices.Clone(e.requests)
	for i, r := range requests {
		requests[i].At = cost.Duration(r.At.Seconds() * e.rate / rate)
	}
	return requests
}

func (e *evaluator) cluster(d design) simulate.Cluster {
	c := simulate.Cluster{
		Fleet: d.Fleet, Decoder: d.whatIf.apply(d.decodeOn.kind), Split: d.split, Roles: d.roles, Chunk: d.chunk,
		Overhead: e.overheadMS / 1000, Objective: e.objective,
	}
	if d.Prefill > 0 {
		c.Prefiller = d.whatIf.apply(d.prefillOn.kind)
	}
	if d.link > 0 {
		c.LinkToken = float64(c.Decoder.Capacity.GetKvTokenBytes()) / float64(d.link)
	}
	return c
}

func (e *evaluator) rateAt(level int) float64 { return e.rate * math.Pow(levelRatio, float64(level)) }

// goodputOf returns 0 for a design that meets the objective at no rate.
func (e *evaluator) goodputOf(r ranked) float64 {
	if r.level < -maxLevel {
		return 0
	}
	return e.rateAt(r.level)
}

// simulate runs one simulation when a core is free, unless an earlier one has failed.
func (e *evaluator) simulate(play func() error) {
	e.running <- struct{}{}
	defer func() { <-e.running }()
	e.mu.Lock()
	err := e.err
	e.mu.Unlock()
	if err != nil {
		return
	}
	err = play()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.progress.Add(1)
	e.err = cmp.Or(e.err, err)
}

// meetsAt reports whether a design reaches the target attainment at a level.
func (e *evaluator) meetsAt(ctx context.Context, d design, level int) bool {
	return once(&e.mu, e.met, trial{d, level}, func() bool { return e.meetsUnder(ctx, d, e.lazyRequests(level)) })
}

// once computes a trial's result the first time that it is asked for. Concurrent callers wait for that one computation.
func once[R bool | score.Summary](mu *sync.Mutex, results map[trial]func() R, t trial, compute func() R) R {
	mu.Lock()
	if results[t] == nil {
		results[t] = sync.OnceValue(compute)
	}
	result := results[t]
	mu.Unlock()
	return result()
}

// lazyRequests puts off making a level's requests, so that the simulations that wait for a core take no memory.
func (e *evaluator) lazyRequests(level int) func() []workload.Request {
	return func() []workload.Request { return e.requestsAt(e.rateAt(level)) }
}

// meetsUnder reports whether a design reaches the target attainment under some requests.
func (e *evaluator) meetsUnder(ctx context.Context, d design, requests func() []workload.Request) (met bool) {
	e.simulate(func() (err error) {
		met, err = e.cluster(d).Meets(ctx, requests())
		met = met && err == nil
		return err
	})
	return met
}

func (e *evaluator) run(ctx context.Context, d design, requests func() []workload.Request) (samples []score.Sample) {
	e.simulate(func() (err error) {
		samples, err = e.cluster(d).Run(ctx, requests())
		return err
	})
	return samples
}

func (e *evaluator) summarize(ctx context.Context, d design, level int) score.Summary {
	summary := once(&e.mu, e.summaries, trial{d, level}, func() score.Summary {
		return score.Summarize(e.run(ctx, d, e.lazyRequests(level)), e.objective)
	})
	// These two have a meaning only in a measured run.
	summary.Late = nil
	summary.Stages = nil
	return summary
}

// best returns the design with the most goodput, or the first of several equal ones.
func (e *evaluator) best(ctx context.Context, designs []design, s levelSearch) ranked {
	d, level := highestPassing(s, designs, func(d design, level int) bool { return e.meetsAt(ctx, d, level) })
	return ranked{d, level}
}

// bestOfSimilar is best for designs that differ little, such as one fleet at several chunk sizes.
// It follows only the first up to its goodput, and then asks whether any other does better, which saves most runs.
func (e *evaluator) bestOfSimilar(ctx context.Context, designs []design, start int) ranked {
	first := e.best(ctx, designs[:1], ratesFrom(start))
	if first.level == maxLevel {
		return first
	}
	s := ratesAbove(first.level)
	if !first.hasGoodput() {
		s = ratesFrom(start)
	}
	if other := e.best(ctx, designs[1:], s); other.level > first.level {
		return other
	}
	return first
}

// roughLevel guesses a design's goodput from its arithmetic alone, as the start of a search.
func (e *evaluator) roughLevel(d design) int {
	prefill, decode := e.busyWorkers(d.decodeOn, true)
	const usableShare = 0.5
	return min(maxLevel, levelsOf(usableShare*float64(d.Prefill+d.Decode)/max(prefill+decode, 1e-9)))
}

// busyWorkers is a lower bound for the size of a fleet: how many workers on a machine each phase's arithmetic alone keeps busy.
// If prompts share prefixes, the cache could save nearly all of prefill, so its bound is 0 unless the cache is left out.
func (e *evaluator) busyWorkers(m *machine, withoutCache bool) (prefill, decode float64) {
	c := m.kind.Costs
	computesPrompts := withoutCache || !workload.SharesPrefixes(e.requests)
	for _, r := range e.requests {
		if computesPrompts {
			prefill += cost.PrefillTime(c, 0, r.Input-1, r.Input) - c.GetChunk()
		}
		decode += float64(r.Output) * (cost.StepTime(c, 1, r.Input+r.Output/2) - c.GetStep())
	}
	// A tenth of the requests may miss the objective, and they could be the largest, so only this share of the work is counted.
	const countedShare = 0.75
	seconds := (float64(len(e.requests))/e.rate + e.objective.TTFT.Seconds()) / countedShare
	return max(0, prefill) / seconds, decode / seconds
}

// slowestLink returns the slowest KV link over which a split design meets the objective at a level, or nil if no link is fast enough.
// The result is 0 if any link will do, as it can when the router stops splitting on a slow one.
func (e *evaluator) slowestLink(ctx context.Context, d design, level int) *kvtransfer.Rate {
	const slowest, fastest, ratio = 1e6 / 8, 10e12 / 8, 1.1
	// Links are searched in levels too. Level 0 is the design's own link, and each level above it is slower by the ratio.
	own := float64(cmp.Or(d.link, fastest))
	linkAt := func(slower int) kvtransfer.Rate { return kvtransfer.Rate(own / math.Pow(ratio, float64(slower))) }
	levelOf := func(link float64) int { return int(math.Log(own/link) / math.Log(ratio)) }
	passes := func(d design, slower int) bool {
		if slower != 0 {
			d.link = linkAt(slower)
		}
		return e.meetsAt(ctx, d, level)
	}
	s := levelSearch{stride: 16, lowest: min(0, levelOf(fastest)), highest: max(1, levelOf(slowest))}
	if !passes(d, 0) && !passes(d, s.lowest) {
		return nil
	}
	_, slower := highestPassing(s, []design{d}, passes)
	switch {
	case slower < s.lowest:
		return nil
	case slower == s.highest:
		return new(kvtransfer.Rate)
	default:
		return new(roundUpLink(linkAt(slower)))
	}
}

// roundUpLink rounds a speed up to two significant digits, in bits a second.
func roundUpLink(r kvtransfer.Rate) kvtransfer.Rate {
	if r == 0 {
		return 0
	}
	bits := float64(r) * 8
	unit := math.Pow(10, math.Floor(math.Log10(bits))-1)
	return kvtransfer.Rate(math.Ceil(bits/unit) * unit / 8)
}
