package kvtransfer

import (
	"iter"
	"math/bits"
)

// BlockSet is a collection of blocks that a Chain can be matched against.
type BlockSet interface {
	Has(Extent) bool
	// EndMask is that of the set's BlockEnds.
	EndMask(position int) uint64
}

// endsDownFrom yields the positions at which some block of a set ends, from highest down to, but not including, above.
func endsDownFrom(set BlockSet, highest, above int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for boundary := highest - highest%BlockTokens; boundary+BlockTokens-1 > above; boundary -= BlockTokens {
			for mask := set.EndMask(boundary); mask != 0; {
				offset := bits.Len64(mask) - 1
				mask &^= 1 << offset
				if end := boundary + offset; end <= highest && end > above && !yield(end) {
					return
				}
			}
		}
	}
}

// BlockEnds counts the blocks of a set by their end position. A partial block can have any of 63 lengths,
// and each length has its own key. With these counts, a match hashes only the lengths that occur in the set.
type BlockEnds map[int]*endCounts

// endCounts covers BlockTokens consecutive positions.
type endCounts struct {
	counts [BlockTokens]int32
	// mask has a bit for each count above zero.
	mask uint64
}

// EndMask has a bit for each of the BlockTokens positions from the last block boundary at or before position.
// The bit is set if some block ends there.
func (e BlockEnds) EndMask(position int) uint64 {
	if group := e[position/BlockTokens]; group != nil {
		return group.mask
	}
	return 0
}

// Count adds delta to the number of blocks that end at a position.
func (e BlockEnds) Count(position, delta int) {
	index, offset := position/BlockTokens, position%BlockTokens
	if e[index] == nil {
		e[index] = new(endCounts)
	}
	group := e[index]
	group.counts[offset] += int32(delta)
	if group.counts[offset] > 0 {
		group.mask |= 1 << offset
	} else {
		group.mask &^= 1 << offset
	}
	if group.mask == 0 {
		delete(e, index)
	}
}
