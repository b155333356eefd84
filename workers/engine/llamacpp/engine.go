package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine"
)

const (
	// tileTokens is the smallest batch for which the CPU uses its tiled attention kernel, which is over twice as fast.
	tileTokens = 64
	// minPaddedTokens is the shortest chunk that gets faster when it is padded to tileTokens. Even then, padding pays only
	// after a context of cost.TiledContext tokens.
	minPaddedTokens = 40
)

// Engine is a llama.cpp context on a loaded model. It implements engine.Engine. Slot i is llama.cpp's sequence i.
type Engine struct {
	model     *model
	info      engine.Info
	footprint footprint

	*slots
	// batch is reused by every call to Compute.
	batch llama.Batch
	// maxBatchTokens and maxLogitRows are the limits for one call to Compute.
	maxBatchTokens, maxLogitRows int
	padShortChunks               bool
	abort                        *abortFlag
	// pauser is set for the prefill engine of a Pair.
	pauser *pauser
}

// newEngine creates a context on a model. If llama.cpp cannot, the error is an *allocationError.
func newEngine(m *model, params llama.ContextParams, a allocation) (*Engine, error) {
	handle, err := llama.InitFromModel(m.handle, params)
	if err != nil {
		return nil, &allocationError{fmt.Sprintf("a context of %d tokens in %s", a.cells, a.kvType()), engineLog.take()}
	}
	memory, _ := llama.GetMemory(handle)
	if memory == 0 {
		_ = llama.Free(handle)
		return nil, notGenerative("the model")
	}
	return &Engine{
		model: m,
		info: engine.Info{
			Capacity: &batonv1.Capacity{
				ContextTokens: int32(a.cells),
				KvTokens:      int32(a.cells),
				Slots:         int32(a.slots),
				BatchTokens:   int32(a.batch),
			},
		},
		slots:          newSlots(handle, memory, a, m.traits),
		batch:          llama.BatchInit(int32(params.NBatch), 0, 1),
		maxBatchTokens: int(params.NBatch),
		maxLogitRows:   int(params.NOutputsMax),
		abort:          newAbortFlag(handle),
	}, nil
}

// contextParams returns llama.cpp's parameters for a context with the sizes of a.
func contextParams(c Config, a allocation) llama.ContextParams {
	params := llama.ContextDefaultParams()
	params.NBatch = uint32(a.maxBatchTokens())
	params.NUbatch = params.NBatch
	params.NOutputsMax = uint32(a.maxLogitRows(c.Prefill))
	// The extra cells are for padding. The context is never smaller than the batch, or llama.cpp would shrink the batch.
	params.NCtx = max(uint32(a.cells+tileTokens), params.NBatch)
	params.NSeqMax = uint32(a.slots + 1) // One more is the scratch sequence.
	params.NRsSeq = uint32(a.snapshots)
	params.NThreads = int32(c.Threads)
	params.NThreadsBatch = int32(c.Threads)
	// Auto turns flash attention off where a GPU has no kernel for it, and keeps the same KV layout if it does.
	params.FlashAttentionType = llama.FlashAttentionTypeAuto
	params.TypeK = kvTypes[a.kvType()]
	params.TypeV = kvTypes[a.kvType()]
	params.KVUnified = 1
	params.SwaFull = 0
	params.NoPerf = 1
	return params
}

// Close frees the context and the model, and unlocks the thread that Open locked. No other call may be under way.
func (e *Engine) Close() {
	e.freeContext()
	e.model.free()
	runtime.UnlockOSThread()
}

// freeContext frees the context and leaves the model loaded. A second call does nothing.
func (e *Engine) freeContext() {
	if e.context == 0 {
		return
	}
	_ = llama.BatchFree(e.batch)
	_ = llama.Free(e.context)
	e.context = 0
	e.abort.free()
}

// Info implements engine.Engine.
func (e *Engine) Info() engine.Info { return e.info }

// Vocabulary implements engine.Engine.
func (e *Engine) Vocabulary() engine.Vocabulary { return e.model.vocabulary }

// Memory returns the bytes that sizing predicted the engine to take, and how many more bytes are in use now than before the
// model was loaded. Both count GPU memory, or host memory if the engine has no GPU.
func (e *Engine) Memory() (predicted, measured float64) {
	return e.footprint.predicted, bytesInUse(e.footprint.gpus) - e.footprint.usedBefore
}

// Compute implements engine.Engine.
func (e *Engine) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	if err := e.checkSpans(spans); err != nil {
		return nil, err
	}
	e.setBatch(spans)
	if e.shouldPad(spans) {
		for position := range tileTokens - e.batch.NTokens {
			_ = e.batch.Add(0, llama.Pos(position), []llama.SeqId{e.scratch}, false)
		}
		defer e.removeSequence(e.scratch)
	}
	if err := e.decode(ctx); err != nil {
		return nil, err
	}
	logits := make([][]float32, len(spans))
	spanEnd := 0 // as an index into the batch
	for i, span := range spans {
		e.lengths[span.Slot] += len(span.Tokens)
		spanEnd += len(span.Tokens)
		if span.Logits {
			rows := span.Drafts + 1
			var err error
			logits[i], err = e.logits(spanEnd-rows, rows)
			if err != nil {
				return nil, err
			}
		}
	}
	return logits, nil
}

