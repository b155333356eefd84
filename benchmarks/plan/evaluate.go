package plan

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"

	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/term/progress"
)

const (
	// A synthetic workload lasts for defaultSeconds, as long as that takes minRequests to maxRequests.
	defaultSeconds = 120
	minRequests    = 2000
	maxRequests    = 50_000
	// steadyStateTTFTs is how long arrivals must go on, in multiples of the TTFT objective, to expose a backlog that keeps growing.
	steadyStateTTFTs = 20
)

// design is a candidate fleet with its settings.
type design struct {
	policy.Fleet
	// prefillOn is not used by a colocated fleet.
	prefillOn, decodeOn *machine
	split               route.Split
	roles               route.Roles
	chunk               int
	// link is 0 for a link that takes no time.
	link kvtransfer.Rate
}

func colocatedDesign(m *machine, workers int, link kvtransfer.Rate) design {
	return design{Fleet: policy.Fleet{Decode: workers}, decodeOn: m, split: route.Never, link: link}
}

// cost is the fleet's price for an hour.
func (d design) cost() float64 {
	total := float64(d.Decode) * d.decodeOn.Price
	if d.Prefill > 0 {
		total += float64(d.Prefill) * d.prefillOn.Price
	}
	return total
}

// evaluator simulates designs under one workload and one objective.
type evaluator struct {
	objective score.Objective
	source    *workload.Source
	// requests arrive at rate, the rate that is planned for.
	requests   []workload.Request
	rate       float64
	overheadMS float64
	progress   *progress.Task
	// met caches the results of meets.
	met map[design]bool
	// err is the first failure of a simulation, such as an interrupt. After it every design fails, which ends each search quickly.
	err error
}

func newEvaluator(c Config) (*evaluator, error) {
	source, err := workload.Open(c.Workload)
	if err != nil {
		return nil, err
	}
	if c.Rate == 0 && source.ReplayRate() == 0 {
		return nil, errors.New("give --rate, the requests a second to plan for, or a --trace with timestamps")
	}
	e := &evaluator{objective: c.Objective, source: source, met: map[design]bool{}}
	e.requests = e.generate(c.Rate)
	e.rate = cmp.Or(c.Rate, workload.Rate(e.requests), source.ReplayRate())
	return e, nil
}

func (e *evaluator) generate(rate float64) []workload.Request {
	seconds := max(defaultSeconds, steadyStateTTFTs*e.objective.TTFT.Seconds(), e.source.SteadySeconds())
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
	canGrow := (e.source.Trace == "" || e.source.HasConversations()) && e.source.Seconds == 0
	if canGrow && float64(len(e.requests))/rate < max(defaultSeconds/3, e.source.SteadySeconds()) {
		return e.generate(rate)
	}
	requests := slices.Clone(e.requests)
	for i, r := range requests {
		requests[i].At = cost.Duration(r.At.Seconds() * e.rate / rate)
	}
	return requests
}

func (e *evaluator) cluster(d design) simulate.Cluster {
	c := simulate.Cluster{
		Fleet: d.Fleet, Decoder: d.decodeOn.kind, Split: d.split, Roles: d.roles, Chunk: d.chunk,
		Overhead: e.overheadMS / 1000, Objective: e.objective,
	}
	if d.Prefill > 0 {
		c.Prefiller = d.prefillOn.kind
	}
	if d.link > 0 {
		c.LinkToken = float64(c.Decoder.Capacity.GetKvTokenBytes()) / float64(d.link)
	}
	return c
}

// meets reports whether a design reaches the target attainment at the planned rate.
func (e *evaluator) meets(ctx context.Context, d design) bool {
	if _, known := e.met[d]; !known {
		e.met[d] = e.meetsUnder(ctx, d, e.requests)
	}
	return e.met[d]
}

// meetsUnder reports whether a design reaches the target attainment under the given requests.
func (e *evaluator) meetsUnder(ctx context.Context, d design, requests []workload.Request) bool {
	if e.err != nil {
		return false
	}
	met, err := e.cluster(d).Meets(ctx, requests)
	e.progress.Add(1)
	e.err = err
	return met && err == nil
}

func (e *evaluator) summarize(ctx context.Context, d design, requests []workload.Request) score.Summary {
	samples, err := e.cluster(d).Run(ctx, requests)
	e.progress.Add(1)
	e.err = cmp.Or(e.err, err)
	summary := score.Summarize(samples, e.objective)
	// These two have a meaning only in a measured run.
	summary.Late = nil
	summary.Stages = nil
	return summary
}

// goodput returns the highest rate at which a design meets the objective. It doubles or halves the planned rate until the outcome
// changes, and then bisects. It returns nil if the outcome is still the same after maxDoublings.
func (e *evaluator) goodput(ctx context.Context, d design) *float64 {
	const maxDoublings, precision = 12, 0.02
	passes := func(rate float64) bool { return e.meetsUnder(ctx, d, e.requestsAt(rate)) }
	upward := e.meets(ctx, d)
	factor := 0.5
	if upward {
		factor = 2
	}
	rate := e.rate
	for range maxDoublings {
		next := rate * factor
		switch {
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

// slowestLink returns the slowest KV link over which a split design meets the objective at a rate, or nil if no link is fast enough.
// The result is 0 if any link will do, as it can when the router stops splitting on a slow one.
func (e *evaluator) slowestLink(ctx context.Context, d design, rate float64) *kvtransfer.Rate {
	const slowest, fastest, precision = 1e6 / 8, 10e12 / 8, 0.05
	requests := e.requestsAt(rate)
	passes := func(link float64) bool {
		d.link = kvtransfer.Rate(link)
		return e.meetsUnder(ctx, d, requests)
	}
	if !passes(fastest) {
		return nil
	}
	if passes(slowest) {
		return new(kvtransfer.Rate)
	}
	return new(roundUpLink(kvtransfer.Rate(bisect(fastest, slowest, precision, passes))))
}

// bisect narrows the range between a passing and a failing value, until their ratio is within the precision. It returns the passing end.
func bisect(passing, failing, precision float64, passes func(float64) bool) float64 {
	for max(passing/failing, failing/passing) > 1+precision {
		middle := math.Sqrt(passing * failing)
		if passes(middle) {
			passing = middle
		} else {
			failing = middle
		}
	}
	return passing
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
