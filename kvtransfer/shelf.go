package kvtransfer

import (
	"container/heap"
	"time"
)

// entry is a block in one tier.
type entry struct {
	Extent
	size int64
	// rank is its last use, or the end of its retention.
	rank  time.Time
	shelf *shelf // nil while it cannot be evicted
	at    int

	// These are for the memory tier.
	data          []byte
	checksum      uint32
	pins, holders int
	spare         bool
}

// shelf is entries in the order of their eviction: the lowest rank first, and within a rank the
// deepest, since a block is of no use without those before it.
type shelf struct {
	entries []*entry
	bytes   int64
}

func (s *shelf) put(e *entry) {
	e.takeDown()
	e.shelf, s.bytes = s, s.bytes+e.size
	heap.Push(s, e)
}

func (e *entry) takeDown() {
	if s := e.shelf; s != nil {
		heap.Remove(s, e.at)
		e.shelf, s.bytes = nil, s.bytes-e.size
	}
}

func (s *shelf) first() *entry {
	if len(s.entries) == 0 {
		return nil
	}
	return s.entries[0]
}

func (s *shelf) Len() int { return len(s.entries) }

func (s *shelf) Less(i, j int) bool {
	a, b := s.entries[i], s.entries[j]
	if order := a.rank.Compare(b.rank); order != 0 {
		return order < 0
	}
	return a.End > b.End
}

func (s *shelf) Swap(i, j int) {
	s.entries[i], s.entries[j] = s.entries[j], s.entries[i]
	s.entries[i].at, s.entries[j].at = i, j
}

func (s *shelf) Push(x any) {
	e, _ := x.(*entry)
	e.at, s.entries = len(s.entries), append(s.entries, e)
}

func (s *shelf) Pop() any {
	last := len(s.entries) - 1
	e := s.entries[last]
	s.entries[last], s.entries = nil, s.entries[:last]
	return e
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