func (e *Engine) checkSpans(spans []engine.Span) error {
	total, logitRows := 0, 0
	for i, span := range spans {
		if err := engine.CheckTokens(e, span.Tokens); err != nil {
			return err
		}
		if err := e.checkAppend(span.Slot, span.Start, span.Start+len(span.Tokens)); err != nil {
			return err
		}
		if e.NeedsCheckpoint(span.Slot) {
			return fmt.Errorf("slot %d lacks its checkpoint at position %d", span.Slot, span.Start)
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
			logitRows += span.Drafts + 1
		}
	}
	if total == 0 || total > e.maxBatchTokens {
		return fmt.Errorf("a batch holds 1 to %d tokens, not %d", e.maxBatchTokens, total)
	}
	if logitRows > e.maxLogitRows {
		return fmt.Errorf("a batch gives the logits of at most %d tokens, not %d", e.maxLogitRows, logitRows)
	}
	return nil
}

// setBatch writes the spans into e.batch, one after the other.
func (e *Engine) setBatch(spans []engine.Span) {
	e.batch.NTokens = 0
	for _, span := range spans {
		sequence := []llama.SeqId{llama.SeqId(span.Slot)}
		lastBeforeDrafts := len(span.Tokens) - span.Drafts - 1
		for j, token := range span.Tokens {
			// Add fails only if the batch is full, which checkSpans has ruled out.
			_ = e.batch.Add(llama.Token(token), llama.Pos(span.Start+j), sequence, span.Logits && j >= lastBeforeDrafts)
		}
	}
}

// shouldPad reports whether the batch would run faster if it were padded to tileTokens.
func (e *Engine) shouldPad(spans []engine.Span) bool {
	if !e.padShortChunks || e.batch.NTokens < minPaddedTokens || e.batch.NTokens >= tileTokens {
		return false
	}
	return slices.ContainsFunc(spans, func(span engine.Span) bool {
		isChunk := len(span.Tokens)-span.Drafts > 1
		return isChunk && span.Start >= cost.TiledContext
	})
}

// decode runs e.batch through the model, and returns once the device has finished.
func (e *Engine) decode(ctx context.Context) error {
	reset := e.abort.setWhenDone(ctx)
	defer reset()
	if e.pauser != nil {
		e.pauser.reset()
	}
	if code, _ := llama.Decode(e.context, e.batch); code != 0 {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		return fmt.Errorf("llama_decode returned %d%s", code, engineLog.take())
	}
	// A GPU works asynchronously. Without waiting here, its time would be counted as part of the next call.
	_ = llama.Synchronize(e.context)
	return nil
}

// logits returns the logits of count consecutive tokens of the batch, without copying them out of llama.cpp's buffer.
func (e *Engine) logits(first, count int) ([]float32, error) {
	size := e.model.vocabulary.Size()
	var start *float32
	for i := range count {
		row, _ := llama.GetLogitsIth(e.context, int32(first+i), size)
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

// Convert implements engine.Engine.
func (e *Engine) Convert(state []byte, from, to kvtransfer.Format) ([]byte, error) {
	return e.model.converter.convertExported(state, e.layout, from, to)
}

// Prepare implements engine.Preparer.
func (e *Engine) Prepare() bool { return e.buffers.prepare() }

// Fill implements engine.Filler.
func (e *Engine) Fill(length int) error {
	if e.layout != blocksOnly {
		return errors.ErrUnsupported
	}
	return e.fill(context.Background(), length)
}

// fill makes slot 0 as slow to continue as after a prompt of that length, without computing such a prompt. It computes
// only the last few positions and adds copies of their cells, because attention's work depends only on the number of
// cells.
func (e *Engine) fill(ctx context.Context, length int) error {
	const maxComputed = 16
	count := min(maxComputed, length)
	e.Clear(0)
	e.lengths[0] = length - count
	if _, err := e.Compute(ctx, []engine.Span{{Start: length - count, Tokens: e.model.vocabulary.sampleText(count)}}); err != nil {
		return err
	}
	state, err := e.save(0, fullState, nil)
	if err != nil {
		return err
	}
	for range length/count - 1 {
		err := e.restore(e.scratch, fullState, state)
		if err == nil {
			_ = llama.MemorySeqCp(e.memory, e.scratch, 0, -1, -1)
		}
		e.removeSequence(e.scratch)
		if err != nil {
			return err
		}
	}
	return nil
}
