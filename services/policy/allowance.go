package policy

import (
	"time"
)

// Allowance is so much of something for each minute. It refills evenly, holds one minute's
// worth at most, and may be overdrawn. With PerMinute of 0 there is no limit.
type Allowance struct {
	PerMinute int
	used      float64
	at        time.Time
}

// Spend takes an amount, or gives it back if that is negative.
func (a *Allowance) Spend(now time.Time, amount int) {
	if now.After(a.at) {
		a.used, a.at = max(0, a.used-now.Sub(a.at).Minutes()*float64(a.PerMinute)), now
	}
	a.used = max(0, a.used+float64(amount))
}

// Wait returns how long it is until one more can be spent.
func (a *Allowance) Wait(now time.Time) time.Duration {
	if a.PerMinute == 0 {
		return 0
	}
	a.Spend(now, 0)
	return time.Duration(max(0, a.used+1-float64(a.PerMinute)) / float64(a.PerMinute) * float64(time.Minute))
}
