package store

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// journal collects the changes that the next reports will tell the gateways.
type journal struct {
	// changes has true for the hint of each added block, and false for each removed one.
	changes    map[uint64]bool
	number     uint64
	isSnapshot bool
}

// record notes a change. A change and its reversal cancel out, which bounds the journal's size.
func (j *journal) record(hint uint64, added bool) {
	if _, reversed := j.changes[hint]; reversed {
		delete(j.changes, hint)
	} else {
		j.changes[hint] = added
	}
}

// report takes up to maxHints changes out of the journal, and says whether more are left.
func (j *journal) report(maxHints int) (report *batonv1.CacheReport, more bool) {
	j.number++
	report = &batonv1.CacheReport{Number: j.number, Snapshot: j.isSnapshot}
	j.isSnapshot = false
	for hint, added := range j.changes {
		if len(report.Added)+len(report.Removed) >= maxHints {
			return report, true
		}
		delete(j.changes, hint)
		if added {
			report.Added = append(report.Added, hint)
		} else {
			report.Removed = append(report.Removed, hint)
		}
	}
	return report, false
}
