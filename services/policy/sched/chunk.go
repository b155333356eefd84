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

// ChunkLimit returns the most tokens that a worker prefills in one call from position start on, while it has so many streams.
// step is how much of the gap between two tokens is already taken, and itl is the streams' tightest objective.
func ChunkLimit(c *batonv1.Costs, capacity *batonv1.Capacity, start, streams int, step, itl float64) int {
	batch := int(capacity.GetBatchTokens())
	setting := int(capacity.GetLocalChunkTokens())
	switch {
	case streams == 0 || setting == Unchunked:
		return batch
	case setting > 0:
		return min(batch, setting)
	default:
		return ChunkWithinITL(c, start, batch, step, itl)
	}
}

const (
	// shortestChunk keeps a prompt moving on an engine that names no least chunk. On a CPU, fewer tokens miss BLAS and cost more.
	shortestChunk = 32
	// nearlyFree is how much longer than the shortest chunk any chunk may take, since most of a short call can be its fixed cost.
	nearlyFree = 1.1
)

// ChunkWithinITL returns how many tokens from position start on can be prefilled between two steps without missing an ITL objective.
// If the step leaves too little time, prefill gets as much time as the step takes, so that it does not starve.
func ChunkWithinITL(c *batonv1.Costs, start, batch int, step, itl float64) int {
	if itl <= 0 {
		return batch
	}
	chunkTime := func(tokens int) float64 { return cost.PrefillTime(c, start, start+tokens, tokens) }
	least := max(shortestChunk, int(c.GetLeastChunkTokens()))
	budget := max(headroom*itl-step, step, nearlyFree*chunkTime(least))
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
