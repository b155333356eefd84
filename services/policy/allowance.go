package policy

import (
	"time"
)

// Allowance is a token bucket for a rate limit. It refills evenly, holds at most one minute's worth, and may be overdrawn.
// With a PerMinute of 0 there is no limit.
type Allowance struct {
	PerMinute int
	// used is how far the bucket was from full at the time at.
	used float64
	at   time.Time
}

// Spend takes an amount, or refunds it if the amount is negative.
func (a *Allowance) Spend(now time.Time, amount int) {
	if now.After(a.at) {
		a.used = max(0, a.used-now.Sub(a.at).Minutes()*float64(a.PerMinute))
		a.at = now
	}
	a.used = max(0, a.used+float64(amount))
}

// Wait returns how long it is until one more unit can be spent.
func (a *Allowance) Wait(now time.Time) time.Duration {
	if a.PerMinute == 0 {
		return 0
	}
	a.Spend(now, 0)
	return time.Duration(max(0, a.used+1-float64(a.PerMinute)) / float64(a.PerMinute) * float64(time.Minute))
}
