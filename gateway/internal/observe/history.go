package observe

import (
	"cmp"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

const (
	// keptFirsts and keptGaps are how many first tokens and gaps each series keeps.
	keptFirsts = 2048
	keptGaps   = 16384
	// listed is the length of the lists of recent and of slowest requests.
	listed = 20
	// The slowest requests are kept separately for each period, so that older, slower requests do not push a short window's out.
	period = 10 * time.Second
)

// ring keeps the latest values, up to its size.
type ring[T any] struct {
	size, next int
	items      []dated[T]
}

type dated[T any] struct {
	// at counts from start. A time.Time holds a pointer, which would make the garbage collector scan every ring of gaps.
	at    time.Duration
	value T
}

var start = time.Now()

func (r *ring[T]) add(now time.Time, value T) {
	if item := (dated[T]{now.Sub(start), value}); len(r.items) < r.size {
		r.items = append(r.items, item)
	} else {
		r.items[r.next] = item
	}
	r.next = (r.next + 1) % r.size
}

// completeSince returns the earliest time, not before since, from which the ring has dropped no value.
func (r *ring[T]) completeSince(since time.Time) time.Time {
	if len(r.items) == r.size && r.items[r.next].at > since.Sub(start) {
		return start.Add(r.items[r.next].at)
	}
	return since
}

// appendSince appends the values from that time on, the newest first.
func (r *ring[T]) appendSince(values []T, since time.Time) []T {
	from := since.Sub(start)
	for i := range r.items {
		item := r.items[(r.next-1-i+len(r.items))%len(r.items)]
		if item.at < from {
			break
		}
		values = append(values, item.value)
	}
	return values
}

// history is the finished requests of one model and class.
type history struct {
	// unanswered has the duration in milliseconds of each request that failed, or was given up late, before its first token.
	unanswered ring[float64]
	recent     ring[*batonv1.RequestSummary]
	periods    []slowest
}

// slowest are the requests of one period with the longest waits, the longest first.
type slowest struct {
	from     time.Time
	requests []*batonv1.RequestSummary
}

// wait is the time until the first token, or until a request without one ended.
func wait(s *batonv1.RequestSummary) float64 {
	return cmp.Or(s.GetRecord().GetTtftMs(), s.GetDurationMs())
}

func slower(a, b *batonv1.RequestSummary) int { return cmp.Compare(wait(b), wait(a)) }

func newHistory() *history {
	return &history{recent: ring[*batonv1.RequestSummary]{size: listed}, unanswered: ring[float64]{size: keptFirsts}}
}

func (h *history) add(now time.Time, s *batonv1.RequestSummary, unanswered bool) {
	if unanswered {
		h.unanswered.add(now, s.GetDurationMs())
	}
	h.recent.add(now, s)
	if len(h.periods) == 0 || now.Sub(h.periods[len(h.periods)-1].from) >= period {
		h.periods = slices.DeleteFunc(h.periods, func(p slowest) bool { return now.Sub(p.from) > LongestWindow+period })
		h.periods = append(h.periods, slowest{from: now})
	}
	latest := &h.periods[len(h.periods)-1]
	if i, _ := slices.BinarySearchFunc(latest.requests, s, slower); i < listed {
		latest.requests = slices.Insert(latest.requests[:min(len(latest.requests), listed-1)], i, s)
	}
}

// list returns the latest and the slowest of the requests that ended after since.
func list(histories []*history, since time.Time) (recent, slowest []*batonv1.RequestSummary) {
	ended := func(s *batonv1.RequestSummary) time.Time {
		return s.GetArrived().AsTime().Add(cost.Duration(s.GetDurationMs() / 1000))
	}
	for _, h := range histories {
		recent = h.recent.appendSince(recent, since)
		for _, p := range h.periods {
			if p.from.Add(period).After(since) {
				slowest = append(slowest, p.requests...)
			}
		}
	}
	slowest = slices.DeleteFunc(slowest, func(s *batonv1.RequestSummary) bool { return ended(s).Before(since) })
	slices.SortStableFunc(recent, func(a, b *batonv1.RequestSummary) int { return ended(b).Compare(ended(a)) })
	slices.SortStableFunc(slowest, slower)
	return recent[:min(len(recent), listed)], slowest[:min(len(slowest), listed)]
}
