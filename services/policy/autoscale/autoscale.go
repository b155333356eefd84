// Package autoscale advises how many workers of each role a load needs, and which kinds of GPU suit each role.
package autoscale

import (
	"math"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
)

const (
	// Demand is averaged over demandMemory, and advice falls only after it has been too high for adviceMemory.
	demandMemory = 20 * time.Second
	adviceMemory = 5 * time.Minute
	// utilization is the most of a worker that is planned for.
	utilization = 0.8
	// Advice falls only as far as would do for this many times the load, so that a load near a step does not flap.
	margin = 1.2
	// A class with less of the requests does not size the fleet, since objectives are for 95%.
	missShare   = 0.05
	maxReplicas = 10_000
)

// Demand is what one model was asked in a while, by all gateways.
type Demand struct {
	Prompts, PrefillSeconds, Tokens float64
	// Requests are by class, as Classes lists them.
	Requests [3]float64
	// Streams and their Context are those running at its end, and Waiting those without a seat.
	Streams, Context, Waiting float64
}

// Advisor turns one model's demand into the replicas that it needs.
type Advisor struct {
	// rate is for each second, except for the counts at an end.
	rate Demand
	// unspent is prefill that has been asked for, and not yet counted.
	unspent []prompts
	// history is what a somewhat higher load would have needed.
	history []advice
	advice
}

type prompts struct{ count, seconds float64 }

// spend counts each prompt as one busy worker at most, for as long as it needs. More workers would not help a single long one.
func (a *Advisor) spend(d Demand, while float64) (seconds float64) {
	const most = 1024
	if d.Prompts > 0 {
		a.unspent = append(a.unspent[max(0, len(a.unspent)-most):], prompts{d.Prompts, d.PrefillSeconds})
	}
	for i, p := range a.unspent {
		spent := min(p.seconds, p.count*while)
		a.unspent[i].seconds, seconds = p.seconds-spent, seconds+spent
	}
	a.unspent = slices.DeleteFunc(a.unspent, func(p prompts) bool { return p.seconds <= 0 })
	return seconds
}

type advice struct {
	at              time.Time
	prefill, decode int
}

// Observe takes in the demand of the while that ends now. decoder is one of the model's decode workers,
// and colocated is set if those also compute the prompts.
func (a *Advisor) Observe(now time.Time, while time.Duration, d Demand, objectives policy.Objectives, decoder *batonv1.Worker, colocated bool) {
	share := 1 - math.Exp(-while.Seconds()/demandMemory.Seconds())
	blend := func(average *float64, value float64) { *average += share * (value - *average) }
	r, seconds := &a.rate, while.Seconds()
	blend(&r.Prompts, d.Prompts/seconds)
	blend(&r.PrefillSeconds, a.spend(d, seconds)/seconds)
	blend(&r.Tokens, d.Tokens/seconds)
	for i, requests := range d.Requests {
		blend(&r.Requests[i], requests/seconds)
	}
	blend(&r.Streams, d.Streams)
	blend(&r.Context, d.Context)
	blend(&r.Waiting, d.Waiting)

	objective := objectives.Of(r.tightest())
	needs := func(times float64) advice {
		more := *r
		more.Prompts, more.PrefillSeconds = times*r.Prompts, times*r.PrefillSeconds
		decoding := times * r.decodeLoad(decoder, objective.ITL.Seconds())
		if colocated {
			decoding += more.PrefillSeconds
		}
		return advice{now, more.prefillers(objective.TTFT.Seconds()), replicas(decoding)}
	}
	a.history = append(slices.DeleteFunc(a.history, func(old advice) bool { return now.Sub(old.at) > adviceMemory }), needs(margin))
	var ample advice
	for _, old := range a.history {
		ample.prefill, ample.decode = max(ample.prefill, old.prefill), max(ample.decode, old.decode)
	}
	needed := needs(1)
	a.prefill, a.decode = max(needed.prefill, min(a.prefill, ample.prefill)), max(needed.decode, min(a.decode, ample.decode))
}

// Replicas returns the advice, which is at least one of each role.
func (a *Advisor) Replicas() (prefill, decode int) { return max(1, a.prefill), max(1, a.decode) }

func replicas(load float64) int { return int(min(maxReplicas, max(1, math.Ceil(load/utilization)))) }

func (d Demand) tightest() policy.Class {
	for i, class := range policy.Classes() {
		if d.Requests[i] > missShare*(d.Requests[0]+d.Requests[1]+d.Requests[2]) {
			return class
		}
	}
	return policy.Interactive
}

// prefillers returns the fewest at which, by Erlang's C formula, 95% of prompts wait no longer than the
// objective leaves them. Where it leaves less than their own prefill, they may wait that long.
func (d Demand) prefillers(ttft float64) int {
	load, count := d.PrefillSeconds, replicas(d.PrefillSeconds)
	if load <= 0 || d.Prompts <= 0 {
		return count
	}
	// No more help than there have been prompts.
	service, blocked, most := load/d.Prompts, 1.0, max(count, int(min(maxReplicas, math.Ceil(d.Prompts*demandMemory.Seconds()))))
	for servers := 1; servers < most; servers++ {
		n := float64(servers)
		blocked = load * blocked / (n + load*blocked)
		if servers < count {
			continue
		}
		waits := n * blocked / (n - load*(1-blocked))
		if waits*math.Exp(-(n-load)*max(ttft-service, service)/service) <= missShare {
			return servers
		}
	}
	return most
}

// decodeLoad returns how many workers would be busy at the largest batch that keeps the objective.
func (d Demand) decodeLoad(w *batonv1.Worker, itl float64) float64 {
	if d.Streams <= 0 {
		return 0
	}
	context := max(1, int(d.Context/d.Streams))
	batch := max(1, min(int(w.GetCapacity().GetSlots()), int(w.GetCapacity().GetKvTokens())/context))
	for batch > 1 && itl > 0 && cost.StepTime(w.GetCosts(), batch, batch*context) > itl {
		batch--
	}
	// The tokens that waiting requests would have had count too.
	tokens := d.Tokens * (1 + d.Waiting/max(1, d.Streams))
	return tokens * cost.StepTime(w.GetCosts(), batch, batch*context) / float64(batch)
}
