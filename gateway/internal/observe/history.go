package observe

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// keptOK is how many requests that went well are remembered. Each other result has room for keptOthers of its own,
	// so that neither a busy minute nor a flood of refusals pushes a failure out.
	keptOK     = 10_000
	keptOthers = 1000
	// listed is the usual length of a list of requests, and how many of each period's slowest are kept.
	listed = 20
	// MaxListed is the longest list of requests.
	MaxListed = 500
)

// result is how a request ended, in the words of RequestSummary.result.
type result int

const (
	ok result = iota
	late
	cancelled
	invalid
	refused
	failed
	resultCount
)

var resultNames = [resultCount]string{"ok", "late", "cancelled", "invalid", "refused", "failed"}

func (r result) String() string { return resultNames[r] }

// moved is the filter for requests that left a worker, whatever their result.
const moved = "moved"

// ResultFilters lists the values that ListRequestsRequest.result may have.
func ResultFilters() []string { return append(slices.Clone(resultNames[:]), moved) }

// ring keeps the latest values, up to its size.
type ring[T any] struct {
	size, next int
	items      []T
}

// add returns the value that had to make room, or the zero value.
func (r *ring[T]) add(value T) (dropped T) {
	if len(r.items) < r.size {
		r.items = append(r.items, value)
	} else {
		dropped = r.items[r.next]
		r.items[r.next] = value
	}
	r.next = (r.next + 1) % r.size
	return dropped
}

// appendTo appends the values, the oldest first.
func (r *ring[T]) appendTo(values []T) []T {
	return append(append(values, r.items[r.next:]...), r.items[:r.next]...)
}

// finished is a request that has ended.
type finished struct {
	summary *batonv1.RequestSummary
	ended   time.Time
	result  result
	traceID string
	// unanswered is set if the request failed, or was given up late, before its first token.
	unanswered bool
	// deviceMs is the sum over the request's prompts.
	deviceMs float64
	// dropped is set once the request has left its ring. Only this field changes, under the history's lock.
	dropped bool
}

// waitMs is the time until the first token, or until a request without one ended.
func (f *finished) waitMs() float64 {
	return cmp.Or(f.summary.GetRecord().GetTtftMs(), f.summary.GetDurationMs())
}

func slower(a, b *finished) int { return cmp.Compare(b.waitMs(), a.waitMs()) }
func later(a, b *finished) int  { return b.ended.Compare(a.ended) }

// insertBounded adds a request to a sorted list behind its equals, and cuts the list off at the limit.
func insertBounded(list []*finished, f *finished, order func(a, b *finished) int, limit int) []*finished {
	if len(list) == limit && order(list[limit-1], f) <= 0 {
		return list
	}
	i, _ := slices.BinarySearchFunc(list, f, func(a, b *finished) int { return cmp.Or(order(a, b), -1) })
	return slices.Insert(list[:min(len(list), limit-1)], i, f)
}

// history remembers finished requests. It is safe for concurrent use.
type history struct {
	calendar calendar

	mu       sync.Mutex
	byResult [resultCount]ring[*finished]
	// movedOK has the requests that went well although they left a worker.
	movedOK ring[*finished]
	// lastDropped has, for each value of the filter by result, when the latest request ended that had to make room.
	lastDropped map[string]time.Time
	// slowest has the longest waits of each model and class in each period, which outlast the rings under heavy load.
	slowest [keptPeriods]struct {
		number int
		lists  map[modelClass][]*finished
	}
}

func newHistory(c calendar) *history {
	h := &history{calendar: c, movedOK: ring[*finished]{size: keptOthers}, lastDropped: map[string]time.Time{}}
	for r := range h.byResult {
		h.byResult[r].size = keptOthers
	}
	h.byResult[ok].size = keptOK
	return h
}

func (h *history) add(f *finished) {
	h.mu.Lock()
	defer h.mu.Unlock()
	into := &h.byResult[f.result]
	if f.result == ok && len(f.summary.GetLeftWorkers()) > 0 {
		into = &h.movedOK
	}
	if oldest := into.add(f); oldest != nil {
		h.noteDropped(oldest)
	}

	number := h.calendar.periodAt(f.ended)
	p := &h.slowest[number%keptPeriods]
	if p.lists == nil || p.number < number {
		p.number = number
		p.lists = map[modelClass][]*finished{}
	}
	of := modelClassOf(f.summary)
	p.lists[of] = insertBounded(p.lists[of], f, slower, listed)
}

func (h *history) noteDropped(f *finished) {
	f.dropped = true
	filters := []string{"", f.result.String(), moved}
	if len(f.summary.GetLeftWorkers()) == 0 {
		filters = filters[:2]
	}
	for _, filter := range filters {
		if f.ended.After(h.lastDropped[filter]) {
			h.lastDropped[filter] = f.ended
		}
	}
}

// all returns every remembered request once, and the time after which none that matches a filter by result was dropped.
func (h *history) all(resultFilter string) (all []*finished, completeSince time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := range h.slowest {
		for _, list := range h.slowest[i].lists {
			for _, f := range list {
				if f.dropped {
					all = append(all, f)
				}
			}
		}
	}
	all = h.movedOK.appendTo(all)
	for r := range h.byResult {
		all = h.byResult[r].appendTo(all)
	}
	return all, cmp.Or(h.lastDropped[resultFilter], h.calendar.start)
}

// Requests searches the finished requests. The query must be valid.
func (o *Observer) Requests(query *batonv1.ListRequestsRequest) *batonv1.RequestList {
	found, completeSince := o.history.all(query.GetResult())
	var since time.Time
	if seconds := query.GetWindowSeconds(); seconds > 0 {
		since = time.Now().Add(-time.Duration(seconds) * time.Second)
	}
	found = slices.DeleteFunc(found, func(f *finished) bool { return f.ended.Before(since) || !f.matches(query) })
	hasID := func(f *finished) bool { return f.summary.GetRequestId() == query.GetId() }
	if query.GetId() != "" && slices.ContainsFunc(found, hasID) {
		found = slices.DeleteFunc(found, func(f *finished) bool { return !hasID(f) })
	}

	order := later
	if query.GetSlowest() {
		order = slower
	}
	var best []*finished
	for _, f := range slices.Backward(found) {
		best = insertBounded(best, f, order, cmp.Or(int(query.GetLimit()), listed))
	}
	list := &batonv1.RequestList{Matched: int32(len(found)), CompleteSince: timestamppb.New(completeSince)}
	for _, f := range best {
		list.Requests = append(list.Requests, f.summary)
	}
	return list
}

func (f *finished) matches(query *batonv1.ListRequestsRequest) bool {
	s := f.summary
	selects := func(filter, value string) bool { return filter == "" || filter == value }
	return modelClassOf(s).isOf(query.GetModel()) && selects(query.GetClass(), s.GetClass()) && selects(query.GetKey(), s.GetKey()) &&
		(selects(query.GetResult(), s.GetResult()) || query.GetResult() == moved && len(s.GetLeftWorkers()) > 0) &&
		(strings.Contains(s.GetRequestId(), query.GetId()) || strings.Contains(f.traceID, query.GetId()))
}
