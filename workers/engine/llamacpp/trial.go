package llamacpp

import (
	"context"
	"time"

	"github.com/baton/baton/workers/engine"
)

// sampleTokens is how many tokens a trial computes to compare the KV types.
const sampleTokens = 2

// trial is a small, short-lived context on an engine's model, in one KV type.
type trial struct {
	engine *Engine
	sample []byte // the state of sampleTokens tokens
}

// newTrial has room for a context of that length, and for the calls that are timed after it.
func (e *Engine) newTrial(ctx context.Context, c Config, kvType string, length int) (*trial, error) {
	t := &trial{engine: &Engine{model: e.model, vocabulary: e.vocabulary, window: e.window, info: e.info}}
	s := shape{quantized: kvType == kvQ8, cells: length + mostRounds + timedChunks*tileTokens, slots: 1, batch: tileTokens}
	params := contextParams(c, s)
	// The cells that fill adds all lie within the sliding window, so its cache needs room for them.
	params.SwaFull = 1
	err := t.engine.createContext(params, s)
	if err == nil {
		_, err = t.engine.Compute(ctx, []engine.Span{{Tokens: e.sampleText(sampleTokens)}})
	}
	if err == nil {
		t.sample, err = t.engine.Export(0, 0, sampleTokens)
	}
	if err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

// close leaves the model to the engine that owns it.
func (t *trial) close() {
	t.engine.freeContext()
	t.engine.pinned.Unpin()
}

// time continues the context with so many tokens: one for a step, or more for a prefill chunk.
func (t *trial) time(ctx context.Context, tokens int) (time.Duration, error) {
	span := engine.Span{Start: t.engine.lengths[0], Tokens: t.engine.sampleText(tokens), Logits: tokens == 1}
	start := time.Now()
	_, err := t.engine.Compute(ctx, []engine.Span{span})
	return time.Since(start), err
}
