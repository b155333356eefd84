// Package cost predicts how long engine calls and KV transfers take, from costs that each worker learns by timing its own.
package cost

import (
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
	return float64(Chunks(end-from, chunk))*c.GetChunk() + float64(tokens)*c.GetChunkToken() + Pairs(from, tokens)*c.GetChunkPair() +
		float64(end-from)*c.GetExportToken()
}

// TiledContext is the context from which attention is so much of a chunk's time on a CPU that part of a tile costs as much as a whole one.
const TiledContext = 512

// padded returns how many tokens a chunk from start on is charged for.
func padded(start, tokens, tile int) int {
	if start < TiledContext {
		return tokens
	}
	return Chunks(tokens, tile) * max(1, tile)
}

// Chunks returns how many engine calls compute so many tokens.
func Chunks(tokens, chunk int) int { return (tokens + max(1, chunk) - 1) / max(1, chunk) }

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

// LinkTime predicts how long so many tokens' KV takes to arrive from the worker at an address.
func LinkTime(c *batonv1.Costs, address string, tokens int) float64 {
	each, measured := c.GetLinks()[address]
	if !measured {
		each = c.GetLinkToken()
	}
	return float64(tokens) * each
}
