package sched

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

const (
	// MaxDrafts is the most tokens guessed ahead for one sequence.
	MaxDrafts = 16
	// draftMargin is how much better than the step's present rate a draft must be, since its gain is only expected.
	draftMargin = 1.15
	// oddsMemory is about how many guesses Odds remember.
	oddsMemory = 24
)

// Odds is how often recent guesses were right. The zero value expects little.
type Odds struct{ right, all float64 }

// Observe takes in one guess.
func (o *Odds) Observe(right bool) {
	const kept = 1 - 1.0/oddsMemory
	o.right, o.all = o.right*kept, o.all*kept+1
	if right {
		o.right++
	}
}

// Chance returns the chance of the next guess, which starts out at prior.
func (o Odds) Chance(prior float64) float64 {
	const priorWeight = 2
	return (o.right + priorWeight*prior) / (o.all + priorWeight)
}

// Guess is what one sequence of a step could draft.
type Guess struct {
	Context, Most int
	// First is the chance of its first draft, and Next of each later one if those before it are right.
	First, Next float64
	// Cost is the time to make one draft.
	Cost float64
}

// Drafts returns how many tokens each sequence of a step drafts, and the tokens each second that this is expected to
// give over a plain step's. It adds the most promising draft for as long as that raises the rate, within room
// tokens and the ITL objective. A step that misses the objective anyway may take twice as long.
func Drafts(c *batonv1.Costs, guesses []Guess, room int, itl float64) (counts []int, speedup float64) {
	counts = make([]int, len(guesses))
	context, gains := 0, make([]float64, len(guesses))
	for i, g := range guesses {
		context, gains[i] = context+g.Context, g.First
	}
	plain := cost.StepTime(c, len(guesses), context)
	if plain <= 0 {
		return counts, 1
	}
	limit := headroom * itl
	if itl < plain {
		limit = 2 * plain
	}
	tokens, seconds := float64(len(guesses)), plain
	for range room {
		best, bestCost := -1, 0.0
		for i, g := range guesses {
			// Sampling a draft takes a little time even where the engine's was too small to measure.
			cost := max(plain/200, g.Cost+c.GetSampleSequence()+c.GetStepDraft()+float64(g.Context)*c.GetStepDraftPair())
			pays := gains[i]*seconds > draftMargin*tokens*cost && (itl <= 0 || seconds+cost <= limit)
			if pays && counts[i] < g.Most && (best < 0 || gains[i]*bestCost > gains[best]*cost) {
				best, bestCost = i, cost
			}
		}
		if best < 0 {
			break
		}
		tokens, seconds = tokens+gains[best], seconds+bestCost
		counts[best]++
		gains[best] *= guesses[best].Next
	}
	return counts, tokens / seconds / (float64(len(guesses)) / plain)
}
