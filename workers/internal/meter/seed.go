package meter

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine"
)

const (
	block = kvtransfer.BlockTokens
	// probeDrafts is the size of the steps that price a draft.
	probeDrafts = 2
	// farContext is reached also by an engine that is too slow to compute it within the budget.
	farContext = 2048
)

// seeding is a made-up sequence in slot 0. After an error its calls do nothing.
type seeding struct {
	*Engine
	ctx    context.Context
	info   engine.Info
	decode bool
	length int
	err    error
}

// Seed measures calls of several shapes, at contexts that double for about as long as budget.
// Steps are measured only if decode is set.
func (e *Engine) Seed(ctx context.Context, budget time.Duration, decode bool) error {
	s, end := &seeding{Engine: e, ctx: ctx, info: e.Info(), decode: decode}, time.Now().Add(budget)
	context, batch := int(s.info.Capacity.GetContextTokens()), int(s.info.Capacity.GetBatchTokens())
	if decode {
		s.wideSteps(time.Now().Add(budget / 8))
	}
	s.chunk(block)
	s.reimport()
	s.steps()
	if filler, ok := e.Engine.(engine.Filler); ok && context >= farContext+2*block && cost.PrefillTime(e.Costs(), 0, farContext, batch) > budget.Seconds() {
		s.leap(filler)
	}
	for s.err == nil {
		// A short chunk after long ones tells the cost of the context from that of a call.
		target := min(2*s.length+block, context-2*block)
		if left := time.Until(end).Seconds(); target <= s.length || s.length > 2*block && cost.PrefillTime(e.Costs(), s.length, target, batch) > left {
			break
		}
		for s.err == nil && s.length < target {
			s.chunk(min(batch, target-s.length))
		}
		s.chunk(block)
		s.steps()
		s.exportWholeState()
	}
	e.counters = noCounts()
	e.Clear(0)
	if s.err != nil {
		return fmt.Errorf("measure the engine's speed: %w", s.err)
	}
	return nil
}

func (s *seeding) leap(filler engine.Filler) {
	s.chunk(2 * block)
	if s.err != nil {
		return
	}
	if err := filler.Fill(farContext); !errors.Is(err, errors.ErrUnsupported) {
		s.err, s.length = err, farContext
		s.chunk(max(block/2, s.info.LeastChunk))
		s.steps()
	}
}

func (s *seeding) tokens(count int) []int32 {
	tokens := make([]int32, count)
	for i := range tokens {
		// They differ, so that a mixture of experts uses many.
		tokens[i] = int32((s.length + i) * 7919 % s.Vocabulary().Size())
	}
	return tokens
}

func (s *seeding) run(span engine.Span) {
	span.Start = s.length
	if s.err == nil && s.length+len(span.Tokens) <= int(s.info.Capacity.GetContextTokens()) {
		_, s.err = s.Compute(s.ctx, []engine.Span{span})
		s.length += len(span.Tokens)
	}
}

func (s *seeding) chunk(count int) { s.run(engine.Span{Tokens: s.tokens(count)}) }

func (s *seeding) steps() {
	if !s.decode {
		return
	}
	for range 2 {
		s.run(engine.Span{Tokens: s.tokens(1), Logits: true})
	}
	if !s.info.WholeState {
		s.run(engine.Span{Tokens: s.tokens(1 + probeDrafts), Logits: true, Drafts: probeDrafts})
	}
	if s.info.AttendsWholeCache {
		s.stepBesideOthers()
	}
}

// stepBesideOthers prices what new sequences pay for attending over the context of slot 0.
func (s *seeding) stepBesideOthers() {
	const widest = 8
	width := min(widest, int(s.info.Capacity.GetSlots()), int(s.info.Capacity.GetContextTokens())-s.length)
	if s.err != nil || width < 2 {
		return
	}
	spans := s.firstTokens(width)
	spans[0].Start = s.length
	_, s.err = s.Compute(s.ctx, spans)
	s.length++
	for slot := 1; slot < width; slot++ {
		s.Clear(slot)
	}
}

// firstTokens is a step that begins a sequence in each of so many slots.
func (s *seeding) firstTokens(width int) []engine.Span {
	spans := make([]engine.Span, width)
	for slot, token := range s.tokens(width) {
		spans[slot] = engine.Span{Slot: slot, Tokens: []int32{token}, Logits: true}
	}
	return spans
}

// exportWholeState at several lengths tells a state's fixed part from the part that grows.
func (s *seeding) exportWholeState() {
	if s.err == nil && s.info.WholeState {
		_, s.err = s.Export(0, 0, s.length)
	}
}

// wideSteps have ever more sequences, of one token each.
func (s *seeding) wideSteps(end time.Time) {
	most := int(min(s.info.Capacity.GetSlots(), s.info.Capacity.GetKvTokens()))
	for width := 1; s.err == nil && width < most && (width == 1 || time.Now().Before(end)); {
		width = min(4*width, most)
		_, s.err = s.Compute(s.ctx, s.firstTokens(width))
		for slot := range width {
			s.Clear(slot)
		}
	}
}

// reimport takes the best of a few. Too high a cost would keep a worker from the exports, and routers from the imports, that could correct it.
func (s *seeding) reimport() {
	if s.err != nil || s.length == 0 {
		return
	}
	untimed := s.Engine.Engine
	bestExport, bestImport := time.Hour, time.Hour
	for range 5 {
		started := time.Now()
		state, err := untimed.Export(0, 0, s.length)
		bestExport = min(bestExport, time.Since(started))
		if err == nil {
			s.Clear(0)
			started = time.Now()
			err = untimed.Import(0, 0, s.length, state)
			bestImport = min(bestImport, time.Since(started))
		}
		if err != nil {
			s.err = err
			return
		}
	}
	s.learn(func(l *cost.Learner) {
		l.Export(s.length, bestExport)
		l.Import(time.Now(), s.length, bestImport)
	})
}
