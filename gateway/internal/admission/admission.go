// Package admission lets requests into the gateway before their bodies are read. It checks the key's limits and the gateway's own, and
// bounds the memory that bodies and unstreamed replies take together.
package admission

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/services/budget"
)

// DefaultMemory is the default size of the budget for bodies and replies.
const DefaultMemory = 256 << 20

const (
	maxInFlight = 16 << 10
	// A tenant with fewer than fewRequests in flight may exceed maxInFlight by reservedInFlight, so that a flood cannot shut it out.
	fewRequests      = 64
	reservedInFlight = 1 << 10
)

var (
	// ErrShuttingDown refuses or ends a request.
	ErrShuttingDown = status.Error(codes.Unavailable, "the gateway is shutting down; send the request again")

	errTooManyRequests = status.Errorf(codes.ResourceExhausted, "the gateway has %d requests in flight; retry later", maxInFlight)
	errKeyNeedsPlace   = errors.New("a request of the same key needed its place")
)

// Controller counts the requests in flight. It is safe for concurrent use.
type Controller struct {
	memory *budget.Budget

	mu       sync.Mutex
	draining bool
	inFlight int
	// byTenant has only the tenants with a request in flight.
	byTenant map[string]int
}

// NewController takes the size of the budget for bodies and replies, in bytes.
func NewController(memory int64) *Controller {
	return &Controller{memory: budget.New(memory, memory/16), byTenant: map[string]int{}}
}

// Admit lets a request in, unless a limit refuses it. It never waits. The caller closes the permit.
func (c *Controller) Admit(account *keys.Account) (*Permit, error) {
	return c.admit(account, 1, func(*Permit) (func(), error) { return account.Enter() })
}

// AdmitAhead is Admit for a prefill ahead, which counts as so many requests of its key. Its permit is withdrawn if a real request of
// the key needs its place.
func (c *Controller) AdmitAhead(account *keys.Account, requests int) (*Permit, error) {
	return c.admit(account, requests, func(p *Permit) (func(), error) {
		return account.EnterAhead(requests, func() { p.withdraw(errKeyNeedsPlace) })
	})
}

func (c *Controller) admit(account *keys.Account, requests int, enterKey func(*Permit) (leave func(), err error)) (*Permit, error) {
	if err := c.enter(account.Tenant); err != nil {
		return nil, err
	}
	p := &Permit{budget: c.memory, tenant: account.Share}
	p.valid, p.withdraw = context.WithCancelCause(account.Valid)
	leaveKey, err := enterKey(p)
	if err != nil {
		p.withdraw(nil)
		c.leave(account.Tenant)
		account.Usage.Add(keys.Amounts{LimitedRequests: int64(requests)})
		return nil, err
	}
	account.Usage.Add(keys.Amounts{Requests: int64(requests)})
	p.leave = sync.OnceFunc(func() {
		leaveKey()
		c.leave(account.Tenant)
	})
	return p, nil
}

func (c *Controller) enter(tenant string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	limit := maxInFlight
	if c.byTenant[tenant] < fewRequests {
		limit += reservedInFlight
	}
	switch {
	case c.draining:
		return ErrShuttingDown
	case c.inFlight >= limit:
		return errTooManyRequests
	}
	c.inFlight++
	c.byTenant[tenant]++
	return nil
}

func (c *Controller) leave(tenant string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.inFlight--
	c.byTenant[tenant]--
	if c.byTenant[tenant] == 0 {
		delete(c.byTenant, tenant)
	}
}

// Drain makes the controller refuse new requests, and returns how many are still in flight.
func (c *Controller) Drain() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draining = true
	return c.inFlight
}
