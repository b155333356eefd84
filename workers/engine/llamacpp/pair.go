package llamacpp

import (
	"context"

	"github.com/baton/baton/workers/engine"
)

// Pair is a prefill and a decode engine on one copy of a model's weights. Each has a context, and so a KV cache, of its own.
type Pair struct {
	prefill, decode *Engine
}

// OpenPair is Open for two engines on one device. The model, its placement and the shares of memory are those of decode.
// prefill gives only the sizes, the threads and the KV type of its context.
func OpenPair(ctx context.Context, prefill, decode Config) (*Pair, error) {
	prefill.Prefill = true
	prefill.setDefaults()
	if err := prefill.validate(); err != nil {
		return nil, err
	}
	partner := &partnerContext{config: prefill, pauser: newPauser()}
	e, err := openWithPartner(ctx, decode, partner)
	if err != nil {
		return nil, err
	}
	return &Pair{prefill: partner.engine, decode: e}, nil
}

// Prefill returns the engine that can pause for the other.
func (p *Pair) Prefill() engine.Pauser { return pausingEngine{p.prefill} }

// Decode returns the other engine. Only the Pair is closed.
func (p *Pair) Decode() *Engine { return p.decode }

// Close frees both contexts and the model.
func (p *Pair) Close() {
	p.prefill.freeContext()
	p.decode.Close()
}

type pausingEngine struct{ *Engine }

// OnPause implements engine.Pauser.
func (e pausingEngine) OnPause(pause func()) { e.pauser.pause = pause }

// partnerContext is the prefill context that a loader makes beside the decode context of a Pair.
type partnerContext struct {
	config       Config
	pauser       *pauser
	kvTypeReason string
	// allocation and engine are set once the context exists.
	allocation allocation
	engine     *Engine
}

// create makes the context on a model. If llama.cpp cannot, the error is an *allocationError.
func (p *partnerContext) create(m *model, a allocation) (err error) {
	params := contextParams(p.config, a)
	params.CbEval = p.pauser.callback
	p.allocation = a
	p.engine, err = newEngine(m, params, a)
	if err == nil {
		p.engine.pauser = p.pauser
	}
	return err
}
