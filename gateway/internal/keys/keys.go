// Package keys has the gateway's API keys. It enforces each key's rate and concurrency limits (limiter.go), lets the key's answers
// take turns within its concurrency (turns.go), and counts what the key has used (usage.go).
package keys

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// ErrRevoked ends the requests of a key that the gateway no longer has.
var ErrRevoked = errors.New("the API key was revoked")

// Limits hold for one key on one gateway. Zero is no limit.
type Limits struct {
	RequestsPerMinute, TokensPerMinute, Concurrency int
}

// Key is a secret that clients send as a bearer token.
type Key struct {
	Secret string
	// Keys of one Tenant share cached prefixes, and one share of a busy worker. Without one, a key is a tenant of its own.
	Tenant string
	// Class, if set, is the default class of the key's requests, and the most urgent class that they can ask for.
	Class policy.Class
	// Operator lets the key see every tenant's requests.
	Operator bool
	Limits
	// Name stands for the key in metrics, logs and traces. Keys of one name are counted together.
	Name string
	// Weight is the size of the tenant's share. A tenant has the largest weight among its keys, or 1 if none has one.
	Weight float64
}

// tenant returns a digest that is the same on every gateway, and does not reveal the secret.
func (k Key) tenant() [sha256.Size]byte {
	name := "baton key " + k.Secret
	if k.Tenant != "" {
		name = "baton tenant " + k.Tenant
	}
	return sha256.Sum256([]byte(name))
}

// label returns the key's name as others may see it. A key without a name gets one that its holder can work out.
func (k Key) label() string {
	// A very short secret is part of many names by chance.
	const shortSecret = 8
	revealsSecret := k.Name == k.Secret || len(k.Secret) >= shortSecret && strings.Contains(k.Name, k.Secret)
	if k.Name == "" || revealsSecret {
		return fmt.Sprintf("key-%.4x", sha256.Sum256([]byte(k.Secret)))
	}
	return fmt.Sprintf("%.64s", strings.ToValidUTF8(k.Name, "?"))
}

// Account is one key as the gateway had it when a request arrived. It is safe for concurrent use.
type Account struct {
	Name string
	// Tenant is a digest, or empty where there are no keys. Share is the same tenant as workers' schedulers know it.
	Tenant   string
	Share    *batonv1.Tenant
	Class    policy.Class
	Operator bool
	Usage    *Usage
	// keyState outlasts a reload, so that a reload neither refills an allowance nor forgets a running request.
	*keyState
}

type keyState struct {
	limiter
	turns turns
	// Valid is done once the key has been revoked.
	Valid  context.Context
	revoke context.CancelCauseFunc
}

func newKeyState() *keyState {
	s := new(keyState)
	s.Valid, s.revoke = context.WithCancelCause(context.Background())
	return s
}

func (s *keyState) setLimits(l Limits) {
	s.limiter.setLimits(l)
	s.turns.setLimit(l.Concurrency)
}

// AwaitTurn waits until one of a prompt's choices may run within the key's concurrency. The caller ends the turn.
func (s *keyState) AwaitTurn(ctx context.Context) (*Turn, error) { return s.turns.await(ctx) }

// Ring is the gateway's keys. It is safe for concurrent use.
type Ring struct {
	// anyone is the account of every request on a gateway without keys. It is nil if there are keys.
	anyone *Account
	keys   atomic.Pointer[keySet]
	usage  usageTable
	// replacing lets one Replace run at a time.
	replacing sync.Mutex
}

// keySet never changes.
type keySet struct {
	digests  [][sha256.Size]byte
	accounts []*Account
}

// NewRing returns a ring that, without keys, lets everyone in on one account with the open limits.
func NewRing(keys []Key, open Limits) *Ring {
	r := new(Ring)
	r.keys.Store(new(keySet))
	if len(keys) > 0 {
		r.Replace(keys)
		return r
	}
	const name = "anonymous"
	r.anyone = &Account{Name: name, Operator: true, Usage: r.usage.open([]string{name})[0], keyState: newKeyState()}
	r.anyone.setLimits(open)
	return r
}

// IsOpen reports whether the ring was made without keys.
func (r *Ring) IsOpen() bool { return r.anyone != nil }

// Replace gives the ring other keys, and returns how many are new and how many it has revoked.
func (r *Ring) Replace(keys []Key) (added, revoked int) {
	r.replacing.Lock()
	defer r.replacing.Unlock()
	before := r.keys.Load()
	former := map[[sha256.Size]byte]*keyState{}
	for i, digest := range before.digests {
		former[digest] = before.accounts[i].keyState
	}
	weights := map[[sha256.Size]byte]float64{}
	names := make([]string, len(keys))
	for i, key := range keys {
		weights[key.tenant()] = max(weights[key.tenant()], key.Weight)
		names[i] = key.label()
	}
	usage := r.usage.open(names)

	next := new(keySet)
	for i, key := range keys {
		digest := sha256.Sum256([]byte(key.Secret))
		state := former[digest]
		delete(former, digest)
		if state == nil {
			state = newKeyState()
			added++
		}
		state.setLimits(key.Limits)
		tenant := key.tenant()
		next.digests = append(next.digests, digest)
		next.accounts = append(next.accounts, &Account{
			Name:     names[i],
			Tenant:   fmt.Sprintf("%.16x", tenant),
			Share:    &batonv1.Tenant{Id: binary.BigEndian.Uint64(tenant[:]), Weight: float32(cmp.Or(weights[tenant], 1))},
			Class:    key.Class,
			Operator: key.Operator,
			Usage:    usage[i],
			keyState: state,
		})
	}
	r.keys.Store(next)
	for _, state := range former {
		state.revoke(ErrRevoked)
	}
	return added, len(former)
}

// Find returns the account of an Authorization header, or nil.
// It compares the digests of all keys in constant time, so its duration reveals nothing about any key.
func (r *Ring) Find(authorization string) *Account {
	keys := r.keys.Load()
	scheme, secret, _ := strings.Cut(authorization, " ")
	given := sha256.Sum256([]byte(strings.TrimSpace(secret)))
	found := -1
	for i, digest := range keys.digests {
		found = subtle.ConstantTimeSelect(subtle.ConstantTimeCompare(digest[:], given[:]), i, found)
	}
	if found < 0 || !strings.EqualFold(scheme, "Bearer") {
		return r.anyone
	}
	return keys.accounts[found]
}

// Usage returns what the keys have used so far, sorted by name.
func (r *Ring) Usage() []*batonv1.KeyUsage { return r.usage.snapshot() }
