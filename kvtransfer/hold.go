package kvtransfer

import (
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Hold is one request's use of a store. Its blocks outlast those of finished
// requests, but unlike a Queue's they can be evicted.
type Hold struct {
	store   *Store
	plan    *batonv1.CachePlan
	began   time.Time
	entries map[*entry]struct{} // nil once closed
}

// NewHold returns a hold that must be closed.
func (s *Store) NewHold(plan *batonv1.CachePlan) *Hold {
	h := &Hold{store: s, plan: plan, began: time.Now(), entries: map[*entry]struct{}{}}
	if len(plan.GetRetentions()) > 0 {
		s.update(func() { s.quotas.expire(h.began) })
	}
	return h
}

// take is called under the store's lock.
func (h *Hold) take(e *entry) {
	s := h.store
	defer s.shelve(e)
	if _, taken := h.entries[e]; taken || h.entries == nil {
		return
	}
	h.entries[e] = struct{}{}
	e.takeDown()
	e.holders++
	e.rank, e.spare = later(e.rank, h.began), e.spare && h.plan.GetSpare()
	for _, r := range h.plan.GetRetentions() {
		if e.End <= int(r.GetTokens()) && s.quotas.admit(e, h.plan.GetTenant()) {
			e.rank = later(e.rank, h.began.Add(r.GetTime().AsDuration()))
		}
	}
	s.disk.save(e)
}

// Get returns a block's bytes if they are in memory. They must not be changed.
func (h *Hold) Get(key Key) (data []byte, ok bool) {
	h.store.mu.Lock()
	defer h.store.mu.Unlock()
	e := h.store.entries[key]
	if e == nil {
		return nil, false
	}
	h.take(e)
	return e.data, true
}

// Put caches a block, unless it would evict all others and still not fit.
func (h *Hold) Put(extent Extent, data []byte) {
	if int64(len(data)) > h.store.capacity {
		return
	}
	b := Block{Extent: extent, Data: data, checksum: checksum(data)}
	h.store.update(func() { h.take(h.store.insert(b)) })
}

// Close counts as the last use of all its blocks, so that no block outranks one before it.
func (h *Hold) Close() {
	s := h.store
	s.update(func() {
		now := time.Now()
		for e := range h.entries {
			e.takeDown()
			e.holders--
			e.rank = later(e.rank, now)
			s.shelve(e)
			s.disk.touch(e)
		}
		h.entries = nil
	})
}

// quotas bound what is retained: a share of the store for each tenant, and half of it,
// or that share if it is larger, for all together.
type quotas struct {
	each, all int64
	total     int64
	bytes     map[string]int64
	tenants   map[*entry]string
}

func newQuotas(capacity int64, share float64) quotas {
	each := int64(float64(capacity) * share)
	return quotas{each: each, all: max(each, capacity/2), bytes: map[string]int64{}, tenants: map[*entry]string{}}
}

func (q *quotas) covers(e *entry) bool {
	_, ok := q.tenants[e]
	return ok
}

func (q *quotas) admit(e *entry, tenant string) bool {
	if !q.covers(e) && q.bytes[tenant]+e.size <= q.each && q.total+e.size <= q.all {
		q.tenants[e], q.total = tenant, q.total+e.size
		q.bytes[tenant] += e.size
	}
	return q.covers(e)
}

func (q *quotas) release(e *entry) {
	tenant, ok := q.tenants[e]
	if !ok {
		return
	}
	delete(q.tenants, e)
	q.total -= e.size
	q.bytes[tenant] -= e.size
	if q.bytes[tenant] == 0 {
		delete(q.bytes, tenant)
	}
}

func (q *quotas) expire(now time.Time) {
	for e := range q.tenants {
		if !e.rank.After(now) {
			q.release(e)
		}
	}
}
