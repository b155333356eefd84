package score

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// Target is the attainment that a rate must reach to count as goodput.
const Target = 0.9

// Goodput is the highest rate at which a server passes, and passed at every lower rate that was tried.
// To pass, it must reach the Target attainment and keep up with the arrivals.
type Goodput struct {
	Objective Objective `json:"objective"`
	// Passed and Failed are the nearest rates that were tried below and above the goodput. Each is 0 if there is none.
	Passed float64 `json:"passed_at"`
	Failed float64 `json:"failed_at"`
	// Rate is interpolated between Passed and Failed: it is where a straight line through their attainments crosses Target.
	Rate float64 `json:"rate"`
}

// GoodputOf finds the goodput from open-loop runs at several rates.
func GoodputOf(runs []Run, o Objective) Goodput {
	g := Goodput{Objective: o}
	var attainedAtPassed float64
	for _, run := range slices.SortedFunc(slices.Values(runs), func(a, b Run) int { return cmp.Compare(a.Rate, b.Rate) }) {
		// The pace is scaled so that it falls below Target exactly when the server does not keep up.
		attained := min(o.Attainment(run.Samples), Target*run.Pace())
		if attained >= Target {
			g.Passed = run.Rate
			g.Rate = run.Rate
			attainedAtPassed = attained
			continue
		}
		g.Failed = run.Rate
		if g.Passed > 0 {
			g.Rate += (g.Failed - g.Passed) * (attainedAtPassed - Target) / (attainedAtPassed - attained)
		}
		break
	}
	return g
}

func (g Goodput) String() string {
	switch {
	case g.Passed == 0:
		return fmt.Sprintf("below %.3g", g.Failed)
	case g.Failed == 0:
		return fmt.Sprintf("at least %.3g", g.Passed)
	default:
		return fmt.Sprintf("%.3g (%.3g passed, %.3g failed)", g.Rate, g.Passed, g.Failed)
	}
}

// Search finds the goodput for several objectives from one series of runs.
type Search struct {
	Objectives []Objective
	Start      float64
	// The search ends after MaxRuns, or once each objective's Failed rate exceeds its Passed rate by no more than the share Precision.
	Precision float64
	MaxRuns   int
}

// A search tries rates from Start / maxFactorDown to Start * maxFactorUp.
const maxFactorDown, maxFactorUp = 16, 4096

// Next returns the next rate to try, for the objective whose goodput is least certain.
// It doubles or halves the rate until one run has passed and one has failed, and then bisects.
func (s Search) Next(runs []Run) (rate float64, ok bool) {
	// An objective's uncertainty is Failed / Passed, which is 2 after a doubling. An objective that lacks one of the two
	// ranks just above that. One that lacks Failed comes first, because runs at high rates are shorter.
	const withoutFailed, withoutPassed = 2.2, 2.1
	if len(runs) == 0 {
		return s.Start, true
	}
	greatest := 1 + s.Precision
	for _, o := range s.Objectives {
		g := GoodputOf(runs, o)
		var uncertainty, next float64
		switch {
		case g.Failed == 0:
			uncertainty = withoutFailed
			next = 2 * g.Passed
		case g.Passed == 0:
			uncertainty = withoutPassed
			next = g.Failed / 2
		default:
			uncertainty = g.Failed / g.Passed
			next = math.Sqrt(g.Failed * g.Passed)
		}
		if uncertainty > greatest && next >= s.Start/maxFactorDown && next <= s.Start*maxFactorUp {
			greatest = uncertainty
			rate = next
		}
	}
	return rate, rate > 0 && len(runs) < s.MaxRuns
}
