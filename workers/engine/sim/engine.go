package sim

import (
	"context"
	"fmt"
	"time"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/workers/engine"
)

// Engine is a simulated model on a simulated device. It implements engine.Engine.
type Engine struct {
	engine.NoCheckpoints
	info       engine.Info
	vocabulary *vocabulary
	predictor  predictor
	codec      codec
	kvType     kvType

	times times
	pacer pacer
	// modelTokenBytes is the size of one token's KV in the simulated model. Exports and imports take the time for this size,
	// even if Config.TokenBytes makes the real payload smaller.
	modelTokenBytes float64

	slots []sequence
	// usedTokens is the number of tokens in all slots together.
	usedTokens     int
	maxBatchTokens int

	// inBatch and logits are reused by every call to Compute.
	inBatch []bool
	logits  []float32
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
		s := &e.slots[span.Slot]
		first := len(e.logits)
		for j, token := range span.Tokens {
			s.add(token)
			if span.Logits && j >= len(span.Tokens)-1-span.Drafts {
				e.logits = e.predictor.appendLogits(e.logits, s.hash)
			}
		}
		e.usedTokens += len(span.Tokens)
		if span.Logits {
			logits[i] = e.logits[first:len(e.logits):len(e.logits)]
		}
	}
	if err := e.pacer.wait(ctx, began, e.times.compute(spans)); err != nil {
		return nil, err
	}
	return logits, nil
}

// checkSpans refuses what a real engine would refuse, so that tests on sim find a worker's mistakes.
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
	if total == 0 || total > e.maxBatchTokens {
		return fmt.Errorf("a batch holds 1 to %d tokens, not %d", e.maxBatchTokens, total)
	}
	return e.checkKVSpace(total)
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

func (e *Engine) checkKVSpace(tokens int) error {
	if space := int(e.info.Capacity.GetKvTokens()); e.usedTokens+tokens > space {
		return fmt.Errorf("the KV space of %d tokens holds %d, and has no room for %d more", space, e.usedTokens, tokens)
	}
	return nil
}

// Truncate implements engine.Engine.
func (e *Engine) Truncate(slot, length int) error {
	if slot < 0 || slot >= len(e.slots) || length < 0 || length > len(e.slots[slot].tokens) {
		return fmt.Errorf("slot %d does not hold %d tokens", slot, length)
	}
	e.usedTokens -= len(e.slots[slot].tokens) - length
	e.slots[slot].truncate(length)
	return nil
}

// Clear implements engine.Engine.
func (e *Engine) Clear(slot int) {
	e.usedTokens -= len(e.slots[slot].tokens)
	e.slots[slot] = sequence{}
}

// Export implements engine.Engine.
func (e *Engine) Export(slot, start, end int) ([]byte, error) {
	began := time.Now()
	if slot < 0 || slot >= len(e.slots) || start < 0 || end <= start || end > len(e.slots[slot].tokens) {
		return nil, fmt.Errorf("slot %d does not hold positions %d to %d", slot, start, end)
	}
	s := &e.slots[slot]
	state := e.codec.encode(e.kvType, payload{start: start, prefix: s.hashAt(start), tokens: s.tokens[start:end]})
	return state, e.pacer.wait(context.Background(), began, transferSeconds(float64(end-start)*e.modelTokenBytes, e.times.exportRate))
}

// Import implements engine.Engine. Unlike a real engine, it refuses KV that was computed after a different prefix.
func (e *Engine) Import(slot, start, end int, state []byte) error {
	began := time.Now()
	if err := e.checkAppend(slot, start, end); err != nil {
		return err
	}
	if err := e.checkKVSpace(end - start); err != nil {
		return err
	}
	s := &e.slots[slot]
	kv, err := e.codec.decode(e.kvType, state)
	switch {
	case err != nil:
		return err
	case kv.start != start || len(kv.tokens) != end-start:
		return fmt.Errorf("the KV holds positions %d to %d, not %d to %d", kv.start, kv.start+len(kv.tokens), start, end)
	case kv.prefix != s.hash:
		return fmt.Errorf("the KV of positions %d to %d continues other tokens than slot %d holds", start, end, slot)
	}
	for _, token := range kv.tokens {
		s.add(token)
	}
	e.usedTokens += end - start
	return e.pacer.wait(context.Background(), began, transferSeconds(float64(end-start)*e.modelTokenBytes, e.times.importRate))
}

// Convert implements engine.Engine. It ignores rotation, since simulated KV holds no numbers to rotate.
func (e *Engine) Convert(state []byte, from, to kvtransfer.Format) ([]byte, error) {
	source, target := kvTypes[from.Type], kvTypes[to.Type]
	if source == 0 || target == 0 {
		return nil, fmt.Errorf("KV converts between f16 and q8_0, not from %q to %q", from.Type, to.Type)
	}
	kv, err := e.codec.decode(source, state)
	if err != nil {
		return nil, err
	}
	return e.codec.encode(target, kv), nil
}
