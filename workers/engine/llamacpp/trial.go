package llamacpp

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/workers/engine"
)

const (
	// sampleTokens is how many tokens a trial really computes before its steps.
	sampleTokens = 2
	// A trial's context has room for this many steps.
	mostRounds = 16
)

// trial is a small, short-lived context on an engine's model.
type trial struct {
	engine *Engine
	kvType string
	length int
	tokens []int32
	sample []byte // the state of tokens, at the last positions before length
}

// newTrial needs a convertible model and a length of at least sampleTokens.
func (e *Engine) newTrial(ctx context.Context, c Config, kvType string, length int) (*trial, error) {
	t := &trial{
		engine: &Engine{model: e.model, vocabulary: e.vocabulary, window: e.window, converter: e.converter, info: e.info},
		kvType: kvType,
		length: length,
		// Real text, since an unused token's embedding can be all zeros.
		tokens: append(e.vocabulary.Tokenize("Once upon a time"), make([]int32, sampleTokens)...)[:sampleTokens],
	}
	c.KVType = kvType
	err := t.engine.createContext(c, shape{cells: length + mostRounds, slots: 1, batch: tileTokens})
	if err == nil {
		// Starting late gives recurrent layers and windows the position that fill needs.
		t.engine.lengths[0] = length - sampleTokens
		_, err = t.engine.Compute(ctx, []engine.Span{{Start: length - sampleTokens, Tokens: t.tokens}})
	}
	if err == nil {
		t.sample, err = t.engine.Export(0, 0, length)
	}
	if err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

func (t *trial) close() {
	t.engine.freeContext()
	t.engine.pinned.Unpin()
}

func (t *trial) fill() error { return t.engine.repeat(t.sample, nativeFormat(t.kvType), t.length) }

// Fill implements engine.Filler.
func (e *Engine) Fill(length int) error {
	if e.info.WholeState || e.converter.refusal != nil {
		return errors.ErrUnsupported
	}
	sample, err := e.Export(0, 0, sampleTokens)
	if err != nil {
		return err
	}
	return e.repeat(sample, kvtransfer.FormatOf(e.info.Fingerprint), length)
}

// repeat puts a sample's rows at every position of slot 0. A call then costs what it would after a real prompt.
func (e *Engine) repeat(sample []byte, format kvtransfer.Format, length int) error {
	caches, rest, err := e.converter.parse(sample, format)
	if err != nil {
		return err
	}
	state := append(make([]byte, 0, len(sample)*(length/sampleTokens+1)), sample[:stateHeaderBytes]...)
	for _, cache := range caches {
		state = appendCounts(state, length)
		for position := range length {
			state = append(le.AppendUint32(state, uint32(position)), cache.cells[4:cellBytes]...)
		}
		state = append(state, cache.layers...)
		for _, tensor := range cache.tensors {
			rows := slices.Collect(slices.Chunk(tensor[layerHeaderBytes:], int(le.Uint64(tensor[4:]))))
			state = append(state, tensor[:layerHeaderBytes]...)
			for position := range length {
				state = append(state, rows[position%len(rows)]...)
			}
		}
	}
	state = append(state, rest...)
	if e.window > 0 {
		state = trimWindow(state, length-e.window)
	}
	e.Clear(0)
	return e.Import(0, 0, length, state)
}

func (t *trial) timeStep(ctx context.Context) (time.Duration, error) {
	start := time.Now()
	_, err := t.engine.Compute(ctx, []engine.Span{{Start: t.engine.lengths[0], Tokens: t.tokens[:1], Logits: true}})
	return time.Since(start), err
}
