package retry

import (
	"maps"
	"time"
)

// A worker that crashes takes all its requests with it, and two workers often die together for a reason that no request has caused.
// So a request is blamed only if something sets it apart from the other requests of the same crashes. History.Decide has the rules.

const (
	// sameCrash is for how long further failures on a worker count as part of its crash. A stream whose client lags learns of it late.
	sameCrash = 2 * time.Minute
	// quietTime is how long no worker must have crashed before a suspect runs, so that a series of deaths is over first.
	quietTime = 250 * time.Millisecond
	// MaxQuietWaits bounds how often a suspect waits for that.
	MaxQuietWaits = 8
)

// Crash is one failure of a worker, with the requests that it ended.
type Crash struct {
	began    time.Time
	requests map[uint64]bool
	// hitOthers is set if the worker also had requests that are not among those.
	hitOthers bool
}

// CrashLog has the crashes to which requests may still be added. The zero value has none.
type CrashLog struct {
	byIncarnation map[string]*Crash
	latest        time.Time
}

// Add notes that a worker failed under a request, and returns the crash that this is part of.
func (l *CrashLog) Add(now time.Time, incarnation string, request uint64, hitOthers bool) *Crash {
	maps.DeleteFunc(l.byIncarnation, func(_ string, c *Crash) bool { return now.Sub(c.began) > sameCrash })
	if l.byIncarnation == nil {
		l.byIncarnation = map[string]*Crash{}
	}
	crash := l.byIncarnation[incarnation]
	if crash == nil {
		crash = &Crash{began: now, requests: map[uint64]bool{}}
		l.byIncarnation[incarnation] = crash
		l.latest = now
	}
	crash.requests[request] = true
	crash.hitOthers = crash.hitOthers || hitOthers
	return crash
}

// UntilQuiet returns how long a suspect has yet to wait.
func (l *CrashLog) UntilQuiet(now time.Time) time.Duration {
	if l.latest.IsZero() {
		return 0
	}
	return quietTime - now.Sub(l.latest)
}

// hadNeighbours reports whether the attempt's crash ended any other request.
func hadNeighbours(a Attempt) bool {
	return a.Crash != nil && (a.Crash.hitOthers || len(a.Crash.requests) > 1)
}
