package line

import (
	"cmp"
	"math"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxMarked is how many pending requests a report gives the marks of.
const maxMarked = 32

func show(m Member, seated bool) shown {
	s := m.seat()
	now := shown{seated: seated, streaming: m.Streaming(), wants: m.Wants(), end: m.Needs()}
	now.from = now.end
	if m.Computes() {
		now.backlog, now.from = now.end-s.Cached, max(s.Cached, s.expected)
	}
	return now
}

// publish shows the members, and reports whether that is news.
func (l *Line[M]) publish(members []M, seated []bool) (changed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, m := range members {
		was, now := m.seat().shown, show(m, seated[i])
		m.seat().shown = now
		// A context that grows is not worth a report of its own.
		was.from, was.end = now.from, now.end
		changed = changed || was != now
	}
	return changed
}

// Report answers at once, also during an engine call. It leaves out those who go when that call ends.
func (l *Line[M]) Report() (*batonv1.Load, *batonv1.Work) {
	l.mu.Lock()
	defer l.mu.Unlock()
	load, work := new(batonv1.Load), &batonv1.Work{Totals: &batonv1.Totals{Prompts: l.prompts, PrefillSeconds: l.seconds}}
	for _, m := range l.members {
		if m.Context().Err() == nil {
			l.count(m.seat(), load, work)
		}
	}
	Order(work.GetPending())
	// The call under way has used up some of the first one's time. If it has used more, it may take as long again.
	if i := slices.IndexFunc(work.GetPending(), func(p *batonv1.Pending) bool { return p.GetSeconds() > 0 }); i >= 0 {
		work.Pending[i].Seconds = float32(math.Abs(float64(work.GetPending()[i].GetSeconds()) - l.Engine.ChunkAge().Seconds()))
	}
	return load, work
}

// Order puts a report's pending requests by deadline, and leaves marks only to the first.
func Order(pending []*batonv1.Pending) {
	slices.SortStableFunc(pending, func(a, b *batonv1.Pending) int { return cmp.Compare(a.GetDue(), b.GetDue()) })
	for _, p := range pending[min(maxMarked, len(pending)):] {
		p.Marks = nil
	}
}

func (l *Line[M]) count(s *Seat, load *batonv1.Load, work *batonv1.Work) {
	shown := s.shown
	load.BacklogTokens += int32(shown.backlog)
	if shown.seated {
		load.Running++
		load.ReservedKvTokens += int32(shown.wants)
	} else {
		load.Waiting++
		work.WaitingKvTokens += int64(shown.wants)
	}
	if s.batch() {
		work.BatchSlots++
		work.BatchKvTokens += int64(shown.wants)
	}
	switch {
	case !shown.streaming:
		work.Pending = append(work.Pending, &batonv1.Pending{
			Ticket: s.Urgency.GetTicket(), Due: float32(time.Until(s.place.Due).Seconds()), Seconds: float32(l.prefillTime(shown.from, shown.end)), Marks: s.marks,
		})
	case shown.seated:
		work.Streams++
		work.ContextTokens += int64(shown.end)
		work.Itl = Tighter(work.GetItl(), s.Urgency)
	}
}

// Tighter returns the tighter of an ITL objective in seconds and a request's. Zero is none.
func Tighter(itl float64, u *batonv1.Urgency) float64 {
	if own := u.GetItl().AsDuration().Seconds(); own > 0 && (itl == 0 || own < itl) {
		return own
	}
	return itl
}
