package budget

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func TestATenantNeitherTakesAllNorQueuesAheadOfOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(4, 0)
		flood, second, light := &batonv1.Tenant{Id: 1}, &batonv1.Tenant{Id: 2}, &batonv1.Tenant{Id: 3}
		if !b.TryAcquire(flood, 3) || b.TryAcquire(flood, 1) || !b.TryAcquire(second, 1) || b.TryAcquire(light, 1) {
			t.Fatal("one tenant must get three quarters, and all together no more than the size")
		}
		ctx, cancel := context.WithCancel(t.Context())
		results := map[*batonv1.Tenant]chan error{flood: make(chan error, 1), light: make(chan error, 1)}
		for _, tenant := range []*batonv1.Tenant{flood, light} {
			go func() { results[tenant] <- b.Acquire(ctx, tenant, 1) }()
			synctest.Wait()
		}
		b.Release(flood, 1)
		if err := <-results[light]; err != nil {
			t.Error(err)
		}
		cancel()
		if err := <-results[flood]; !errors.Is(err, context.Canceled) {
			t.Errorf("the earlier waiter got %v", err)
		}
		b.Release(flood, 2)
		b.Release(second, 1)
		b.Release(light, 1)
		if b.used != 0 || len(b.held)+len(b.waiting) > 0 {
			t.Errorf("%d is still used: %v", b.used, b.held)
		}
	})
}

func TestALargeAmountIsNotStarvedAndHeadroomIsKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(16, 1)
		flood, light := &batonv1.Tenant{Id: 1}, &batonv1.Tenant{Id: 2}
		for range 20 {
			go func() { _ = b.Acquire(t.Context(), flood, 1) }()
		}
		synctest.Wait()
		if b.used != 11 || !b.TryAcquire(flood, 1) {
			t.Fatalf("waiters took %d of a tenant's 12", b.used)
		}
		granted := make(chan error)
		go func() { granted <- b.Acquire(t.Context(), light, 10) }()
		synctest.Wait()
		for range 7 {
			b.Release(flood, 1)
		}
		if err := <-granted; err != nil {
			t.Error(err)
		}
	})
}
