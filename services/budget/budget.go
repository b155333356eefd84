// Package budget is a semaphore for an amount, such as bytes of memory, that several tenants share.
//
// It differs from golang.org/x/sync/semaphore in that no tenant can take all of it, and in that a tenant's long queue does not delay
// another tenant.
package budget

import (
	"context"
	"slices"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// Budget is safe for concurrent use.
type Budget struct {
	size int64

	mu   sync.Mutex
	used int64
	// held is by tenant, and has only those that hold some.
	held map[uint64]int64
	// waiting is in order of arrival. Each element is a blocked call of Acquire.
	waiting []*waiter
}

type waiter struct {
	tenant  *batonv1.Tenant
	amount  int64
	granted chan struct{}
}

// New returns a budget of which nothing is taken.
func New(size int64) *Budget { return &Budget{size: size, held: map[uint64]int64{}} }

// TenantLimit returns the most that one tenant can hold. The last quarter is kept for the others.
func (b *Budget) TenantLimit() int64 { return b.size / 4 * 3 }

// TryAcquire takes an amount if that is free now.
func (b *Budget) TryAcquire(tenant *batonv1.Tenant, amount int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.fits(tenant, amount) {
		return false
	}
	b.add(tenant, amount)
	return true
}

// Acquire takes an amount once that is free. It returns the context's cause if that is done first.
func (b *Budget) Acquire(ctx context.Context, tenant *batonv1.Tenant, amount int64) error {
	w := &waiter{tenant: tenant, amount: amount, granted: make(chan struct{})}
	b.mu.Lock()
	if b.fits(tenant, amount) {
		b.add(tenant, amount)
		b.mu.Unlock()
		return nil
	}
	b.waiting = append(b.waiting, w)
	b.mu.Unlock()

	select {
	case <-w.granted:
		return nil
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.Index(b.waiting, w)
	if i < 0 {
		// The amount was granted just as the context ended.
		return nil
	}
	b.waiting = slices.Delete(b.waiting, i, i+1)
	return context.Cause(ctx)
}

// Release gives an amount back.
func (b *Budget) Release(tenant *batonv1.Tenant, amount int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(tenant, -amount)
	for next := b.nextWaiter(); next >= 0; next = b.nextWaiter() {
		w := b.waiting[next]
		b.waiting = slices.Delete(b.waiting, next, next+1)
		b.add(w.tenant, w.amount)
		close(w.granted)
	}
}

// nextWaiter returns the index of the first waiter that fits, of the tenant that holds least for its weight. It is -1 if none fits.
func (b *Budget) nextWaiter() int {
	next := -1
	usage := func(w *waiter) float64 { return float64(b.held[w.tenant.GetId()]) / policy.Weight(w.tenant) }
	for i, w := range b.waiting {
		if b.fits(w.tenant, w.amount) && (next < 0 || usage(w) < usage(b.waiting[next])) {
			next = i
		}
	}
	return next
}

func (b *Budget) fits(tenant *batonv1.Tenant, amount int64) bool {
	return b.used+amount <= b.size && b.held[tenant.GetId()]+amount <= b.TenantLimit()
}

func (b *Budget) add(tenant *batonv1.Tenant, amount int64) {
	b.used += amount
	b.held[tenant.GetId()] += amount
	if b.held[tenant.GetId()] == 0 {
		delete(b.held, tenant.GetId())
	}
}
