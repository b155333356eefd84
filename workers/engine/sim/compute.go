package sim

import (
	"context"
	"fmt"
	"time"

	"github.com/baton/baton/workers/engine"
)

// Engine implements engine.Engine.
type Engine struct {
	info       engine.Info
	vocabulary *vocabulary
	predictor  predictor
	codec      codec
	kvType     kvType

	times     times
	trueBytes float64 // of a token's KV, however few are exported
	pacer     pacer

	slots     []sequence
	held      int // tokens in all slots
	batchRoom int
	inBatch   []bool
	logits    []float32
}

var _ engine.Engine = (*Engine)(nil)

// Info implements engine.Engine.
func (e *Engine) Info() engine.Info { return e.info }

// Vocabulary implements engine.Engine.
func (e *Engine) Vocabulary() engine.Vocabulary { return e.vocabulary }

// Compute implements engine.Engine.
func (e *Engine) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	began := time.Now()
	if err := e.checkSpans(spans); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	logits := make([][]float32, len(spans))
	e.logits = e.logits[:0]
	for i, span := range spans {
		s, first := &e.slots[span.Slot], len(e.logits)
		for j, token := range span.Tokens {
			s.add(token)
			if span.Logits && j >= len(span.Tokens)-1-span.Drafts {
				e.logits = e.predictor.appendLogits(e.logits, s.last)
			}
		}
		e.held += len(span.Tokens)
		if span.Logits {
			logits[i] = e.logits[first:len(e.logits):len(e.logits)]
		}
	}
	if err := e.pacer.wait(ctx, began, e.times.compute(spans)); err != nil {
		return nil, err
	}
	return logits, nil
}

func (e *Engine) checkSpans(spans []engine.Span) error {
	clear(e.inBatch)
	total := 0
	for _, span := range spans {
		if err := engine.CheckTokens(e, span.Tokens); err != nil {
			return err
		}
		if err := e.checkAppend(span.Slot, span.Start, span.Start+len(span.Tokens)); err != nil {
			return err
		}
		switch {
		case e.inBatch[span.Slot]:
			return fmt.Errorf("slot %d is in the batch twice", span.Slot)
		case span.Drafts < 0 || span.Drafts >= len(span.Tokens):
			return fmt.Errorf("a span of %d tokens cannot have %d drafts", len(span.Tokens), span.Drafts)
		}
		e.inBatch[span.Slot] = true
		total += len(span.Tokens)
	}
	if total == 0 || total > e.batchRoom {
		return fmt.Errorf("a batch holds 1 to %d tokens, not %d", e.batchRoom, total)
	}
	return e.checkRoom(total)
}

func (e *Engine) checkAppend(slot, start, end int) error {
	switch {
	case slot < 0 || slot >= len(e.slots):
		return fmt.Errorf("there is no slot %d", slot)
	case start != len(e.slots[slot].tokens) || end <= start:
		return fmt.Errorf("positions %d to %d do not continue a sequence of %d tokens", start, end, len(e.slots[slot].tokens))
	case end > int(e.info.Capacity.GetContextTokens()):
		return fmt.Errorf("position %d is past the context of %d tokens", end, e.info.Capacity.GetContextTokens())
	}
	return nil
}

func (e *Engine) checkRoom(tokens int) error {
	if space := int(e.info.Capacity.GetKvTokens()); e.held+tokens > space {
		return fmt.Errorf("the KV space of %d tokens holds %d, and has no room for %d more", space, e.held, tokens)
	}
	return nil
}

// Truncate implements engine.Engine.
func (e *Engine) Truncate(slot, length int) error {
	if slot < 0 || slot >= len(e.slots) || length < 0 || length > len(e.slots[slot].tokens) {
		return fmt.Errorf("slot %d does not hold %d tokens", slot, length)
	}
	e.held -= len(e.slots[slot].tokens) - length
	e.slots[slot].truncate(length)
	return nil
}

// Clear implements engine.Engine.
func (e *Engine) Clear(slot int) {
	e.held -= len(e.slots[slot].tokens)
	e.slots[slot] = sequence{}
}
