package kvtransfer

import (
	"encoding/binary"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	endBits = 24
	// maxHints bounds a gateway's memory for one worker, at 64 million tokens of cache.
	maxHints = 1 << 20
)

// Hint stands for a block in reports. A false match costs only time, since blocks are asked for by key.
func (e Extent) Hint() uint64 {
	return binary.BigEndian.Uint64(e.Key[:])>>endBits<<endBits | uint64(e.End)%(1<<endBits)
}

func endOf(hint uint64) int { return int(hint % (1 << endBits)) }

// Marked returns the end of the last of the hinted blocks that lies in the chain, or 0. The hints are of one sequence, in order.
func (c Chain) Marked(hints []uint64) (longest int) {
	for _, hint := range hints {
		end := endOf(hint)
		if end <= longest || end > len(c.tokens) || c.Block(end-1, end).Hint() != hint {
			break
		}
		longest = end
	}
	return longest
}

// Index is what a gateway has heard of one store. The zero value has heard nothing.
type Index struct {
	hints map[uint64]struct{}
	ends
	next uint64
}

func (x *Index) has(e Extent) bool {
	_, ok := x.hints[e.Hint()]
	return ok
}

// Reach returns how far the store's blocks continue a chain from a position. A nil index holds none.
func (x *Index) Reach(c Chain, from int) int {
	if x == nil {
		return from
	}
	return c.reach(x, from, len(c.tokens))
}

// Apply takes in a report, and says whether none has been missed since the last snapshot.
func (x *Index) Apply(report *batonv1.CacheReport) (complete bool) {
	if report.GetSnapshot() || x.hints == nil {
		*x = Index{hints: map[uint64]struct{}{}, ends: ends{}}
	}
	for _, hint := range report.GetRemoved() {
		if _, ok := x.hints[hint]; ok {
			delete(x.hints, hint)
			x.add(endOf(hint), -1)
		}
	}
	for _, hint := range report.GetAdded() {
		if _, ok := x.hints[hint]; !ok && len(x.hints) < maxHints {
			x.hints[hint] = struct{}{}
			x.add(endOf(hint), 1)
		}
	}
	complete = report.GetSnapshot() || x.next > 0 && report.GetNumber() == x.next
	if complete {
		x.next = report.GetNumber() + 1
	}
	return complete
}

// journal is a store's changes since its last report. A change and its undoing cancel, which bounds it.
type journal struct {
	added    map[uint64]bool
	number   uint64
	snapshot bool
}

func (j *journal) note(e Extent, added bool) {
	hint := e.Hint()
	if _, undone := j.added[hint]; undone {
		delete(j.added, hint)
	} else {
		j.added[hint] = added
	}
}

// Report returns the next report, of at most so many hints, and whether more are waiting.
func (s *Store) Report(most int) (report *batonv1.CacheReport, more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	j := &s.journal
	j.number++
	report = &batonv1.CacheReport{Number: j.number, Snapshot: j.snapshot}
	j.snapshot = false
	for hint, added := range j.added {
		most--
		if most < 0 {
			return report, true
		}
		delete(j.added, hint)
		if added {
			report.Added = append(report.Added, hint)
		} else {
			report.Removed = append(report.Removed, hint)
		}
	}
	return report, false
}

// Snapshot makes the next reports name every block.
func (s *Store) Snapshot() {
	s.update(func() {
		s.journal.added, s.journal.snapshot = map[uint64]bool{}, true
		for _, tier := range []map[Key]*entry{s.entries, s.files} {
			for _, e := range tier {
				s.journal.added[e.Hint()] = true
			}
		}
	})
}
