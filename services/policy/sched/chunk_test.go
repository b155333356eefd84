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

func TestChunksFinishEveryPromptOnBlockBoundaries(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		limit := rapid.IntRange(1, 8).Draw(t, "blocks") * kvtransfer.BlockTokens
		for remaining := rapid.SliceOfN(rapid.IntRange(1, 1500), 1, 5).Draw(t, "prompts"); len(remaining) > 0; {
			counts := slices.Clone(divideChunk(limit, remaining))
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
