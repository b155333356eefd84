// Package budget is a semaphore for an amount, such as bytes of memory, that several tenants share.
//
// It differs from golang.org/x/sync/semaphore in that no tenant can take all of it, and in that a tenant's long queue does not delay
// another tenant.
package budget

import (
	"context"
	"math"
	"slices"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// Budget is safe for concurrent use.
type Budget struct {
	size, headroom int64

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

// New returns a budget of which nothing is taken. Acquire leaves the headroom to TryAcquire, whose callers cannot wait.
func New(size, headroom int64) *Budget {
	return &Budget{size: size, headroom: headroom, held: map[uint64]int64{}}
}

// TenantLimit returns the most that one tenant can hold. The last quarter is kept for the others.
func (b *Budget) TenantLimit() int64 { return b.size / 4 * 3 }

// TryAcquire takes an amount if that is free now.
func (b *Budget) TryAcquire(tenant *batonv1.Tenant, amount int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used+amount > b.size || b.held[tenant.GetId()]+amount > b.TenantLimit() {
		return false
	}
	b.add(tenant, amount)
	return true
}

// Acquire takes an amount of at most TenantLimit, once that is free. It returns the context's cause if that is done first.
func (b *Budget) Acquire(ctx context.Context, tenant *batonv1.Tenant, amount int64) error {
	w := &waiter{tenant: tenant, amount: amount, granted: make(chan struct{})}
	b.mu.Lock()
	b.waiting = append(b.waiting, w)
	b.grant()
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
	b.grant()
	return context.Cause(ctx)
}

// Release gives an amount back.
func (b *Budget) Release(tenant *batonv1.Tenant, amount int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(tenant, -amount)
	b.grant()
}

// Waiting returns how many of a tenant's calls of Acquire are waiting.
func (b *Budget) Waiting(tenant *batonv1.Tenant) (count int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, w := range b.waiting {
		if w.tenant.GetId() == tenant.GetId() {
			count++
		}
	}
	return count
}

func (b *Budget) grant() {
	for next := b.nextWaiter(); next >= 0; next = b.nextWaiter() {
		w := b.waiting[next]
		b.waiting = slices.Delete(b.waiting, next, next+1)
		b.add(w.tenant, w.amount)
		close(w.granted)
	}
}

// nextWaiter returns the index of the first waiter that fits, of the tenants that hold least for their weight, or else -1.
// Tenants that hold more get nothing meanwhile, or their small amounts would keep a large one waiting for ever.
func (b *Budget) nextWaiter() int {
	next := -1
	least := math.Inf(1)
	for i, w := range b.waiting {
		held := b.held[w.tenant.GetId()]
		usage := float64(held) / policy.Weight(w.tenant)
		if held > 0 && held+w.amount > b.TenantLimit()-b.headroom || usage > least {
			continue
		}
		if usage < least {
			least = usage
			next = -1
		}
		if next < 0 && b.used+w.amount <= b.size-b.headroom {
			next = i
		}
	}
	return next
}

func (b *Budget) add(tenant *batonv1.Tenant, amount int64) {
	b.used += amount
	b.held[tenant.GetId()] += amount
	if b.held[tenant.GetId()] == 0 {
		delete(b.held, tenant.GetId())
	}
}
