package sched

import "time"

// Flow is what the gateway lets a request do.
type Flow struct {
	// Paused is set while the client has yet to read too many of the request's tokens.
	Paused bool
	// MaxRunning is how many of the request's sequences may have a slot, by its key's concurrency. 0 means all.
	MaxRunning int
}

// LagLimit is how much longer a request may have been paused than running before it gives up its slots.
const LagLimit = 3 * time.Second

// lag measures how far a request's client has fallen behind. A client that reads a little now and then still falls behind.
type lag struct {
	paused bool
	// total is as of since, which is when paused last changed.
	total time.Duration
	since time.Time
}

func (l *lag) set(now time.Time, paused bool) {
	l.total = l.at(now)
	// The request has given up its slots for this much, and starts anew.
	if l.total >= LagLimit && !paused {
		l.total = 0
	}
	l.since = now
	l.paused = paused
}

func (l *lag) at(now time.Time) time.Duration {
	if l.paused {
		return l.total + now.Sub(l.since)
	}
	return max(0, l.total-now.Sub(l.since))
}

// selectEligible appends the sequences that may have a slot to a buffer. It also returns the others that have one, and must give it up.
// The sequences are in the order of byAdmission.
func selectEligible[T any](now time.Time, sequences, buffer []*Sequence[T]) (eligible, heldBack []*Sequence[T]) {
	for _, q := range sequences {
		q.group.eligible = 0
	}
	for _, q := range sequences {
		g := q.group
		running := q.slot != NoSlot
		lags := g.lag.paused && (!running || g.lag.at(now) >= LagLimit)
		overLimit := g.maxRunning > 0 && g.eligible >= g.maxRunning
		q.heldBack = !q.pinned && (lags || overLimit)
		switch {
		case !q.heldBack:
			g.eligible++
			buffer = append(buffer, q)
		case running:
			heldBack = append(heldBack, q)
		}
	}
	return buffer, heldBack
}
