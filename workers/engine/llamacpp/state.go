package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/workers/engine"
)

// Export implements engine.Engine.
func (e *Engine) Export(slot, start, end int) ([]byte, error) {
	if slot < 0 || slot >= len(e.lengths) || start < 0 || end <= start || end > e.lengths[slot] {
		return nil, fmt.Errorf("slot %d does not hold positions %d to %d", slot, start, end)
	}
	if e.info.WholeState && (start != 0 || end != e.lengths[slot]) {
		return nil, errOnlyWhole
	}
	source := llama.SeqId(slot)
	if !e.info.WholeState {
		// llama.cpp saves only whole sequences. In a unified cache this shares the cells, without a copy.
		_ = llama.MemorySeqCp(e.memory, source, e.scratch, llama.Pos(start), llama.Pos(end))
		defer e.remove(e.scratch)
		source = e.scratch
	}
	return e.save(source)
}

func (e *Engine) save(sequence llama.SeqId) ([]byte, error) {
	state := e.buffers.take(int(llama.StateSeqGetSize(e.context, sequence)))
	if len(state) == 0 || llama.StateSeqGetData(e.context, state, sequence) != uint64(len(state)) {
		return nil, fmt.Errorf("llama.cpp cannot export KV%s", engineLog.take())
	}
	return state, nil
}

// Prepare implements engine.Preparer.
func (e *Engine) Prepare() bool { return e.buffers.prepare() }

var errOnlyWhole = errors.New("this model's state moves only in one piece")

// Import implements engine.Engine.
func (e *Engine) Import(slot, start, end int, state []byte) error {
	if err := e.checkAppend(slot, start, end); err != nil {
		return err
	}
	if e.info.WholeState && start != 0 {
		return errOnlyWhole
	}
	sequence := llama.SeqId(slot)
	target := sequence
	if !e.info.WholeState {
		// Restoring clears its target, so a range arrives beside the slot.
		target = e.scratch
		defer e.remove(e.scratch)
	}
	if err := e.restore(target, start, end, state); err != nil {
		e.remove(target)
		return err
	}
	if target != sequence {
		_ = llama.MemorySeqCp(e.memory, target, sequence, -1, -1)
	}
	e.lengths[slot] = end
	return nil
}

func (e *Engine) restore(sequence llama.SeqId, start, end int, state []byte) error {
	if len(state) == 0 || llama.StateSeqSetData(e.context, state, sequence) != uint64(len(state)) {
		return fmt.Errorf("llama.cpp refused the KV%s", engineLog.take())
	}
	first, _ := llama.MemorySeqPosMin(e.memory, sequence)
	last, _ := llama.MemorySeqPosMax(e.memory, sequence)
	// A window or a recurrent state has forgotten its first positions.
	if int(last) != end-1 || !e.info.WholeState && int(first) != start {
		return fmt.Errorf("the KV holds positions %d to %d, not %d to %d", first, last+1, start, end)
	}
	return nil
}

// Fill implements engine.Filler.
func (e *Engine) Fill(length int) error {
	if e.info.WholeState {
		return errors.ErrUnsupported
	}
	return e.fill(context.Background(), length)
}

// fill makes slot 0 as costly to continue as after a prompt of that length, without computing one.
// It computes the last few positions and adds copies of their cells, since attention's work depends only on the cells' number.
func (e *Engine) fill(ctx context.Context, length int) error {
	const mostComputed = 16
	count := min(mostComputed, length)
	e.Clear(0)
	e.lengths[0] = length - count
	if _, err := e.Compute(ctx, []engine.Span{{Start: length - count, Tokens: e.sampleText(count)}}); err != nil {
		return err
	}
	state, err := e.save(0)
	if err != nil {
		return err
	}
	for range length/count - 1 {
		err := e.restore(e.scratch, length-count, length, state)
		if err == nil {
			_ = llama.MemorySeqCp(e.memory, e.scratch, 0, -1, -1)
		}
		e.remove(e.scratch)
		if err != nil {
			return err
		}
	}
	return nil
}

// sampleText returns tokens of real text, since an unused token's embedding can be all zeros.
func (e *Engine) sampleText(count int) []int32 {
	text := append(e.vocabulary.Tokenize("Once upon a time"), 0)
	return slices.Repeat(text, count/len(text)+1)[:count]
}

// warmUp takes a request's whole path, so that weights are paged in, kernels
// are built, and a set-up that cannot move KV fails now.
func (e *Engine) warmUp(ctx context.Context, format kvtransfer.Format) error {
	// llama.cpp aborts on a byte that a SentencePiece vocabulary lacks. Better now than in a request.
	var everyByte []rune
	for r := rune(0); r < 0x110000; r += max(1, r/64) {
		everyByte = append(everyByte, r)
	}
	sample := append(e.vocabulary.Tokenize(string(everyByte)), 0)
	count := min(kvtransfer.BlockTokens, int(e.info.Capacity.GetContextTokens())-1)
	tokens := slices.Repeat(sample, count/len(sample)+1)[:count]

	defer e.Clear(0)
	_, err := e.Compute(ctx, []engine.Span{{Tokens: tokens}})
	var state []byte
	if err == nil {
		state, err = e.Export(0, 0, count)
	}
	if err == nil {
		e.Clear(0)
		err = e.Import(0, 0, count, state)
	}
	if err == nil {
		_, err = e.Compute(ctx, []engine.Span{{Start: count, Tokens: tokens[:1], Logits: true}})
	}
	if err != nil {
		return fmt.Errorf("warm up: %w", err)
	}
	e.info.BlockBytes = len(state)
	if !e.info.WholeState {
		e.buffers.blockBytes = len(state)
	}
	// A model's metadata does not tell every way in which its state can be laid out.
	if _, _, err := e.converter.parse(state, format); e.converter.refusal == nil {
		e.converter.refusal = err
	}
	return nil
}
