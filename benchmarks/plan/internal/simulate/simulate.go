// Package simulate plays a workload through a fleet in simulated time. Routing, seating, deadlines and chunk sizes
// are decided by the policy package, as in the servers; what each engine call takes comes from the workers' costs.
package simulate

import (
	"container/heap"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
)

// Kind is a kind of worker.
type Kind struct {
	Costs    *batonv1.Costs
	Capacity *batonv1.Capacity
}

// Cluster is what is simulated. Times in this package are in seconds.
type Cluster struct {
	policy.Fleet
	Prefiller, Decoder Kind
	Split              route.Split
	// Chunk is as sched.ChunkLimit takes it.
	Chunk int
	// LinkToken is the time for one token's KV on a worker's link.
	LinkToken float64
	// Overhead is added to every TTFT.
	Overhead  float64
	Objective score.Objective
}

// request is one in flight.
type request struct {
	workload.Request
	sample   *score.Sample
	outline  outline
	plan     route.Plan
	sequence *member
	// The times of its tokens.
	first, last float64
	missed      bool
}

type simulation struct {
	Cluster
	// ttft and itl are what the workers aim for.
	ttft, itl float64
	now       float64
	events    events
	prefills  []*worker
	decodes   []*worker
	workers   map[*batonv1.Worker]*worker
	// blank stands for any prompt's tokens.
	blank  []int32
	misses int
}

// Run returns a sample for each request.
func (c Cluster) Run(ctx context.Context, requests []workload.Request) ([]score.Sample, error) {
	samples, _, err := c.play(ctx, requests, len(requests))
	return samples, err
}

// Meets reports whether attainment reaches the target. It stops as soon as that is out of reach.
func (c Cluster) Meets(ctx context.Context, requests []workload.Request) (bool, error) {
	allowed := len(requests) - int(math.Ceil(score.Target*float64(len(requests))))
	_, misses, err := c.play(ctx, requests, allowed)
	return misses <= allowed, err
}

func (c Cluster) play(ctx context.Context, requests []workload.Request, allowed int) (samples []score.Sample, misses int, err error) {
	s := &simulation{Cluster: c, ttft: c.Objective.Class().TTFT.Seconds(), itl: c.Objective.Class().ITL.Seconds(), workers: map[*batonv1.Worker]*worker{}}
	s.blank = make([]int32, slices.MaxFunc(requests, func(a, b workload.Request) int { return a.Input - b.Input }).Input)
	caching := workload.Shares(requests)
	for i := range c.Prefill {
		s.prefills = append(s.prefills, s.newWorker(fmt.Sprint("prefill-", i), c.Prefiller, caching))
	}
	for i := range c.Decode {
		s.decodes = append(s.decodes, s.newWorker(fmt.Sprint("decode-", i), c.Decoder, caching))
	}
	samples = make([]score.Sample, len(requests))
	const eventsBetweenChecks = 1 << 14
	for next, count := 0, 0; s.misses <= allowed && (next < len(requests) || len(s.events.list) > 0); count++ {
		if count%eventsBetweenChecks == 0 && ctx.Err() != nil {
			return nil, 0, context.Cause(ctx)
		}
		if next < len(requests) && (len(s.events.list) == 0 || requests[next].At.Seconds() < s.events.list[0].at) {
			s.now = requests[next].At.Seconds()
			s.arrive(&request{Request: requests[next], sample: &samples[next]}, next)
			next++
			continue
		}
		e := heap.Pop(&s.events).(*event)
		s.now = e.at
		e.do()
	}
	return samples, s.misses, nil
}

func (s *simulation) arrive(r *request, number int) {
	*r.sample = score.Sample{Scheduled: stats.Milliseconds(r.At), Input: r.Input, Asked: r.Output, Simulated: true}
	// The last token needs no place in the context.
	if r.Input+r.Output-1 > int(s.Decoder.Capacity.GetContextTokens()) {
		s.fail(r, "the request is longer than the context")
		return
	}
	view := route.View{Turn: number}
	for _, w := range s.prefills {
		view.Prefillers = append(view.Prefillers, w.report())
	}
	for _, w := range s.decodes {
		view.Decoders = append(view.Decoders, w.report())
	}
	r.outline = outlineOf(r.Request, s.blank)
	r.plan = route.Route(route.ByCost, s.Split, view, route.Request{
		Tokens: r.Input, MaxTokens: r.Output, Chain: r.outline.chainFor, Class: policy.Interactive,
		TTFTLeft: s.ttft, ITL: s.itl, Seed: uint64(number),
	})
	decoder := s.workers[r.plan.Decode.Worker]
	if decoder.full() {
		s.fail(r, "the decode worker's queue is full")
		return
	}
	r.sample.Route, r.sequence = "local", &member{request: r, worker: decoder, awaiting: r.plan.Prefill.Candidate != nil}
	if r.sequence.awaiting {
		prefiller := s.workers[r.plan.Prefill.Worker]
		prefiller.booked = append(prefiller.booked, r)
	}
	decoder.join(r.sequence, r.plan.Decode)
}

// dispatch offers the job of a sequence that has its seat. If that is refused, the decode worker computes the prompt.
func (s *simulation) dispatch(sequence *member) {
	r := sequence.request
	prefiller := s.workers[r.plan.Prefill.Worker]
	prefiller.booked = slices.DeleteFunc(prefiller.booked, func(other *request) bool { return other == r })
	sequence.awaiting = !prefiller.full()
	if sequence.awaiting {
		r.sample.Route = "split"
		// The last block always comes from the job.
		sequence.arrived = r.outline.Boundary(min(sequence.arrived, sequence.needs()-1))
		prefiller.join(&member{request: r, worker: prefiller, job: true, sent: sequence.arrived}, r.plan.Prefill)
	}
}

// carry returns when so many tokens that leave now have arrived. Each end's link is a queue of its own.
func (s *simulation) carry(from, to *worker, tokens int) float64 {
	took := float64(tokens) * s.LinkToken
	from.sending, to.receiving = max(from.sending, s.now)+took, max(to.receiving, s.now)+took
	return max(from.sending, to.receiving)
}

func (s *simulation) token(r *request, at float64) {
	sample := r.sample
	sample.Output++
	if sample.Output == 1 {
		r.first, sample.TTFT = at, 1000*(at+s.Overhead-r.At.Seconds())
		s.judge(r)
	} else {
		sample.WorstGap = max(sample.WorstGap, 1000*(at-r.last))
	}
	r.last = at
	if sample.Output == r.Output {
		sample.Chunks, sample.Total, sample.TPOT = r.Output, sample.TTFT+1000*(at-r.first), 1000*(at-r.first)/float64(max(1, r.Output-1))
		s.judge(r)
	}
}

func (s *simulation) fail(r *request, reason string) {
	r.sample.Error = reason
	s.judge(r)
}

func (s *simulation) judge(r *request) {
	if !r.missed && !s.Objective.Met(*r.sample) {
		r.missed = true
		s.misses++
	}
}
