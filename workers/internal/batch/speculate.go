package batch

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/meter"
)

// drafting is one choice's state in speculative decoding.
type drafting struct {
	// lookup is nil if the worker does not speculate.
	lookup    *draft.Lookup
	modelRate sched.AcceptanceRate
	// byModel is set if the drafts of the step under way are the draft model's.
	byModel bool
	// modelFailed leaves the choice to prompt lookup alone.
	modelFailed bool
}

// speculator makes the draft tokens that sched.Speculator plans.
type speculator struct {
	policy sched.Speculator
	target *meter.Engine
	// model is nil without a draft model.
	model     *draft.Model
	maxDrafts int
	log       *slog.Logger
	warned    bool
}

func newSpeculator(target *meter.Engine, model *draft.Model, log *slog.Logger) *speculator {
	return &speculator{target: target, model: model, maxDrafts: cmp.Or(target.Info().MaxDrafts, sched.MaxDrafts), log: log}
}

// canSpeculate is false for a step that gives any choice its first token, so that drafts never add to a TTFT.
func canSpeculate(batch []*choice) bool {
	return !slices.ContainsFunc(batch, func(c *choice) bool { return c.drafting.lookup == nil || c.generated == 0 })
}

// describe returns the step as the policy sees it. It also reserves each choice's KV space in the draft model.
func (s *speculator) describe(batch []*choice) sched.DraftStep {
	step := sched.DraftStep{
		Costs:       s.target.Costs(),
		BatchTokens: int(s.target.Info().Capacity.GetBatchTokens()),
		Streams:     make([]sched.Stream, len(batch)),
	}
	if s.model != nil {
		step.ModelCosts = s.model.Costs()
	}
	for i, c := range batch {
		step.ITL = sched.Tighter(step.ITL, c.request.session.Start.GetUrgency().GetItl().AsDuration().Seconds())
		stream := sched.Stream{
			Context:   c.kv.Length,
			Generated: c.generated,
			MaxTokens: c.entry.MaxTokens,
			MaxDrafts: min(c.reservation()-len(c.tokens), s.maxDrafts),
			ModelRate: c.drafting.modelRate,
		}
		stream.LookupFirst, stream.LookupNext = c.drafting.lookup.AcceptanceRates()
		switch {
		case !s.reserve(c):
			stream.Model = sched.ModelUnavailable
		case s.model.IsBehind(c.kv.Slot, len(c.tokens)):
			stream.Model = sched.ModelBehind
			stream.CatchUpTime = s.model.CatchUpTime(c.kv.Slot, len(c.tokens))
		default:
			stream.Model = sched.ModelReady
		}
		step.Streams[i] = stream
	}
	return step
}

func (s *speculator) reserve(c *choice) bool {
	return s.model != nil && !c.drafting.modelFailed && s.model.Reserve(c.kv.Slot, c.reservation())
}

// draft returns the draft tokens for each choice of a step.
func (s *speculator) draft(ctx context.Context, batch []*choice) [][]int32 {
	drafts := make([][]int32, len(batch))
	if !canSpeculate(batch) {
		return drafts
	}
	plan, probe := s.policy.Plan(s.describe(batch))
	var requests []*draft.Request
	var positions []int
	for i, c := range batch {
		c.drafting.byModel = plan[i].ByModel
		switch {
		case plan[i].Tokens == 0:
		case plan[i].ByModel:
			requests = append(requests, &draft.Request{Slot: c.kv.Slot, Count: plan[i].Tokens, Tokens: c.tokens})
			positions = append(positions, i)
		default:
			drafts[i] = c.drafting.lookup.Draft(c.tokens, plan[i].Tokens)
		}
	}
	if len(requests) == 0 {
		return drafts
	}

	started := time.Now()
	err := s.model.Draft(ctx, requests)
	if probe {
		s.policy.SpendProbe(time.Since(started).Seconds())
	}
	for j, i := range positions {
		if err != nil {
			s.giveUpModel(ctx, batch[i], err)
		} else {
			drafts[i] = requests[j].Drafts
		}
	}
	return drafts
}

// observe takes in how many of a choice's drafts a step accepted, and drops the rejected ones from the draft model.
func (s *speculator) observe(c *choice, drafted, accepted int) {
	if !c.drafting.byModel || drafted == 0 {
		return
	}
	s.policy.Observe(&c.drafting.modelRate, drafted, accepted)
	if err := s.model.Truncate(c.kv.Slot, len(c.tokens)-1); err != nil {
		s.giveUpModel(context.Background(), c, err)
	}
}

// catchUp has the draft model compute one chunk of a choice that it is behind on, if that is expected to pay.
func (s *speculator) catchUp(ctx context.Context, batch []*choice) {
	if !canSpeculate(batch) {
		return
	}
	step := s.describe(batch)
	i, probe := s.policy.PlanCatchUp(step)
	if i < 0 {
		return
	}
	c := batch[i]
	started := time.Now()
	if err := s.model.CatchUp(ctx, c.kv.Slot, c.tokens, step.PlainTime(), step.ITL); err != nil {
		s.giveUpModel(ctx, c, err)
	}
	if probe {
		s.policy.SpendProbe(time.Since(started).Seconds())
	}
}

// giveUpModel leaves a choice to prompt lookup after an error of the draft model.
func (s *speculator) giveUpModel(ctx context.Context, c *choice, err error) {
	if !s.warned && ctx.Err() == nil {
		s.warned = true
		s.log.Warn("the draft model failed; answers go on without it where it does", "error", err)
	}
	c.drafting.modelFailed = true
	s.clear(c.kv.Slot)
}

func (s *speculator) clear(slot int) {
	if s.model != nil {
		s.model.Clear(slot)
	}
}
