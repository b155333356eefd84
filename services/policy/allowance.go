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
	// pacedUntil is when the rate will have made up for all that SpendPaced has taken in deep debt.
	pacedUntil time.Time
}

// leastDeepDebt keeps one ordinary answer from being slowed under a very low limit.
const leastDeepDebt = 1000

// SetRate changes PerMinute, and keeps what has been spent. What was spent without a limit is no debt.
func (a *Allowance) SetRate(now time.Time, perMinute int) {
	a.Spend(now, 0)
	if a.PerMinute == 0 {
		a.used = 0
	}
	a.PerMinute = perMinute
}

// SpendPaced takes an amount, and returns how long the spender has to pause. That is 0 until the debt exceeds a minute's worth.
// From there on the pauses hold all spenders together to the rate, so the debt grows no further.
func (a *Allowance) SpendPaced(now time.Time, amount int) time.Duration {
	a.Spend(now, amount)
	debt := a.used - float64(a.PerMinute)
	if a.PerMinute == 0 || debt <= float64(max(a.PerMinute, leastDeepDebt)) {
		return 0
	}
	if a.pacedUntil.Before(now) {
		a.pacedUntil = now
	}
	a.pacedUntil = a.pacedUntil.Add(time.Duration(amount) * time.Minute / time.Duration(a.PerMinute))
	return a.pacedUntil.Sub(now)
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
