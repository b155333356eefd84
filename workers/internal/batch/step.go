package batch

import (
	"fmt"
	"slices"
	"time"

	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/sampling"
)

// stepper runs decode steps.
type stepper struct {
	worker     *Worker
	speculator *speculator
}

// step runs the last token of each choice through the model, with any draft tokens after it. It then samples, and emits the tokens.
func (s stepper) step(batch []*choice) {
	w := s.worker
	drafts := s.speculator.draft(w.ctx, batch)
	spans := make([]engine.Span, len(batch))
	for i, c := range batch {
		tokens := slices.Concat(c.tokens[c.kv.Length:], drafts[i])
		spans[i] = engine.Span{Slot: c.kv.Slot, Start: c.kv.Length, Tokens: tokens, Logits: true, Drafts: len(drafts[i])}
	}
	logits, err := w.engine.Compute(w.ctx, spans)
	if err != nil {
		for _, c := range batch {
			c.fail(fmt.Errorf("decode step failed: %w", err))
		}
		return
	}

	draws := s.sample(batch, drafts, logits)
	for i, c := range batch {
		c.kv.Length += len(spans[i].Tokens)
		w.charge(&c.sequence, len(spans[i].Tokens))
		if c.isAtFirstToken() {
			// The step computed the prompt's last token.
			c.kv.Stats.Computed++
			count := len(c.request.choices)
			s.emitFirstTokens(c, draws[:count])
			draws = draws[count:]
		} else {
			s.emitNextTokens(c, draws[0])
			draws = draws[1:]
		}
	}
}

// sampleFirstTokens gives a request its first tokens from the logits of its prompt's last chunk.
func (s stepper) sampleFirstTokens(first *choice, logits []float32) {
	s.emitFirstTokens(first, s.sample([]*choice{first}, nil, [][]float32{logits}))
}

// sample draws the step's tokens in parallel. A choice at its first token has a draw for each of its request's choices.
func (s stepper) sample(batch []*choice, drafts [][]int32, logits [][]float32) []sampling.Draw {
	draws := make([]sampling.Draw, 0, len(batch))
	for i, c := range batch {
		if !c.isAtFirstToken() {
			draws = append(draws, sampling.Draw{Sampler: c.sampler, Logits: logits[i], Drafts: drafts[i]})
			continue
		}
		for _, sibling := range c.request.choices {
			draws = append(draws, sampling.Draw{Sampler: sibling.sampler, Logits: logits[i]})
		}
	}
	started := time.Now()
	sampling.DrawAll(draws)
	s.worker.engine.Sampled(len(draws), time.Since(started))
	return draws
}

// emitFirstTokens gives every choice of the first choice's request its first token.
func (s stepper) emitFirstTokens(first *choice, draws []sampling.Draw) {
	r := first.request
	r.firstStep = time.Since(first.kv.Stats.LastGrowth)
	for i, c := range r.choices {
		if draws[i].Err != nil {
			c.fail(draws[i].Err)
		} else {
			c.emit(draws[i].Tokens[0])
		}
		// The later choices are not part of the action, so the loop would not update them.
		s.worker.update(&c.sequence)
	}
}

// emitNextTokens emits a running choice's tokens: one, and one more for each draft that was accepted.
func (s stepper) emitNextTokens(c *choice, draw sampling.Draw) {
	r := c.request
	r.drafted += len(draw.Drafts)
	accepted := 0
	for i, token := range draw.Tokens {
		if c.ended {
			break
		}
		if i > 0 {
			accepted++
			r.accepted++
		}
		r.reportDue = r.reportDue || len(draw.Drafts) > 0
		c.emit(token)
	}
	if draw.Err != nil && !c.ended {
		c.fail(draw.Err)
	}
	// The KV of rejected drafts is dropped.
	if !c.kv.Corrupt {
		if err := c.kv.Truncate(len(c.tokens) - 1); err != nil {
			c.fail(fmt.Errorf("take back drafted tokens: %w", err))
		}
	}
	s.speculator.observe(c, len(draw.Drafts), accepted)
}
