package kvtransfer

import "slices"

// maxKin is how many of the blocks that follow one block are compared with a prompt.
const maxKin = 16

// kin lists the latest entries of both tiers by their parent's key.
type kin map[Key][]*entry

// add leaves out first blocks, so that prompts match only if they share a whole one.
func (k kin) add(e *entry) {
	if e.Start == 0 {
		e.tokens = nil
		return
	}
	e.tokens = slices.Clone(e.tokens)
	siblings := k[e.parent]
	k[e.parent] = append(slices.Delete(siblings, 0, max(0, len(siblings)+1-maxKin)), e)
}

func (k kin) remove(e *entry) {
	k[e.parent] = slices.DeleteFunc(k[e.parent], func(other *entry) bool { return other == e })
	if len(k[e.parent]) == 0 {
		delete(k, e.parent)
	}
}

// nearest returns the block from a boundary that agrees with a chain the longest, and where they part.
func (s *Store) nearest(c Chain, boundary int, withDisk bool) (best Extent, parting int) {
	if boundary == 0 {
		return best, 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	parting = boundary
	for _, e := range s.kin[c.keys[boundary/BlockTokens-1]] {
		end := boundary
		for end < min(e.End, len(c.tokens)) && e.tokens[end-boundary] == c.tokens[end] {
			end++
		}
		if end > parting && (withDisk || s.entries[e.Key] != nil) {
			best, parting = e.Extent, end
		}
	}
	return best, parting
}

// Nearest returns the block in memory whose KV serves a chain the farthest from a boundary, although it
// may then part from the chain. Without one, parting is the boundary.
func (s *Store) Nearest(c Chain, boundary int) (best Extent, parting int) {
	return s.nearest(c, boundary, false)
}

// LoadNearest brings that block into memory, if only the disk has it.
func (q *Queue) LoadNearest(c Chain, boundary int) {
	if best, parting := q.store.nearest(c, boundary, true); parting > boundary {
		// Its loss costs less than a block's computing.
		if b, err := q.store.find(best.Key); err == nil {
			q.store.update(func() { q.hold.take(q.store.insert(b)) })
		}
	}
}
