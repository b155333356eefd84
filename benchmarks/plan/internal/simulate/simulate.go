// Package simulate plays a workload through a fleet in simulated time.
//
// It runs the servers' own router, scheduler, retry rules and block store. Only the engines and the network are
// modelled: each call and each transfer takes the time that the workers' costs predict.
// docs/benchmarks.md lists where a simulated fleet still differs from a real one.
package simulate

import (
	"context"
	"math"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
)

// Kind is a kind of worker.
type Kind struct {
	Costs    *batonv1.Costs
	Capacity *batonv1.Capacity
	// For a mixture of experts, ExpertPart is the part of a call's fixed cost that goes on reading all experts,
	// and ExpertShare is the share of them that each token is routed to.
	ExpertPart, ExpertShare float64
	// StateTokens is the size of a hybrid model's state, in tokens of KV. It crosses the link with each hand-off.
	StateTokens int
}

// unreadExperts returns the part of a call's fixed cost that a call of so many tokens saves, because none of them needs some experts.
func (k Kind) unreadExperts(tokens int) float64 {
	if k.ExpertPart == 0 {
		return 0
	}
	return k.ExpertPart * math.Pow(1-k.ExpertShare, float64(tokens))
}

// Cluster is what is simulated. Times in this package are in seconds.
type Cluster struct {
	policy.Fleet
	Prefiller, Decoder Kind
	Split              route.Split
	Roles              route.Roles
	// Chunk is the decode workers' --chunk setting, as Capacity.local_chunk_tokens has it.
	Chunk int
	// LinkToken is the time for one token's KV on a worker's link.
	LinkToken float64
	// Overhead is added to every TTFT, for the gateway.
	Overhead  float64
	Objective score.Objective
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

// play stops early once more than allowedMisses requests have missed the objective.
func (c Cluster) play(ctx context.Context, requests []workload.Request, allowedMisses int) (samples []score.Sample, misses int, err error) {
	const eventsBetweenChecks = 1 << 14
	g := newGateway(c, requests)
	samples = make([]score.Sample, len(requests))
	// starts has the first request of each conversation that is yet to start, and then the end of the requests.
	starts := append(workload.Starts(requests), len(requests))
	for count := 0; g.misses <= allowedMisses; count++ {
		if count%eventsBetweenChecks == 0 && ctx.Err() != nil {
			return nil, 0, context.Cause(ctx)
		}
		nextEvent := g.clock.next()
		switch {
		case len(starts) > 1 && requests[starts[0]].At.Seconds() < nextEvent:
			first, end := starts[0], starts[1]
			starts = starts[1:]
			g.clock.now = requests[first].At.Seconds()
			g.startConversation(requests[first:end], samples[first:end], first)
		case math.IsInf(nextEvent, 1):
			return samples, g.misses, nil
		default:
			g.clock.advance()
		}
	}
	return samples, g.misses, nil
}
