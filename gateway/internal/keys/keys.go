// Package keys has the gateway's API keys, and enforces each key's rate and concurrency limits.
package keys

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/baton/baton/services/policy"
)

// Limits hold for one key on one gateway. Zero is no limit.
type Limits struct {
	RequestsPerMinute, TokensPerMinute, Concurrency int
}

// Key is a secret that clients send as a bearer token.
type Key struct {
	Secret string
	// Keys of one Tenant share cached prefixes. Without one, a key is a tenant of its own.
	Tenant string
	// Class, if set, is the default class of the key's requests, and the most urgent class that they can ask for.
	Class policy.Class
	// Operator lets the key see every tenant's requests.
	Operator bool
	Limits
}

// tenant returns a name of fixed length that is the same on every gateway, and does not reveal the secret.
func (k Key) tenant() string {
	name := "baton key " + k.Secret
	if k.Tenant != "" {
		name = "baton tenant " + k.Tenant
	}
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(name)))
}

// Ring is the gateway's keys.
type Ring struct {
	digests  [][sha256.Size]byte
	accounts []*Account
	// anyone is the account of every request on a gateway without keys. It is nil if there are keys.
	anyone *Account
}

// NewRing returns a ring that, without keys, lets everyone in on one account with the open limits.
func NewRing(keys []Key, open Limits) *Ring {
	r := new(Ring)
	for _, key := range keys {
		account := newAccount(key.Limits)
		account.Tenant = key.tenant()
		account.Class = key.Class
		account.Operator = key.Operator
		r.digests = append(r.digests, sha256.Sum256([]byte(key.Secret)))
		r.accounts = append(r.accounts, account)
	}
	if len(keys) == 0 {
		r.anyone = newAccount(open)
		r.anyone.Operator = true
	}
	return r
}

// Find returns the account of an Authorization header, or nil.
// It compares the digests of all keys in constant time, so its duration reveals nothing about any key.
func (r *Ring) Find(authorization string) *Account {
	scheme, secret, _ := strings.Cut(authorization, " ")
	given := sha256.Sum256([]byte(strings.TrimSpace(secret)))
	found := -1
	for i, digest := range r.digests {
		found = subtle.ConstantTimeSelect(subtle.ConstantTimeCompare(digest[:], given[:]), i, found)
	}
	if found < 0 || !strings.EqualFold(scheme, "Bearer") {
		return r.anyone
	}
	return r.accounts[found]
}

// Account is what one key has used. It is safe for concurrent use.
type Account struct {
	// Tenant is a digest, or empty where there are no keys.
	Tenant      string
	Class       policy.Class
	Operator    bool
	concurrency int

	mu               sync.Mutex
	requests, tokens policy.Allowance
	running          int
	// ahead has, for each prefill ahead that is running, the function that drops it.
	ahead map[*func()]struct{}
}

func newAccount(l Limits) *Account {
	return &Account{
		concurrency: l.Concurrency,
		ahead:       map[*func()]struct{}{},
		requests:    policy.Allowance{PerMinute: l.RequestsPerMinute},
		tokens:      policy.Allowance{PerMinute: l.TokensPerMinute},
	}
}

// LimitError says which limit refused a request, and how long to wait before a retry.
type LimitError struct {
	limit string
	Wait  time.Duration
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("the key has reached its limit of %s; retry in %s", e.limit, (e.Wait + time.Second - 1).Truncate(time.Second))
}

func exhausted(a *policy.Allowance, unit string) error {
	if wait := a.Wait(time.Now()); wait > 0 {
		return &LimitError{fmt.Sprintf("%d %s a minute", a.PerMinute, unit), wait}
	}
	return nil
}

// Enter admits a request within the key's limits, and counts it as running until Leave. A refused request counts for nothing.
// If a prefill ahead has the last of the key's places, it is dropped.
func (a *Account) Enter() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.admit(a.running, 1); err != nil {
		return err
	}
	a.running++
	for drop := range a.ahead {
		if a.concurrency == 0 || a.running+len(a.ahead) <= a.concurrency {
			break
		}
		delete(a.ahead, drop)
		(*drop)()
	}
	return nil
}

// EnterAhead is Enter for a prefill ahead, which counts as so many requests. drop is called if a real request needs its place,
// and must not block.
func (a *Account) EnterAhead(requests int, drop func()) (leave func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.admit(a.running+len(a.ahead), requests); err != nil {
		return nil, err
	}
	a.ahead[&drop] = struct{}{}
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.ahead, &drop)
	}, nil
}

// admit spends requests, unless a limit has been reached. The caller holds the lock.
func (a *Account) admit(running, requests int) error {
	if err := exhausted(&a.tokens, "tokens"); err != nil {
		return err
	}
	if err := exhausted(&a.requests, "requests"); err != nil {
		return err
	}
	if a.concurrency > 0 && running >= a.concurrency {
		return &LimitError{fmt.Sprintf("%d requests at once", a.concurrency), time.Second}
	}
	a.requests.Spend(time.Now(), requests)
	return nil
}

// Leave ends a request that Enter admitted.
func (a *Account) Leave() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.running--
}

// Reserve spends a prompt's tokens, unless other requests have used up the allowance since Enter.
func (a *Account) Reserve(tokens int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	err := exhausted(&a.tokens, "tokens")
	if err == nil {
		a.tokens.Spend(time.Now(), tokens)
	}
	return err
}

// CanSpare reports whether half of the key's tokens a minute would be left after so many more.
func (a *Account) CanSpare(tokens int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	after := a.tokens
	after.Spend(time.Now(), tokens+after.PerMinute/2)
	return after.Wait(time.Now()) == 0
}

// Spend counts tokens, or refunds them if the count is negative. It never cuts an answer off: later requests wait instead.
func (a *Account) Spend(tokens int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.tokens.Spend(time.Now(), tokens)
}
