package workload

import (
	"fmt"
	"slices"
	"time"
)

// defaultMaxThink cuts the breaks in recorded conversations, some of which last for hours.
const defaultMaxThink = time.Minute

// Starts returns the index of each conversation's first request. A request that is not a turn counts as a conversation of its own.
func Starts(requests []Request) (starts []int) {
	for i, r := range requests {
		if i == 0 || !r.continues(requests[i-1]) {
			starts = append(starts, i)
		}
	}
	return starts
}

// repeatConversations returns so many turns, and goes through the recorded ones as often as that takes.
// Each pass has tokens and cache keys of its own, so that repeating adds no cache hits.
func repeatConversations(recorded []Request, count int) []Request {
	perPass := recorded[len(recorded)-1].Conversation
	requests := make([]Request, count)
	for i := range requests {
		r := recorded[i%len(recorded)]
		if pass := i / len(recorded); pass > 0 {
			r.Conversation += pass * perPass
			r.CacheKey += fmt.Sprint("-pass-", pass)
			r.Parts = slices.Clone(r.Parts)
			for j, part := range r.Parts {
				r.Parts[j].ID = mix(part.ID, uint64(pass))
			}
		}
		requests[i] = r
	}
	return requests
}

// meanTurnDelay estimates how long after its conversation's start a turn is sent, on average, if each output token takes perToken.
func meanTurnDelay(requests []Request, perToken time.Duration) (seconds float64) {
	answered := make([]float64, len(requests))
	for i, r := range requests {
		sent := 0.0
		for _, back := range r.After {
			sent = max(sent, answered[i-back])
		}
		sent += r.Think.Seconds()
		answered[i] = sent + float64(r.Output)*perToken.Seconds()
		seconds += sent / float64(len(requests))
	}
	return seconds
}
