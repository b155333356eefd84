// Package cost predicts how long engine calls and KV transfers take, from costs that each worker learns by timing its own.
package cost

import (
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Times in this package are in seconds, unless their type says otherwise.

// Duration converts seconds. It caps them at a year, so that an absurd prediction cannot overflow.
func Duration(seconds float64) time.Duration {
	const year = 365 * 24 * 3600
	return time.Duration(min(seconds, year) * float64(time.Second))
}

// Pairs returns the attention work for so many tokens from position start on: the pairs of one of them and a token before it.
func Pairs(start, tokens int) float64 { return float64(tokens) * (float64(start) + float64(tokens)/2) }

// PrefillTime predicts how long it takes to compute the positions between from and end, in calls of at most chunk tokens.
// It includes exporting their KV, which a worker of either role does.
func PrefillTime(c *batonv1.Costs, from, end, chunk int) float64 {
	if end <= from {
		return 0
	}
	tokens := padded(from, end-from, int(c.GetLeastChunkTokens()))
	calls := float64(Chunks(end-from, chunk)) * c.GetChunk()
	compute := float64(tokens)*c.GetChunkToken() + Pairs(from, tokens)*c.GetChunkPair()
	export := float64(end-from) * c.GetExportToken()
	return calls + compute + export
}

// TiledContext is the context length from which attention dominates a chunk's time on a CPU.
// From there on, part of an attention tile costs as much as a whole tile.
const TiledContext = 512

// padded returns how many tokens a chunk from position start on costs as much as.
func padded(start, tokens, tile int) int {
	if start < TiledContext {
		return tokens
	}
	return Chunks(tokens, tile) * max(1, tile)
}

// Chunks returns how many engine calls compute so many tokens.
func Chunks(tokens, chunk int) int { return (tokens + max(1, chunk) - 1) / max(1, chunk) }

// StepTime predicts a decode step and its sampling, for so many sequences whose contexts have so many tokens together.
func StepTime(c *batonv1.Costs, sequences, context int) float64 {
	return c.GetStep() + float64(sequences)*(c.GetStepSequence()+c.GetSampleSequence()) +
		float64(context)*c.GetStepContextToken() + maskedPairs(sequences, context)*c.GetStepForeignPair()
}

// maskedPairs counts the pairs of a sequence in a step and a token of another sequence's context.
// A backend that attends over the whole KV cache computes those, and then masks them.
func maskedPairs(sequences, context int) float64 {
	return float64(max(0, sequences-1)) * float64(context)
}

// ExportTime predicts one copy of so many tokens' KV out of the engine.
func ExportTime(c *batonv1.Costs, tokens int) float64 {
	return float64(max(tokens, kvtransfer.BlockTokens)) * c.GetExportToken()
}

// LongestCall predicts a worker's slowest engine call: a whole batch at the end of a prompt
// of so many tokens, or a step with all slots and all KV space in use.
func LongestCall(w *batonv1.Worker, prompt int) float64 {
	capacity := w.GetCapacity()
	batch := int(capacity.GetBatchTokens())
	lastChunk := PrefillTime(w.GetCosts(), max(0, prompt-batch), prompt, batch)
	fullStep := StepTime(w.GetCosts(), int(capacity.GetSlots()), int(capacity.GetKvTokens()))
	return max(lastChunk, fullStep)
}

// LinkTime predicts how long so many tokens' KV takes to arrive from the worker at an address.
func LinkTime(c *batonv1.Costs, address string, tokens int) float64 {
	perToken, measured := c.GetLinks()[address]
	if !measured {
		perToken = c.GetLinkToken()
	}
	return float64(tokens) * perToken
}
