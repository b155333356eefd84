package main

import (
	"container/list"
	"math/rand/v2"
	"slices"

	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
)

// idealCacheHits counts the prompt tokens that an ideal cache would hit: one LRU cache that all workers share,
// that holds only prompts, and that has each prompt from the moment it arrives.
func idealCacheHits(trace []workload.Request, capacity int) (hits int) {
	recency := list.New()
	cached := map[uint64]*list.Element{}
	used := 0
	for _, r := range trace {
		for i := 0; i < len(r.Parts) && cached[r.Parts[i].ID] != nil; i++ {
			hits += r.Parts[i].Tokens
		}
		// The parts are touched from last to first, so that a prefix is evicted only after the parts that continue it.
		for _, part := range slices.Backward(r.Parts) {
			if cached[part.ID] == nil {
				cached[part.ID] = recency.PushFront(part)
				used += part.Tokens
			}
			recency.MoveToFront(cached[part.ID])
		}
		for used > capacity {
			oldest, _ := recency.Remove(recency.Back()).(workload.Part)
			delete(cached, oldest.ID)
			used -= oldest.Tokens
		}
	}
	return hits
}

// inBlocks cuts a prompt's parts into blocks with IDs of their own. The ideal cache keeps parts whole, and a conversation's are long.
func inBlocks(parts []workload.Part) (blocks []workload.Part) {
	for _, part := range parts {
		ids := rand.NewPCG(part.ID, 0)
		for left := part.Tokens; left > 0; left -= kvtransfer.BlockTokens {
			blocks = append(blocks, workload.Part{ID: ids.Uint64(), Tokens: min(left, kvtransfer.BlockTokens)})
		}
	}
	return blocks
}

// peakWorkingSet returns the most tokens that, at any one time, have been in a prompt and will be in a later one.
// A cache of that size that knew the future would hit all that an unbounded one does.
func peakWorkingSet(trace []workload.Request) (peak int) {
	usesLeft := map[uint64]int{}
	for _, r := range trace {
		for _, part := range r.Parts {
			usesLeft[part.ID]++
		}
	}
	held := map[uint64]int{}
	tokens := 0
	for _, r := range trace {
		for _, part := range r.Parts {
			usesLeft[part.ID]--
			tokens -= held[part.ID]
			if usesLeft[part.ID] > 0 {
				held[part.ID] = part.Tokens
				tokens += part.Tokens
			}
		}
		peak = max(peak, tokens)
	}
	return peak
}
