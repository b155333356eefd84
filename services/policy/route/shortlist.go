package route

import (
	"math"
	"slices"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/cost"
)

const (
	// shortlistSize is how many workers of each role are priced. Pricing one takes a few microseconds, and ranking it a
	// fraction of that, so a large fleet is first ranked by rough measures.
	shortlistSize = 8
	// cacheHolders of the places go to the workers with the longest prefix of the prompt, and stickyWorkers to those
	// that a sticky request's seed favors. The least loaded workers get the rest.
	cacheHolders  = 3
	stickyWorkers = 2
)

// shortlist returns the most promising workers, at most size of them. load is a rough cost of the request on a worker.
func shortlist(workers []*Candidate, size int, r Request, chain kvtransfer.Chain, load func(*Candidate, Request) float64) []*Candidate {
	if len(workers) <= size {
		return workers
	}
	// Equal workers are taken in order, so each request starts somewhere else.
	start := int(r.Seed % uint64(len(workers)))
	workers = slices.Concat(workers[start:], workers[:start])

	chosen := addLeast(make([]*Candidate, 0, size), cacheHolders, workers, func(c *Candidate) float64 {
		prefix := max(c.Cache.Match(chain, 0), c.pendingMatch(chain))
		if prefix == 0 {
			return math.Inf(1)
		}
		return -float64(prefix)
	})
	if r.Sticky {
		chosen = addLeast(chosen, stickyWorkers, workers, func(c *Candidate) float64 { return c.random(r.Seed) })
	}
	return addLeast(chosen, size-len(chosen), workers, func(c *Candidate) float64 { return load(c, r) * Slowdown(c.Worker) })
}

// addLeast appends to chosen up to count more workers, those with the least scores. It leaves out any whose score is infinite.
func addLeast(chosen []*Candidate, count int, workers []*Candidate, score func(*Candidate) float64) []*Candidate {
	known := len(chosen)
	scores := make([]float64, 0, count+1)
	for _, c := range workers {
		value := score(c)
		place := len(scores)
		for place > 0 && value < scores[place-1] {
			place--
		}
		if place == count || math.IsInf(value, 1) || slices.Contains(chosen[:known], c) {
			continue
		}
		kept := min(count, len(scores)+1)
		scores = slices.Insert(scores, place, value)[:kept]
		chosen = slices.Insert(chosen, known+place, c)[:known+kept]
	}
	return chosen
}

// decodeLoad is the time between two tokens of the request on a worker, made longer for a worker of the prefill pool.
func decodeLoad(c *Candidate, r Request) float64 {
	gap := cost.StepTime(c.GetCosts(), c.choices()+1, c.contextTokens()+r.Tokens) * (1 + c.prefillPoolDepth)
	if !c.HasFreeSlot(r) {
		return gap * typicalOutput
	}
	return gap
}

// prefillLoad is the time until a worker has computed its backlog and the prompt, and the stall of its streams meanwhile.
func prefillLoad(c *Candidate, r Request) float64 {
	own := cost.PrefillTime(c.GetCosts(), 0, r.Tokens, c.batchTokens())
	if c.GetElastic() {
		own *= 1 + stallWeight*float64(c.choices())
	}
	return queuedAround(c, r, math.Inf(1), own).ahead + own
}
