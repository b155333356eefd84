package sched

import (
	"math"
	"strconv"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

const (
	// headroom is the part of an objective that is planned for, since predictions err.
	headroom = 0.9
	// shortestChunk keeps a prompt moving on an engine with no least chunk. On a CPU, fewer tokens miss BLAS and cost more.
	shortestChunk = 32
	// nearlyFree is how much longer than the shortest a chunk may always take. Most of a short call can be its fixed cost.
	nearlyFree = 1.1
)

// LocalChunk returns how many tokens from start on fit between two steps within an ITL objective.
// If the step leaves too little, prefill gets as long as the step takes, so that it does not starve.
func LocalChunk(c *batonv1.Costs, start, batch int, step, itl float64) int {
	if itl <= 0 {
		return batch
	}
	least := max(shortestChunk, int(c.GetLeastChunkTokens()))
	budget := max(headroom*itl-step, step, nearlyFree*cost.PrefillTime(c, start, start+least, least))
	tokens := batch
	for tokens > least && cost.PrefillTime(c, start, start+tokens, tokens) > budget {
		tokens = max(tokens-kvtransfer.BlockTokens, min(tokens, kvtransfer.BlockTokens)/2)
	}
	return tokens
}

// Unchunked is the chunk setting at which prompts go before steps, as in a server without chunked prefill.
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

// ChunkLimit returns the size of a decode worker's next prefill call, beside so many streams. A setting of 0 goes by LocalChunk.
func ChunkLimit(c *batonv1.Costs, setting, start, batch, streams int, step, itl float64) int {
	switch {
	case streams == 0 || setting == Unchunked:
		return batch
	case setting > 0:
		return min(batch, setting)
	default:
		return LocalChunk(c, start, batch, step, itl)
	}
}

// ImportLimit returns how many bytes a decode worker imports between two steps: what takes half of the room that the
// ITL objective leaves, or else a quarter of a step. A burst of blocks then stalls no stream, and hand-offs do not starve.
func ImportLimit(c *batonv1.Costs, tokenBytes int, step, itl float64) int {
	const most = 64 * ImportBytes
	if c.GetImportToken() <= 0 {
		return most
	}
	return int(min(most, max(ImportBytes, max((headroom*itl-step)/2, step/4)/c.GetImportToken()*float64(tokenBytes))))
}

// ExportRoom returns how long a decode worker may export KV between two steps: half of what the ITL objective leaves,
// since imports may take the other half. Where the step alone misses the objective, skipping exports would
// not save it, so they get a quarter of a step, and at least the time of one block.
func ExportRoom(c *batonv1.Costs, step, itl float64) float64 {
	switch {
	case itl <= 0:
		return math.Inf(1)
	case step > itl:
		return max(step/4, cost.ExportTime(c, kvtransfer.BlockTokens))
	default:
		return max(0, headroom*itl-step) / 2
	}
}
