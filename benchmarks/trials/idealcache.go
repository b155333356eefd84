package main

import (
	"container/list"
	"slices"

	"github.com/baton/baton/benchmarks/workload"
)

// idealHits counts the prompt tokens found in one LRU cache that all workers share, that holds only
// prompts, and that has each from the moment it arrives.
func idealHits(trace []workload.Request, capacity int) (hits int) {
	order, held, used := list.New(), map[uint64]*list.Element{}, 0
	for _, r := range trace {
		for i := 0; i < len(r.Parts) && held[r.Parts[i].ID] != nil; i++ {
			hits += r.Parts[i].Tokens
		}
		// Backwards, so that a part outlives those that continue it.
		for _, part := range slices.Backward(r.Parts) {
			if held[part.ID] == nil {
				held[part.ID], used = order.PushFront(part), used+part.Tokens
			}
			order.MoveToFront(held[part.ID])
		}
		for used > capacity {
			oldest, _ := order.Remove(order.Back()).(workload.Part)
			delete(held, oldest.ID)
			used -= oldest.Tokens
		}
	}
	return hits
}
