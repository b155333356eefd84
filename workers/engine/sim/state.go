package sim

import (
	"context"
	"fmt"
	"time"

	"github.com/baton/baton/kvtransfer"
)

// Export implements engine.Engine.
func (e *Engine) Export(slot, start, end int) ([]byte, error) {
	began := time.Now()
	if slot < 0 || slot >= len(e.slots) || start < 0 || end <= start || end > len(e.slots[slot].tokens) {
		return nil, fmt.Errorf("slot %d does not hold positions %d to %d", slot, start, end)
	}
	s := &e.slots[slot]
	state := e.codec.encode(e.kvType, run{start, s.at(start), s.tokens[start:end]})
	return state, e.pacer.wait(context.Background(), began, moving(float64(end-start)*e.trueBytes, e.times.exportRate))
}

// Import implements engine.Engine. Unlike a real engine, it refuses KV that followed other tokens.
func (e *Engine) Import(slot, start, end int, state []byte) error {
	began := time.Now()
	if err := e.checkAppend(slot, start, end); err != nil {
		return err
	}
	if err := e.checkRoom(end - start); err != nil {
		return err
	}
	s := &e.slots[slot]
	r, err := e.codec.decode(e.kvType, state)
	switch {
	case err != nil:
		return err
	case r.start != start || len(r.tokens) != end-start:
		return fmt.Errorf("the KV holds positions %d to %d, not %d to %d", r.start, r.start+len(r.tokens), start, end)
	case r.before != s.last:
		return fmt.Errorf("the KV of positions %d to %d continues other tokens than slot %d holds", start, end, slot)
	}
	for _, token := range r.tokens {
		s.add(token)
	}
	e.held += end - start
	return e.pacer.wait(context.Background(), began, moving(float64(end-start)*e.trueBytes, e.times.importRate))
}

// Convert implements engine.Engine. Rotation changes nothing here.
func (e *Engine) Convert(state []byte, from, to kvtransfer.Format) ([]byte, error) {
	source, target := kvTypes[from.Type], kvTypes[to.Type]
	if source == 0 || target == 0 {
		return nil, fmt.Errorf("KV converts between f16 and q8_0, not from %q to %q", from.Type, to.Type)
	}
	r, err := e.codec.decode(source, state)
	if err != nil {
		return nil, err
	}
	return e.codec.encode(target, r), nil
}
