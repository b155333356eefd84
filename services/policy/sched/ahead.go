package sched

import (
	"errors"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// Prefill ahead computes a prompt before its request arrives, only to fill the prefix cache. Nobody waits for it, so it never
// queues, a real prompt ends it, and it gets only the time that the streams' ITL objective leaves.

// ErrBusy refuses or ends a prefill ahead.
var ErrBusy = errors.New("the worker has no idle capacity")

// aheadChunkTime bounds a chunk of a prefill ahead, because a GPU cannot end a call early for a real prompt.
const aheadChunkTime = 0.05

// isIdleFor reports whether a prefill ahead can have a slot and KV space at once, with no real prompt to compute.
func isIdleFor[T any](newcomer *Sequence[T], sequences []*Sequence[T], capacity *batonv1.Capacity) bool {
	slots := int(capacity.GetSlots()) - 1
	tokens := int(capacity.GetKvTokens()) - Reservation(newcomer.PromptTokens, 0, newcomer.MaxTokens)
	for _, s := range sequences {
		if s.state == Finished {
			continue
		}
		hasPrompt := s.state == Prefilling || s.Generated == 0 && s.prefillsHere()
		if !s.group.ahead && (s.state == Waiting || hasPrompt) {
			return false
		}
		slots--
		tokens -= s.reserved
	}
	return slots >= 0 && tokens >= 0
}

// aheadChunkLimit is ChunkLimit for a prefill ahead. It is 0 if not even one token fits into the streams' gap.
func aheadChunkLimit(c *batonv1.Costs, start, batch, streams int, gap Gap) int {
	tokens := chunkWithin(c, start, batch, aheadChunkTime)
	if streams == 0 || gap.ITL <= 0 {
		return tokens
	}
	seconds := headroom*gap.ITL - gap.Step - gap.Taken
	for tokens > 0 && cost.PrefillTime(c, start, start+tokens, tokens) > seconds {
		tokens -= max(1, tokens/4)
	}
	return tokens
}
