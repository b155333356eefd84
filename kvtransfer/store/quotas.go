package store

import "time"

// quotas bound the bytes that cache_control can retain. Each tenant gets a share of the store.
// All tenants together get half of the store, or one tenant's share if that is larger.
type quotas struct {
	tenantLimit, totalLimit int64
	totalBytes              int64
	tenantBytes             map[string]int64
	// retained has the tenant that each retained entry is charged to.
	retained map[*entry]string
}

func newQuotas(capacity int64, share float64) quotas {
	tenantLimit := int64(float64(capacity) * share)
	return quotas{
		tenantLimit: tenantLimit,
		totalLimit:  max(tenantLimit, capacity/2),
		tenantBytes: map[string]int64{},
		retained:    map[*entry]string{},
	}
}

func (q *quotas) retains(e *entry) bool {
	_, ok := q.retained[e]
	return ok
}

// retain charges an entry to a tenant if the limits allow that, and reports whether the entry is retained.
// An entry that no client asked for gets only half of each limit, so that there is always room for cache_control.
func (q *quotas) retain(e *entry, tenant string, asked bool) bool {
	if q.retains(e) {
		return true
	}
	tenantLimit, totalLimit := q.tenantLimit, q.totalLimit
	if !asked {
		tenantLimit /= 2
		totalLimit /= 2
	}
	if q.tenantBytes[tenant]+e.size > tenantLimit || q.totalBytes+e.size > totalLimit {
		return false
	}
	q.retained[e] = tenant
	q.tenantBytes[tenant] += e.size
	q.totalBytes += e.size
	return true
}

func (q *quotas) release(e *entry) {
	tenant, ok := q.retained[e]
	if !ok {
		return
	}
	delete(q.retained, e)
	q.totalBytes -= e.size
	q.tenantBytes[tenant] -= e.size
	if q.tenantBytes[tenant] == 0 {
		delete(q.tenantBytes, tenant)
	}
}

// expire releases the entries whose retention has run out.
func (q *quotas) expire(now time.Time) {
	for e := range q.retained {
		if !e.lastUse.After(now) {
			q.release(e)
		}
	}
}
