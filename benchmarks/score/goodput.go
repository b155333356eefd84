package score

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// Target is the attainment that goodput asks for.
const Target = 0.9

// Goodput is the highest rate at which attainment reaches Target and the server keeps up, and below which it did at every rate that was tried.
type Goodput struct {
	Objective Objective `json:"objective"`
	// Passed and Failed are the nearest rates tried on either side, or 0 if there is none.
	Passed float64 `json:"passed_at"`
	Failed float64 `json:"failed_at"`
	// Rate lies between them, where a straight line through their attainments crosses Target.
	Rate float64 `json:"rate"`
}

// keptUp is the least share of its rate that a run must be served at. Else a short run could pass on a backlog that is still growing.
const keptUp = 0.8

// Pace is the rate at which an open loop was served, from its first arrival to its last answer, over the least that counts as keeping up.
func (r Run) Pace() float64 {
	if r.Rate == 0 || r.Seconds == 0 {
		return math.Inf(1)
	}
	return float64(r.Requests) / r.Seconds / r.Rate / keptUp
}

// GoodputOf judges open-loop runs.
func GoodputOf(runs []Run, o Objective) Goodput {
	g, above := Goodput{Objective: o}, 0.0
	for _, run := range slices.SortedFunc(slices.Values(runs), func(a, b Run) int { return cmp.Compare(a.Rate, b.Rate) }) {
		attained := min(o.Attainment(run.Samples), Target*run.Pace())
		if attained >= Target {
			g.Passed, g.Rate, above = run.Rate, run.Rate, attained
			continue
		}
		g.Failed = run.Rate
		if g.Passed > 0 {
			g.Rate += (g.Failed - g.Passed) * (above - Target) / (above - attained)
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
	// It ends once each failed rate is within Precision of a passed one, or after MaxRuns.
	Precision float64
	MaxRuns   int
}

// How far a search goes from its start.
const farthestDown, farthestUp = 16, 4096

// Next returns the rate that tells most: it doubles or halves until it has both sides, and then bisects.
func (s Search) Next(runs []Run) (rate float64, ok bool) {
	if len(runs) == 0 {
		return s.Start, true
	}
	widest := 1 + s.Precision
	for _, o := range s.Objectives {
		g := GoodputOf(runs, o)
		width, next := g.Failed/g.Passed, math.Sqrt(g.Failed*g.Passed)
		// An open side ranks just above a doubling, and the upper one first, whose runs are shorter.
		switch {
		case g.Failed == 0:
			width, next = 2.2, 2*g.Passed
		case g.Passed == 0:
			width, next = 2.1, g.Failed/2
		}
		if width > widest && next >= s.Start/farthestDown && next <= s.Start*farthestUp {
			widest, rate = width, next
		}
	}
	return rate, rate > 0 && len(runs) < s.MaxRuns
}
