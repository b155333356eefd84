package sched

import (
	"strconv"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// Unchunked is the --chunk setting at which whole prompts go before steps, as in a server without chunked prefill.
const Unchunked = -1

// ChunkName spells a chunk setting as --chunk takes it.
func ChunkName(setting int) string {
	switch setting {
	case 0:
		return "auto"
	case Unchunked:
		return "off"
	default:
		return strconv.Itoa(setting)
	}
}

// Gap describes the time between two tokens of a worker's streams.
type Gap struct {
	// Step is the time of their step, and ITL their tightest objective.
	Step, ITL float64
	// Taken is what exports, imports and earlier chunks take of it.
	Taken float64
	// Fair is the time that a prompt gets in any case, as its tenant's share of the device.
	Fair float64
}

// ChunkLimit returns the most tokens that a worker prefills in one call from position start on, while it has so many streams.
func ChunkLimit(c *batonv1.Costs, capacity *batonv1.Capacity, start, streams int, gap Gap) int {
	batch := int(capacity.GetBatchTokens())
	setting := int(capacity.GetLocalChunkTokens())
	switch {
	case streams == 0 || setting == Unchunked:
		return batch
	case setting > 0:
		return min(batch, setting)
	default:
		return ChunkWithinITL(c, start, batch, gap)
	}
}

const (
	// shortestChunk keeps a prompt moving on an engine that names no least chunk. On a CPU, fewer tokens miss BLAS and cost more.
	shortestChunk = 32
	// nearlyFree is how much longer than the shortest chunk any chunk may take, since most of a short call can be its fixed cost.
	nearlyFree = 1.1
)

// ChunkWithinITL returns how many tokens from position start on can be prefilled between two steps without missing an ITL objective.
func ChunkWithinITL(c *batonv1.Costs, start, batch int, gap Gap) int {
	if gap.ITL <= 0 {
		return batch
	}
	return chunkWithin(c, start, batch, max(TimeBetweenSteps(gap.Step, gap.ITL), gap.Fair)-gap.Taken)
}

// chunkWithin returns how many tokens from position start on can be prefilled in so many seconds, or else the shortest useful chunk.
func chunkWithin(c *batonv1.Costs, start, batch int, seconds float64) int {
	chunkTime := func(tokens int) float64 { return cost.PrefillTime(c, start, start+tokens, tokens) }
	least := max(shortestChunk, int(c.GetLeastChunkTokens()))
	budget := max(seconds, nearlyFree*chunkTime(least))
	tokens := batch
	for tokens > least && chunkTime(tokens) > budget {
		// The chunk shrinks by whole blocks, and then to half a block.
		tokens = max(tokens-kvtransfer.BlockTokens, min(tokens, kvtransfer.BlockTokens)/2)
	}
	return tokens
}

// divideChunk returns how many tokens of each prompt the next prefill call computes, given how many each has left.
// The prompts are in order of urgency, and those past the end of the result get none.
func divideChunk(limit int, remaining []int) []int {
	if first := remaining[0]; first > limit {
		// The prompt's last chunk is left at least a block long, because a shorter one would cost no less.
		if first-limit < kvtransfer.BlockTokens && limit > kvtransfer.BlockTokens {
			limit -= kvtransfer.BlockTokens
		}
		return []int{limit}
	}
	// Only prompts that end in this call share it. Part of a prompt would delay the others, and finish no sooner itself.
	for i, tokens := range remaining {
		limit -= tokens
		if limit < 0 {
			return remaining[:i]
		}
	}
	return remaining
}
