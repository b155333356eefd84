// Package sched decides what a worker runs next.
package sched

import (
	"github.com/baton/baton/kvtransfer"
)

const (
	// MaxWaiting bounds a worker's requests without a slot.
	MaxWaiting = 256
	// ImportBytes is the KV that a worker may always import in one turn.
	ImportBytes = 64 << 20
)

// growthTokens is how much output a sequence reserves KV space for at a time.
// Reserving all of max_tokens would let one open-ended request take the worker.
const growthTokens = 512

// Reservation returns the KV space that a sequence holds for its next step and some after it.
func Reservation(prompt, generated, maxTokens int) int {
	output := min(maxTokens, (generated/growthTokens+1)*growthTokens)
	// The last token is sampled but never run.
	return prompt + output - 1
}

// Want is the KV space that a sequence needs, and whether it is running.
type Want struct {
	Tokens int
	Seated bool
}

// Seats says which sequences run, given in the order of Ahead.
//
// Nobody is admitted past the first that does not fit, so none starves. Those
// behind it that are running stay where they fit, since their going would not help it.
func Seats(slots, space int, wants []Want) []bool {
	seated, blocked := make([]bool, len(wants)), false
	for i, want := range wants {
		fits := slots > 0 && want.Tokens <= space
		blocked = blocked || !fits
		if fits && (want.Seated || !blocked) {
			seated[i], slots, space = true, slots-1, space-want.Tokens
		}
	}
	return seated
}

// fit returns how many of the first wants have room together.
func fit(space int, wants []int) int {
	for i, want := range wants {
		space -= want
		if space < 0 {
			return i
		}
	}
	return len(wants)
}

// Chunk returns how many tokens of each prompt the next engine call computes,
// given how many remain of each, by deadline. Prompts past the result's end get none.
func Chunk(limit int, remaining []int) []int {
	if len(remaining) == 0 {
		return nil
	}
	if first := remaining[0]; first > limit {
		// Leave the tail a block's worth of tokens, because a shorter chunk costs no less.
		if first-limit < kvtransfer.BlockTokens && limit > kvtransfer.BlockTokens {
			limit -= kvtransfer.BlockTokens
		}
		return []int{limit}
	}
	// Only prompts that end here join in: part of one would delay the others and finish no sooner.
	return remaining[:fit(limit, remaining)]
}
