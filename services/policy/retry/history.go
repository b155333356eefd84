package retry

import (
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// maxRefusals and maxAttempts count since the prompt's latest token.
	maxRefusals = 3
	maxAttempts = 64
	// crashesWithoutEvidence times Limits.Migrations is the most crashes that a prompt may be part of.
	crashesWithoutEvidence = 4

	// reconnectWindow is how long a worker whose link failed is tried again, once no other worker is left.
	reconnectWindow = 2 * time.Second
	// ReconnectPause is the time between two tries to reach a worker whose link failed.
	ReconnectPause = 100 * time.Millisecond
)

// Limits are the operator's settings.
type Limits struct {
	// Migrations is how many decode workers may crash under a prompt that is their only request.
	// At 0, no stream is resumed after its first token.
	Migrations int
	// ColdStart is the longest wait for a decode worker that is loading.
	ColdStart time.Duration
}

// MayResume reports whether a prompt that has generated so many tokens may continue on another worker.
func (l Limits) MayResume(generated int) bool { return generated == 0 || l.Migrations > 0 }

// Attempt is one failed try of a prompt on a decode worker.
type Attempt struct {
	Worker  *batonv1.Worker
	Failure Failure
	// Generated counts the prompt's output tokens so far, from all attempts.
	Generated int
	// Crash is set if the worker died or its engine failed.
	Crash *Crash
	// Isolated is set if the prompt ran as a suspect, while no other suspect did.
	Isolated bool
}

// History is the failed attempts of one prompt. The zero value has none.
type History struct {
	// crashes are the attempts in which the prompt may have crashed the worker.
	crashes []Attempt
	// streak starts anew whenever the prompt has made progress, so a long stream may return to a worker that once failed.
	streak streak
}

// streak is the failed attempts with no token between them. Its lists hold incarnations.
type streak struct {
	// lastNewFailure is when the latest worker failed that had not failed before.
	began, lastNewFailure time.Time
	generated             int
	attempts, refusals    int
	// failed has every worker of the streak.
	failed []string
	// excluded are never retried.
	excluded []string
	// disconnected are retried only as a last resort.
	disconnected []string
}

// Add records an attempt that failed at the given time. It reports whether the same worker had already failed since the latest token.
func (h *History) Add(now time.Time, a Attempt) (repeated bool) {
	s := &h.streak
	if s.attempts == 0 || a.Generated != s.generated {
		*s = streak{began: now, generated: a.Generated}
	}
	incarnation := a.Worker.GetIncarnation()
	repeated = slices.Contains(s.failed, incarnation)
	if !repeated {
		s.lastNewFailure = now
	}
	s.failed = append(s.failed, incarnation)
	s.attempts++
	if a.Failure == Refused {
		s.refusals++
	}
	if a.Failure.LinkFailed() {
		s.disconnected = append(s.disconnected, incarnation)
	} else {
		s.excluded = append(s.excluded, incarnation)
	}
	if a.Failure == Disconnected || a.Failure == EngineError {
		h.crashes = append(h.crashes, a)
	}
	return repeated
}

// Excluded returns the incarnations that the next attempt must not use.
func (h *History) Excluded() []string { return slices.Concat(h.streak.excluded, h.streak.disconnected) }

// Crashes returns how many workers the prompt may have crashed.
func (h *History) Crashes() int { return len(h.crashes) }

// Unconfirmed returns the workers that count as crashed only because their calls were cut off.
func (h *History) Unconfirmed() (workers []*batonv1.Worker) {
	for _, crash := range h.crashes {
		if crash.Failure == Disconnected {
			workers = append(workers, crash.Worker)
		}
	}
	return workers
}

// Survived records that an unconfirmed worker still answers, so only its link failed and it does not count against the prompt.
func (h *History) Survived(w *batonv1.Worker) {
	h.crashes = slices.DeleteFunc(h.crashes, func(crash Attempt) bool {
		return crash.Failure == Disconnected && crash.Worker.GetIncarnation() == w.GetIncarnation()
	})
}

// Decision is what follows a failed attempt.
type Decision int

const (
	// Retry routes the prompt again, without the [History.Excluded] workers.
	Retry Decision = iota
	// Fail ends the prompt with the error of its last attempt.
	Fail
	// Probe asks for a health probe of the [History.Unconfirmed] workers. Unless enough of them survived, it means Quarantine.
	Probe
	// Quarantine ends the prompt to protect the fleet, since the prompt may be what crashes the workers.
	Quarantine
)

// Decide says what follows the attempt that was added last.
func (h *History) Decide(limits Limits) Decision {
	s := h.streak
	if s.attempts >= maxAttempts || s.refusals >= maxRefusals || !limits.MayResume(s.generated) {
		return Fail
	}
	// A request that crashes workers at random, and always among others, is never set apart. This bounds what it can do.
	tooMany := len(h.crashes) > crashesWithoutEvidence*max(1, limits.Migrations)
	switch {
	case !h.isSetApart(limits) && !tooMany:
		return Retry
	case len(h.Unconfirmed()) > 0:
		return Probe
	default:
		return Quarantine
	}
}

// IsSuspect reports whether two workers have crashed under the prompt since its latest token.
// Its next attempt must then be isolated from those of other suspects.
func (h *History) IsSuspect() bool {
	n := len(h.crashes)
	return n >= 2 && h.crashes[n-2].Generated == h.streak.generated
}

// isSetApart reports whether the crashes point to this prompt and to no other request.
func (h *History) isSetApart(limits Limits) bool {
	if h.IsSuspect() {
		// One isolated crash is not enough, since a fleet that has just lost two workers may well lose a third.
		latest := h.crashes[len(h.crashes)-2:]
		if latest[0].Isolated && latest[1].Isolated || !slices.ContainsFunc(latest, hadNeighbours) {
			return true
		}
	}
	// A long stream meets many crashes by chance, so of those with tokens between them only the ones without neighbours count.
	alone := slices.DeleteFunc(slices.Clone(h.crashes), hadNeighbours)
	return len(alone) > max(1, limits.Migrations)
}

// Wait is how a prompt waits before it is routed again. The zero value means that the prompt fails instead.
type Wait struct {
	// ForLoad is the longest wait for the decode worker that is loading.
	ForLoad time.Duration
	// Pause is a fixed wait, which lets a failed link come back.
	Pause time.Duration
}

// NoWorker records that the router found no worker for a retry, and returns how to wait for one. loading says whether a decode
// worker of the model is on its way. From here on, the workers whose links failed may be tried again.
func (h *History) NoWorker(now time.Time, loading bool, limits Limits) Wait {
	s := &h.streak
	if s.attempts == 0 {
		return Wait{}
	}
	mayReconnect := len(s.disconnected) > 0
	s.disconnected = nil
	s.attempts++
	waited := now.Sub(s.began)
	switch {
	case s.attempts >= maxAttempts:
		return Wait{}
	case loading && waited < limits.ColdStart:
		return Wait{ForLoad: limits.ColdStart - waited}
	case mayReconnect && now.Sub(s.lastNewFailure) < reconnectWindow:
		return Wait{Pause: ReconnectPause}
	default:
		return Wait{}
	}
}
