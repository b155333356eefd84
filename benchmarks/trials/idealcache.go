package main

import (
	"container/list"
	"slices"

	"github.com/baton/baton/benchmarks/workload"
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
