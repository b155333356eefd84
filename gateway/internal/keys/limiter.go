package keys

import (
	"fmt"
	"sync"
	"time"

	"github.com/baton/baton/services/policy"
)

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

// limiter holds one key to its limits. It is safe for concurrent use.
type limiter struct {
	mu               sync.Mutex
	concurrency      int
	requests, tokens policy.Allowance
	running          int
	// ahead has, for each prefill ahead that is running, the function that drops it.
	ahead map[*func()]struct{}
}

func (l *limiter) setLimits(limits Limits) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.concurrency = limits.Concurrency
	l.requests.SetRate(time.Now(), limits.RequestsPerMinute)
	l.tokens.SetRate(time.Now(), limits.TokensPerMinute)
}

// Enter admits a request within the key's limits, and counts it as running until leave is called. A refused request counts for nothing.
// If a prefill ahead has the last of the key's places, it is dropped.
func (l *limiter) Enter() (leave func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.admit(l.running, 1); err != nil {
		return nil, err
	}
	l.running++
	for drop := range l.ahead {
		if l.concurrency == 0 || l.running+len(l.ahead) <= l.concurrency {
			break
		}
		delete(l.ahead, drop)
		(*drop)()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.running--
	}, nil
}

// EnterAhead is Enter for a prefill ahead, which counts as so many requests. drop is called if a real request needs its place,
// and must not block.
func (l *limiter) EnterAhead(requests int, drop func()) (leave func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.admit(l.running+len(l.ahead), requests); err != nil {
		return nil, err
	}
	if l.ahead == nil {
		l.ahead = map[*func()]struct{}{}
	}
	l.ahead[&drop] = struct{}{}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.ahead, &drop)
	}, nil
}

// admit spends requests, unless a limit has been reached. The caller holds the lock.
func (l *limiter) admit(running, requests int) error {
	if err := exhausted(&l.tokens, "tokens"); err != nil {
		return err
	}
	if err := exhausted(&l.requests, "requests"); err != nil {
		return err
	}
	if l.concurrency > 0 && running >= l.concurrency {
		return &LimitError{fmt.Sprintf("%d requests at once", l.concurrency), time.Second}
	}
	l.requests.Spend(time.Now(), requests)
	return nil
}

// Reserve spends a prompt's tokens, unless other requests have used up the allowance since Enter.
func (l *limiter) Reserve(tokens int) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := exhausted(&l.tokens, "tokens")
	if err == nil {
		l.tokens.Spend(time.Now(), tokens)
	}
	return err
}

// CanSpare reports whether half of the key's tokens a minute would be left after so many more.
func (l *limiter) CanSpare(tokens int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	after := l.tokens
	after.Spend(time.Now(), tokens+after.PerMinute/2)
	return after.Wait(time.Now()) == 0
}

// Spend counts tokens, or refunds them if the count is negative.
func (l *limiter) Spend(tokens int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tokens.Spend(time.Now(), tokens)
}

// SpendOutput counts generated tokens, and returns how long their stream has to pause. That is 0 unless the key is deep in debt.
func (l *limiter) SpendOutput(tokens int) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	// This runs for every token, so a key without a limit does not read the clock.
	if l.tokens.PerMinute == 0 {
		return 0
	}
	return l.tokens.SpendPaced(time.Now(), tokens)
}
