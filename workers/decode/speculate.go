package decode

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/meter"
)

const (
	// A draft model's odds are known only by running it. So a small part of the time goes on
	// trying it as if its chance were hopefulChance, wherever it would pay at that.
	probeShare    = 0.01
	maxCredit     = 0.1
	hopefulChance = 0.9
	modelPrior    = 0.6
	// leastRest is how many more tokens an answer is expected to have.
	leastRest = 128
)

// guessing is one sequence's part in speculation.
type guessing struct {
	lookup    *draft.Lookup // nil without speculation
	modelOdds sched.Odds
	// byModel is set while the draft model's tokens are being checked, and modelFailed once that cannot serve it.
	byModel, modelFailed bool
}

// speculator drafts the tokens that a step checks, where that is expected to pay.
type speculator struct {
	target *meter.Engine
	model  *draft.Model // nil without one
	most   int
	log    *slog.Logger
	odds   sched.Odds
	// credit is the seconds left for probing.
	credit float64
	warned bool
}

// guess takes the better of the two sources. If caughtUp is set, it supposes that the draft model is.
func (sp *speculator) guess(s *sequence, width int, hopeful, caughtUp bool) (g sched.Guess, byModel bool) {
	g = sched.Guess{Context: s.Cached, Most: min(s.Wants()-len(s.tokens), sp.most)}
	g.First, g.Next = s.lookup.Chances()
	if sp.model == nil || s.modelFailed || !sp.model.Reserve(s.Slot, s.Wants()) || !caughtUp && sp.model.Behind(s.Slot, len(s.tokens)) {
		return g, false
	}
	chance := s.modelOdds.Chance(sp.odds.Chance(modelPrior))
	if g.First >= chance {
		return g, false
	}
	if hopeful {
		chance = max(chance, hopefulChance)
	}
	g.First, g.Next, g.Cost = chance, chance, cost.StepTime(sp.model.Costs(), width, width*s.Cached)/float64(width)
	return g, true
}

func (sp *speculator) plan(batch []*sequence, hopeful, caughtUp bool) (counts []int, speedup float64) {
	guesses := make([]sched.Guess, len(batch))
	for i, s := range batch {
		guesses[i], s.byModel = sp.guess(s, len(batch), hopeful, caughtUp)
	}
	_, itl := pace(sp.target.Costs(), batch)
	return sched.Drafts(sp.target.Costs(), guesses, int(sp.target.Info().Capacity.GetBatchTokens())-len(batch), itl)
}

// allowed keeps speculation out of the way of first tokens.
func allowed(sequences []*sequence) bool {
	return len(sequences) > 0 && !slices.ContainsFunc(sequences, func(s *sequence) bool { return s.lookup == nil || !s.Streaming() })
}

// draft returns the drafts of each sequence of a step.
func (sp *speculator) draft(ctx context.Context, batch []*sequence) [][]int32 {
	drafts := make([][]int32, len(batch))
	if !allowed(batch) {
		return drafts
	}
	costs, hopeful := sp.target.Costs(), sp.credit > 0
	counts, _ := sp.plan(batch, hopeful, false)
	orders, spent := make([]*draft.Order, len(batch)), 0.0
	for i, s := range batch {
		switch {
		case counts[i] == 0:
		case s.byModel:
			orders[i] = &draft.Order{Slot: s.Slot, Count: counts[i], Tokens: s.tokens}
			spent += float64(counts[i]) * (costs.GetStepDraft() + float64(s.Cached)*costs.GetStepDraftPair())
		default:
			drafts[i] = s.lookup.Draft(s.tokens, counts[i])
		}
	}
	if given := slices.DeleteFunc(slices.Clone(orders), func(o *draft.Order) bool { return o == nil }); len(given) > 0 {
		started := time.Now()
		err := sp.model.Draft(ctx, given)
		for i, o := range orders {
			if o != nil && !sp.failed(ctx, batch[i], err) {
				drafts[i] = o.Drafts
			}
		}
		if hopeful {
			sp.credit -= spent + time.Since(started).Seconds()
		}
	}
	step, _ := pace(costs, batch)
	sp.credit = min(maxCredit, sp.credit+probeShare*step)
	return drafts
}

// settle takes in how many of a sequence's drafts were right.
func (sp *speculator) settle(s *sequence, drafted, accepted int) {
	if !s.byModel || drafted == 0 {
		return
	}
	for i := range min(drafted, accepted+1) {
		s.modelOdds.Observe(i < accepted)
		sp.odds.Observe(i < accepted)
	}
	sp.failed(context.Background(), s, sp.model.Keep(s.Slot, s.Cached))
}

// catchUp has the draft model compute one chunk of a sequence whose remaining tokens are expected to repay all its chunks.
func (sp *speculator) catchUp(ctx context.Context, seated []*sequence) (did bool) {
	if sp.model == nil {
		return false
	}
	batch := slices.DeleteFunc(slices.Clone(seated), func(s *sequence) bool { return !s.canStep() })
	behind := func(s *sequence) bool { return !s.modelFailed && sp.model.Behind(s.Slot, len(s.tokens)) }
	if !allowed(batch) || !slices.ContainsFunc(batch, behind) {
		return false
	}
	step, itl := pace(sp.target.Costs(), batch)
	_, without := sp.plan(batch, false, false)
	for _, hopeful := range []bool{false, true} {
		counts, with := sp.plan(batch, hopeful, true)
		for i, s := range batch {
			rest := min(s.maxTokens-s.generated(), max(leastRest, s.generated()))
			saved := float64(rest) * step / float64(len(batch)) * (1/without - 1/with)
			if hopeful && sp.credit <= 0 || counts[i] == 0 || !s.byModel || !behind(s) || saved <= sp.model.CatchUpTime(s.Slot, len(s.tokens)) {
				continue
			}
			started := time.Now()
			sp.failed(ctx, s, sp.model.CatchUp(ctx, s.Slot, s.tokens, step, itl))
			if hopeful {
				sp.credit -= time.Since(started).Seconds()
			}
			return true
		}
	}
	return false
}

// failed leaves a sequence to lookup alone after an error of the draft model.
func (sp *speculator) failed(ctx context.Context, s *sequence, err error) bool {
	if err == nil {
		return false
	}
	if !sp.warned && ctx.Err() == nil {
		sp.warned = true
		sp.log.Warn("the draft model failed; answers go on without it where it does", "error", err)
	}
	s.modelFailed = true
	sp.forget(s)
	return true
}

func (sp *speculator) forget(s *sequence) {
	if sp.model != nil {
		sp.model.Clear(s.Slot)
	}
}
