package plan

import (
	"math"
	"sync"
)

// Rates are searched in whole levels: level 0 is the planned rate, and each level is levelRatio times the one below it.
// So all searches try the same rates, and can share their simulations.
const (
	levelRatio        = 1.02
	levelsPerDoubling = 35
	// leastGain lies between one level and two. A gain of one level is within the search's precision.
	leastGain = 1.03
	// A goodput is searched for within twelve doublings of the planned rate.
	maxLevel = 12 * levelsPerDoubling
)

// levelsOf returns how many levels come nearest to a ratio of two rates.
func levelsOf(ratio float64) int { return int(math.Round(math.Log(ratio) / math.Log(levelRatio))) }

// levelSearch is where a search for the highest passing level begins, how far it first strides from there, and its bounds.
type levelSearch struct{ start, stride, lowest, highest int }

// ratesFrom searches all rates from a rough guess, and ratesNear from a good one.
func ratesFrom(start int) levelSearch { return levelSearch{start, 8, -maxLevel, maxLevel} }
func ratesNear(start int) levelSearch { return levelSearch{start, 1, -maxLevel, maxLevel} }

// ratesAbove asks whether a level can be beaten. If it cannot, the search takes one round, and gives that level.
func ratesAbove(level int) levelSearch { return levelSearch{level + 1, 2, level + 1, maxLevel} }

// highestPassing returns the highest level at which any candidate passes, and the first candidate that passes there.
// If none passes at any level, the level is below s.lowest. It assumes that a candidate which fails also fails at every higher level,
// so each level that some candidate passes eliminates the others.
func highestPassing[T any](s levelSearch, candidates []T, passes func(candidate T, level int) bool) (best T, level int) {
	passing, failing := s.lowest-1, s.highest+1
	level = min(max(s.start, s.lowest), s.highest)
	for stride := s.stride; failing-passing > 1; stride = min(2*stride, levelsPerDoubling) {
		survivors := filterAll(candidates, func(candidate T) bool { return passes(candidate, level) })
		if len(survivors) > 0 {
			candidates = survivors
			passing = level
		} else {
			failing = level
		}
		// The search strides away from its start until the outcome changes, and then bisects.
		switch {
		case failing > s.highest:
			level = min(s.highest, passing+stride)
		case passing < s.lowest:
			level = max(s.lowest, failing-stride)
		default:
			level = passing + (failing-passing)/2
		}
	}
	return candidates[0], passing
}

// mapAll calls a function for all items at once. The evaluator bounds how many simulations then run.
func mapAll[T, R any](items []T, f func(T) R) []R {
	results := make([]R, len(items))
	var calls sync.WaitGroup
	for i, item := range items {
		calls.Go(func() { results[i] = f(item) })
	}
	calls.Wait()
	return results
}

func filterAll[T any](items []T, keep func(T) bool) (kept []T) {
	for i, keeps := range mapAll(items, keep) {
		if keeps {
			kept = append(kept, items[i])
		}
	}
	return kept
}
