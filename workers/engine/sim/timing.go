package sim

import (
	"context"
	"time"

	"github.com/baton/baton/workers/engine"
)

// times are in seconds, and rates in bytes a second. A rate of 0 takes no time.
type times struct {
	call, token, pair, contextToken float64
	importRate, exportRate          float64
}

// compute has the weights read once for a batch and a context once for its span,
// so a few drafted tokens add little to a step.
func (t times) compute(spans []engine.Span) float64 {
	seconds := t.call
	for _, span := range spans {
		held, added := float64(span.Start), float64(len(span.Tokens))
		seconds += t.token*added + t.pair*added*(held+(added-1)/2) + t.contextToken*held
	}
	return seconds
}

func moving(bytes, rate float64) float64 {
	if rate == 0 {
		return 0
	}
	return bytes / rate
}

const (
	// mostLate bounds what later calls make up for, so that a stall is not followed by a burst.
	mostLate = 5 * time.Millisecond
	// longestWait keeps an absurd product of a profile's numbers from overflowing.
	longestWait = 24 * time.Hour
)

// pacer waits out modelled times. A timer may fire a millisecond late, which
// is longer than many a step, so the next waits are shorter by as much.
type pacer struct {
	speed float64
	late  time.Duration
}

// wait returns when a call that began then has taken so many of the profile's seconds.
func (p *pacer) wait(ctx context.Context, began time.Time, seconds float64) error {
	due := began.Add(time.Duration(min(seconds/p.speed, longestWait.Seconds())*float64(time.Second)) - p.late)
	if rest := time.Until(due); rest > 0 {
		timer := time.NewTimer(rest)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	p.late = min(time.Since(due), mostLate)
	return nil
}
