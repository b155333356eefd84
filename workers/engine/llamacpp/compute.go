package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine"
)

const (
	// On a CPU, a batch under tileTokens misses the tiled attention kernel, which is over twice as fast.
	tileTokens = 64
	// Padding a chunk to a tile pays only from so many tokens on, and after a context of cost.TiledContext.
	leastPadded = 40
)

// Engine is a loaded model. It implements engine.Engine.
type Engine struct {
	pinned     runtime.Pinner
	info       engine.Info
	vocabulary *vocabulary
	converter  converter
	attention  attentionSupport
	footprint  footprint
	buffers    exportBuffers

	model      llama.Model
	context    llama.Context
	memory     llama.Memory
	batch      llama.Batch
	batchRoom  int // tokens in one call
	outputRoom int // rows of logits in one call
	abort      *abortFlag

	// scratch is a sequence that is empty between calls. KV ranges and padding pass through it.
	scratch        llama.SeqId
	lengths        []int // tokens in each slot
	window         int   // tokens that a sliding-window layer sees; 0 without such layers
	padShortChunks bool
}

// Info implements engine.Engine.
func (e *Engine) Info() engine.Info { return e.info }

// Vocabulary implements engine.Engine.
func (e *Engine) Vocabulary() engine.Vocabulary { return e.vocabulary }

// Compute implements engine.Engine.
func (e *Engine) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	if err := e.checkSpans(spans); err != nil {
		return nil, err
	}
	return e.compute(ctx, spans)
}

func (e *Engine) checkSpans(spans []engine.Span) error {
	total, outputs := 0, 0
	for i, span := range spans {
		if err := engine.CheckTokens(e, span.Tokens); err != nil {
			return err
		}
		if err := e.checkAppend(span.Slot, span.Start, span.Start+len(span.Tokens)); err != nil {
			return err
		}
		if span.Drafts < 0 || span.Drafts >= len(span.Tokens) {
			return fmt.Errorf("a span of %d tokens holds 0 to %d drafts, not %d", len(span.Tokens), len(span.Tokens)-1, span.Drafts)
		}
		if span.Drafts > 0 && !span.Logits {
			return fmt.Errorf("slot %d has drafts, but asks for no logits to check them with", span.Slot)
		}
		if slices.ContainsFunc(spans[:i], func(earlier engine.Span) bool { return earlier.Slot == span.Slot }) {
			return fmt.Errorf("slot %d is in the batch twice", span.Slot)
		}
		total += len(span.Tokens)
		if span.Logits {
			outputs += span.Drafts + 1
		}
	}
	if total == 0 || total > e.batchRoom {
		return fmt.Errorf("a batch holds 1 to %d tokens, not %d", e.batchRoom, total)
	}
	if outputs > e.outputRoom {
		return fmt.Errorf("a batch gives the logits of at most %d tokens, not %d", e.outputRoom, outputs)
	}
	return nil
}

// checkAppend keeps positions contiguous: llama.cpp would take missing or doubled ones silently.
func (e *Engine) checkAppend(slot, start, end int) error {
	switch {
	case slot < 0 || slot >= len(e.lengths):
		return fmt.Errorf("there is no slot %d", slot)
	case start != e.lengths[slot] || end <= start:
		return fmt.Errorf("positions %d to %d do not continue a sequence of %d tokens", start, end, e.lengths[slot])
	case end > int(e.info.Capacity.GetContextTokens()):
		return fmt.Errorf("position %d is past the context of %d tokens", end, e.info.Capacity.GetContextTokens())
	}
	return nil
}

func (e *Engine) compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	e.batch.NTokens = 0
	rows := make([]int32, len(spans))
	hasChunkAfterLongContext := false
	for i, span := range spans {
		sequence := []llama.SeqId{llama.SeqId(span.Slot)}
		certain := len(span.Tokens) - span.Drafts
		rows[i] = e.batch.NTokens + int32(certain) - 1
		for j, token := range span.Tokens {
			// checkSpans has made sure of the room.
			_ = e.batch.Add(llama.Token(token), llama.Pos(span.Start+j), sequence, span.Logits && j >= certain-1)
		}
		hasChunkAfterLongContext = hasChunkAfterLongContext || certain > 1 && span.Start >= cost.TiledContext
	}
	if e.padShortChunks && hasChunkAfterLongContext && e.batch.NTokens >= leastPadded && e.batch.NTokens < tileTokens {
		for position := range tileTokens - e.batch.NTokens {
			_ = e.batch.Add(0, llama.Pos(position), []llama.SeqId{e.scratch}, false)
		}
		defer e.remove(e.scratch)
	}
	defer e.abort.setWhenDone(ctx)()

	if code, _ := llama.Decode(e.context, e.batch); code != 0 {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return nil, fmt.Errorf("llama_decode returned %d%s", code, engineLog.take())
	}
	// A GPU would otherwise still be at work, and its time be counted elsewhere.
	_ = llama.Synchronize(e.context)

	logits := make([][]float32, len(spans))
	for i, span := range spans {
		e.lengths[span.Slot] += len(span.Tokens)
		if span.Logits {
			var err error
			logits[i], err = e.logits(rows[i], span.Drafts+1)
			if err != nil {
				return nil, err
			}
		}
	}
	return logits, nil
}

// logits returns those of count tokens of the batch, in llama.cpp's own buffer.
func (e *Engine) logits(first int32, count int) ([]float32, error) {
	size := e.vocabulary.Size()
	var start *float32
	for i := range count {
		row, _ := llama.GetLogitsIth(e.context, first+int32(i), size)
		if row == nil {
			return nil, fmt.Errorf("llama.cpp gave no logits%s", engineLog.take())
		}
		if i == 0 {
			start = &row[0]
		} else if &row[0] != &unsafe.Slice(start, i*size+1)[i*size] {
			return nil, errors.New("this llama.cpp does not keep logits in the batch's order; turn speculation off")
		}
	}
	return unsafe.Slice(start, count*size), nil
}

// Truncate implements engine.Engine.
func (e *Engine) Truncate(slot, length int) error {
	switch {
	case e.info.WholeState:
		return errOnlyWhole
	case slot < 0 || slot >= len(e.lengths):
		return fmt.Errorf("there is no slot %d", slot)
	case length < 0 || length > e.lengths[slot]:
		return fmt.Errorf("a sequence of %d tokens cannot be cut to %d", e.lengths[slot], length)
	}
	if removed, _ := llama.MemorySeqRm(e.memory, llama.SeqId(slot), llama.Pos(length), -1); !removed {
		return fmt.Errorf("llama.cpp cannot drop the positions from %d on%s; clear the slot", length, engineLog.take())
	}
	e.lengths[slot] = length
	return nil
}

// Clear implements engine.Engine.
func (e *Engine) Clear(slot int) {
	e.lengths[slot] = 0
	e.remove(llama.SeqId(slot))
}

// remove cannot fail: only removing part of a sequence can.
func (e *Engine) remove(sequence llama.SeqId) {
	_, _ = llama.MemorySeqRm(e.memory, sequence, -1, -1)
}
