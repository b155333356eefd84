package kvtransfer

import batonv1 "github.com/baton/baton/proto/baton/v1"

// maxHints bounds a gateway's memory for one worker. It is enough for a cache of 64 million tokens.
const maxHints = 1 << 20

// Index is a gateway's view of one worker's block store, built from the worker's reports. The zero value is empty.
type Index struct {
	set hintSet
	// nextReport is the number that the next report has if none is lost. It is 0 before the first snapshot.
	nextReport uint64
}

// hintSet is a BlockSet that knows its blocks only by their hints.
type hintSet struct {
	hints map[uint64]struct{}
	BlockEnds
}

func (s *hintSet) Has(e Extent) bool {
	_, ok := s.hints[e.Hint()]
	return ok
}

// Match is Chain.Match over the store. A nil index has no blocks.
func (x *Index) Match(c Chain, from int) int {
	if x == nil {
		return from
	}
	return c.Match(&x.set, from, c.Len())
}

// Apply takes in a report. It returns false if a report has been lost since the last snapshot, so that a new snapshot is needed.
func (x *Index) Apply(report *batonv1.CacheReport) (complete bool) {
	if report.GetSnapshot() || x.set.hints == nil {
		*x = Index{set: hintSet{hints: map[uint64]struct{}{}, BlockEnds: BlockEnds{}}}
	}
	for _, hint := range report.GetRemoved() {
		if _, known := x.set.hints[hint]; known {
			delete(x.set.hints, hint)
			x.set.Count(endOfHint(hint), -1)
		}
	}
	for _, hint := range report.GetAdded() {
		if _, known := x.set.hints[hint]; !known && len(x.set.hints) < maxHints {
			x.set.hints[hint] = struct{}{}
			x.set.Count(endOfHint(hint), 1)
		}
	}
	complete = report.GetSnapshot() || x.nextReport > 0 && report.GetNumber() == x.nextReport
	if complete {
		x.nextReport = report.GetNumber() + 1
	}
	return complete
}
