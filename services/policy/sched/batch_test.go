package sched

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/testkit"
)

func sum(values []int) (total int) {
	for _, v := range values {
		total += v
	}
	return total
}

func TestReservationCoversTheNextStepAndNoMoreThanTheAnswer(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		prompt, maxTokens := rapid.IntRange(1, 5000).Draw(t, "prompt"), rapid.IntRange(1, 5000).Draw(t, "maxTokens")
		generated := rapid.IntRange(0, maxTokens-1).Draw(t, "generated")
		if got := Reservation(prompt, generated, maxTokens); got < prompt+generated || got > prompt+min(maxTokens, generated+growthTokens)-1 {
			t.Fatalf("reserved %d", got)
		}
	})
}

func TestSeatsGoInOrderAndPreemptOnlyForRoom(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		slots, space := rapid.IntRange(1, 8).Draw(t, "slots"), rapid.IntRange(1, 300).Draw(t, "space")
		wants := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Want {
			return Want{rapid.IntRange(1, 100).Draw(t, "tokens"), rapid.Bool().Draw(t, "seated")}
		}), 0, 12).Draw(t, "wants")
		seats := Seats(slots, space, wants)
		for i, want := range wants {
			room, passes := slots > 0 && want.Tokens <= space, slices.Contains(seats[:i], false)
			if seats[i] && (!room || passes && !want.Seated) || !seats[i] && room && (want.Seated || !passes) {
				t.Fatalf("number %d of %v is wrong", i, seats)
			}
			if seats[i] {
				slots, space = slots-1, space-want.Tokens
			}
		}
	})
}

func TestChunksFinishEveryPromptOnBlockBoundaries(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		limit := rapid.IntRange(1, 8).Draw(t, "blocks") * kvtransfer.BlockTokens
		for remaining := rapid.SliceOfN(rapid.IntRange(1, 1500), 1, 5).Draw(t, "prompts"); len(remaining) > 0; {
			counts := slices.Clone(Chunk(limit, remaining))
			if len(counts) == 0 || sum(counts) > limit || slices.Min(counts) < 1 {
				t.Fatalf("%d of %d", counts, remaining)
			}
			for i, count := range counts {
				remaining[i] -= count
				needlesslyShort := remaining[i] < kvtransfer.BlockTokens && limit > kvtransfer.BlockTokens
				if remaining[i] < 0 || remaining[i] > 0 && (count%kvtransfer.BlockTokens != 0 || needlesslyShort) {
					t.Fatalf("a chunk of %d leaves %d", count, remaining[i])
				}
			}
			remaining = slices.DeleteFunc(remaining, func(n int) bool { return n == 0 })
		}
	})
}
