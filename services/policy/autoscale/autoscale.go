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
	// averagingTime is the time constant of the moving average of demand.
	averagingTime = 20 * time.Second
	// scaleDownDelay is how long advice must have been too high before it falls.
	scaleDownDelay = 5 * time.Minute
	// scaleDownMargin keeps advice from flapping when the load is near a step: advice falls only as far as would do for this many times
	// the load.
	scaleDownMargin = 1.2
	// utilization is the largest share of a worker's time that is planned for.
	utilization = 0.8
	// missShare is the share of requests that may miss an objective. A class with a smaller share of the requests does not size the fleet.
	missShare   = 0.05
	maxReplicas = 10_000
	// maxBacklog bounds how many intervals' prompts are remembered.
	maxBacklog = 1024
)

// Demand is what all gateways asked of one model in an interval.
type Demand struct {
	Prompts, PrefillSeconds, Tokens float64
	// Requests are by class, in the order of policy.Classes.
	Requests [3]float64
	// These three are gauges, read at the interval's end: the running streams, their context tokens in all, and the requests that wait
	// for a slot.
	Streams, Context, Waiting float64
}

// Advisor turns one model's demand into the replicas that it needs. The zero value has seen no demand.
type Advisor struct {
	// average is the moving average of the demand for each second, and of the gauges.
	average Demand
	// backlog is the prefill that has been asked for and is not yet in the average.
	backlog []promptBatch
	// history has what the load with scaleDownMargin would have needed, over the last scaleDownDelay.
	history []advice
	current advice
}

// promptBatch is the prompts of one interval, and the prefill time that they still need.
type promptBatch struct{ count, seconds float64 }

type advice struct {
	at              time.Time
	prefill, decode int
}

// Observe takes the demand of the interval that ends now. decoder is one of the model's decode workers,
// and colocated is set if the decode workers also compute the prompts.
func (a *Advisor) Observe(
	now time.Time, interval time.Duration, d Demand, objectives policy.Objectives, decoder *batonv1.Worker, colocated bool,
) {
	a.updateAverage(interval.Seconds(), d)
	objective := objectives.Of(a.average.tightestClass())
	neededAt := func(loadFactor float64) advice {
		scaled := a.average
		scaled.Prompts *= loadFactor
		scaled.PrefillSeconds *= loadFactor
		busyDecoders := loadFactor * a.average.decodeLoad(decoder, objective.ITL.Seconds())
		if colocated {
			busyDecoders += scaled.PrefillSeconds
		}
		return advice{at: now, prefill: scaled.prefillers(objective.TTFT.Seconds()), decode: replicas(busyDecoders)}
	}

	a.history = slices.DeleteFunc(a.history, func(old advice) bool { return now.Sub(old.at) > scaleDownDelay })
	a.history = append(a.history, neededAt(scaleDownMargin))
	var recentPeak advice
	for _, old := range a.history {
		recentPeak.prefill = max(recentPeak.prefill, old.prefill)
		recentPeak.decode = max(recentPeak.decode, old.decode)
	}
	// Advice rises at once to what is needed, and falls no further than the recent peak.
	needed := neededAt(1)
	a.current.prefill = max(needed.prefill, min(a.current.prefill, recentPeak.prefill))
	a.current.decode = max(needed.decode, min(a.current.decode, recentPeak.decode))
}

func (a *Advisor) updateAverage(seconds float64, d Demand) {
	weight := 1 - math.Exp(-seconds/averagingTime.Seconds())
	blend := func(average *float64, value float64) { *average += weight * (value - *average) }
	blend(&a.average.Prompts, d.Prompts/seconds)
	blend(&a.average.PrefillSeconds, a.drainBacklog(seconds, d)/seconds)
	blend(&a.average.Tokens, d.Tokens/seconds)
	for i, requests := range d.Requests {
		blend(&a.average.Requests[i], requests/seconds)
	}
	blend(&a.average.Streams, d.Streams)
	blend(&a.average.Context, d.Context)
	blend(&a.average.Waiting, d.Waiting)
}

// drainBacklog returns the prefill time that counts for an interval. Each prompt counts as at most one busy worker, for as many intervals
// as it needs, because more workers would not speed up a single long prompt.
func (a *Advisor) drainBacklog(interval float64, d Demand) (seconds float64) {
	if d.Prompts > 0 {
		a.backlog = append(a.backlog[max(0, len(a.backlog)-maxBacklog):], promptBatch{d.Prompts, d.PrefillSeconds})
	}
	for i, batch := range a.backlog {
		drained := min(batch.seconds, batch.count*interval)
		a.backlog[i].seconds -= drained
		seconds += drained
	}
	a.backlog = slices.DeleteFunc(a.backlog, func(batch promptBatch) bool { return batch.seconds <= 0 })
	return seconds
}

// Replicas returns the advice, which is at least one of each role.
func (a *Advisor) Replicas() (prefill, decode int) {
	return max(1, a.current.prefill), max(1, a.current.decode)
}

// replicas returns how many workers carry a load, which is given in fully busy workers.
func replicas(load float64) int { return int(min(maxReplicas, max(1, math.Ceil(load/utilization)))) }

// tightestClass returns the most urgent class that has more than missShare of the requests.
func (d Demand) tightestClass() policy.Class {
	for i, class := range policy.Classes() {
		if d.Requests[i] > missShare*(d.Requests[0]+d.Requests[1]+d.Requests[2]) {
			return class
		}
	}
	return policy.Interactive
}

// prefillers returns the fewest prefill workers at which, by Erlang's C formula, 95% of prompts wait no longer than the TTFT objective
// allows. If the objective allows less waiting than a prompt's own prefill takes, the prompt may wait that long.
func (d Demand) prefillers(ttft float64) int {
	load := d.PrefillSeconds
	least := replicas(load)
	if load <= 0 || d.Prompts <= 0 {
		return least
	}
	serviceTime := load / d.Prompts
	allowedWait := max(ttft-serviceTime, serviceTime)
	// More workers than there have recently been prompts cannot help.
	most := max(least, int(min(maxReplicas, math.Ceil(d.Prompts*averagingTime.Seconds()))))
	erlangB := 1.0
	for workers := 1; workers < most; workers++ {
		n := float64(workers)
		erlangB = load * erlangB / (n + load*erlangB)
		if workers < least {
			continue
		}
		// erlangC is the share of prompts that have to wait at all.
		erlangC := n * erlangB / (n - load*(1-erlangB))
		if erlangC*math.Exp(-(n-load)*allowedWait/serviceTime) <= missShare {
			return workers
		}
	}
	return most
}

// decodeLoad returns how many workers like w would be busy, each running the largest batch that keeps the ITL objective.
func (d Demand) decodeLoad(w *batonv1.Worker, itl float64) float64 {
	if d.Streams <= 0 {
		return 0
	}
	context := max(1, int(d.Context/d.Streams))
	batch := max(1, min(int(w.GetCapacity().GetSlots()), int(w.GetCapacity().GetKvTokens())/context))
	for batch > 1 && itl > 0 && cost.StepTime(w.GetCosts(), batch, batch*context) > itl {
		batch--
	}
	// The tokens that the waiting requests would have generated are demand too.
	tokens := d.Tokens * (1 + d.Waiting/max(1, d.Streams))
	return tokens * cost.StepTime(w.GetCosts(), batch, batch*context) / float64(batch)
}
