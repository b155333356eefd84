package policy

import (
	"math"
	"strconv"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Times in this package are in seconds, unless their type says otherwise.

// Duration converts such a time.
func Duration(seconds float64) time.Duration {
	const year = 365 * 24 * 3600
	return time.Duration(min(seconds, year) * float64(time.Second))
}

// Pairs counts the pairs of one of so many tokens from start on and an earlier token, which is attention's work.
func Pairs(start, tokens int) float64 { return float64(tokens) * (float64(start) + float64(tokens)/2) }

// PrefillTime predicts how long computing positions from to end takes, in chunks of a length.
// It includes exporting their KV, which a worker of either role does.
func PrefillTime(c *batonv1.Costs, from, end, chunk int) float64 {
	if end <= from {
		return 0
	}
	tokens := padded(from, end-from, int(c.GetLeastChunkTokens()))
	return float64(chunks(end-from, chunk))*c.GetChunk() + float64(tokens)*c.GetChunkToken() + Pairs(from, tokens)*c.GetChunkPair() +
		float64(end-from)*c.GetExportToken()
}

// TiledContext is the context from which attention is so much of a chunk's time on a CPU that part of a tile costs as much as a whole one.
const TiledContext = 512

// padded returns how many tokens a chunk from start on is charged for.
func padded(start, tokens, tile int) int {
	if start < TiledContext {
		return tokens
	}
	return chunks(tokens, tile) * max(1, tile)
}

func chunks(tokens, chunk int) int { return (tokens + max(1, chunk) - 1) / max(1, chunk) }

// StepTime predicts a decode step of so many sequences with its sampling, whose contexts have so many tokens together.
func StepTime(c *batonv1.Costs, sequences, context int) float64 {
	return c.GetStep() + float64(sequences)*(c.GetStepSequence()+c.GetSampleSequence()) +
		float64(context)*c.GetStepContextToken() + foreignPairs(sequences, context)*c.GetStepForeignPair()
}

// foreignPairs counts the pairs of a step's sequence and a token of another one's context.
func foreignPairs(sequences, context int) float64 {
	return float64(max(0, sequences-1)) * float64(context)
}

// ExportTime predicts one copy of so many tokens' KV out of the engine.
func ExportTime(c *batonv1.Costs, tokens int) float64 {
	return c.GetExportFixed() + float64(max(tokens, kvtransfer.BlockTokens))*c.GetExportToken()
}

// LongestCall predicts a worker's slowest engine call: a whole batch at the end of a prompt, or a step with all its KV space in use.
func LongestCall(w *batonv1.Worker, prompt int) float64 {
	capacity := w.GetCapacity()
	batch := int(capacity.GetBatchTokens())
	return max(PrefillTime(w.GetCosts(), max(0, prompt-batch), prompt, batch), StepTime(w.GetCosts(), int(capacity.GetSlots()), int(capacity.GetKvTokens())))
}

func linkTime(c *batonv1.Costs, address string, tokens int) float64 {
	each, measured := c.GetLinks()[address]
	if !measured {
		each = c.GetLinkToken()
	}
	return float64(tokens) * each
}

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
	budget := max(headroom*itl-step, step, nearlyFree*PrefillTime(c, start, start+least, least))
	tokens := batch
	for tokens > least && PrefillTime(c, start, start+tokens, tokens) > budget {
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
		return max(step/4, ExportTime(c, kvtransfer.BlockTokens))
	default:
		return max(0, headroom*itl-step) / 2
	}
}
