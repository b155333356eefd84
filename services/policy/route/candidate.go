package route

import (
	"hash/fnv"
	"math/rand/v2"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
)

// Candidate is a worker as one gateway sees it.
type Candidate struct {
	*batonv1.Worker
	Work *batonv1.Work
	// Age is how many seconds old Work is.
	Age   float64
	Cache *kvtransfer.Index
	// Requests counts this gateway's requests that are in flight on the worker, and Jobs the prefill jobs among them.
	Requests, Jobs int
	// Unreported is the load of those among them that the worker has not reported yet.
	Unreported []InFlightLoad
	// OffBus is set for a decode worker that NATS does not reach, and that therefore can take no prefill job.
	OffBus bool

	// prefillPoolDepth is 0 outside the prefill pool of an elastic fleet, and a fraction for a worker that prompts need only in part.
	// It grows by 1 with each further worker of the pool.
	prefillPoolDepth float64
}

// InFlightLoad is the load that one request puts on one worker.
type InFlightLoad struct {
	*batonv1.Pending
	// KVTokens is 0 for a prefill job.
	KVTokens int
	// AwaitedTokens is what a hand-off has to bring to a decode worker.
	AwaitedTokens int
}

// Holds reports whether the worker's context has room for so many tokens.
func (c *Candidate) Holds(tokens int) bool { return tokens <= int(c.GetCapacity().GetContextTokens()) }

// HasFreeSlot reports whether a request would get a slot and its KV space at once.
func (c *Candidate) HasFreeSlot(r Request) bool {
	space := int(c.GetCapacity().GetKvTokens())
	wanted := r.reservation() + int(c.Work.GetWaitingKvTokens()) + c.unreportedKVTokens()
	hasSlot := c.requests() < int(c.GetCapacity().GetSlots())
	return hasSlot && int(c.GetLoad().GetReservedKvTokens())+min(wanted, space) <= space
}

// requests takes the larger of two counts. The worker's report covers all gateways but is late,
// and this gateway's count is current but partial.
func (c *Candidate) requests() int {
	reported := int(c.GetLoad().GetWaiting() + c.GetLoad().GetRunning())
	return max(c.Requests, reported+len(c.Unreported))
}

// choices is requests without the prefill jobs.
func (c *Candidate) choices() int {
	reported := int(c.GetLoad().GetWaiting() + c.GetLoad().GetRunning() - c.Work.GetJobs())
	for _, load := range c.Unreported {
		if load.KVTokens > 0 {
			reported++
		}
	}
	return max(c.Requests-c.Jobs, reported)
}

// prefersPrefill reports whether the worker has the prefill role.
func (c *Candidate) prefersPrefill() bool { return c.GetRole() == roles.Prefill }

func (c *Candidate) inPrefillPool() bool { return c.prefillPoolDepth >= 1 }

// contextTokens is the KV space that the worker's requests hold or wait for.
func (c *Candidate) contextTokens() int {
	return int(c.GetLoad().GetReservedKvTokens()) + int(c.Work.GetWaitingKvTokens()) + c.unreportedKVTokens()
}

func (c *Candidate) unreportedKVTokens() (tokens int) {
	for _, load := range c.Unreported {
		tokens += load.KVTokens
	}
	return tokens
}

// awaitedTokens counts the tokens that other requests' hand-offs have yet to bring to the worker.
func (c *Candidate) awaitedTokens() int {
	tokens := int(c.Work.GetAwaitedTokens())
	for _, load := range c.Unreported {
		tokens += load.AwaitedTokens
	}
	return tokens
}

func (c *Candidate) batchTokens() int { return int(c.GetCapacity().GetBatchTokens()) }

// cannotPrefill is set for a decode server that must get every prompt's KV from a prefill worker.
func (c *Candidate) cannotPrefill() bool { return c.GetServer().GetNeedsPrefill() }

// pendingMatch returns how long a prefix of a chain the worker is already going to compute for other requests.
func (c *Candidate) pendingMatch(chain kvtransfer.Chain) (tokens int) {
	for _, p := range c.Work.GetPending() {
		tokens = max(tokens, chain.MatchHints(p.GetMarks()))
	}
	for _, load := range c.Unreported {
		tokens = max(tokens, chain.MatchHints(load.GetMarks()))
	}
	return tokens
}

// random returns a number from 0 to 1 that depends only on the seed and the worker's id.
func (c *Candidate) random(seed uint64) float64 {
	id := fnv.New64a()
	_, _ = id.Write([]byte(c.GetId()))
	return float64(rand.NewPCG(seed, id.Sum64()).Uint64()>>11) / (1 << 53)
}
