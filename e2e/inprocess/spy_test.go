package inprocess

import (
	"context"
	"sync"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

// spy passes calls on to a real engine, and counts them.
type spy struct {
	engine.Engine
	ctx context.Context

	mu      sync.Mutex
	hooks   hooks
	seen    counts
	lengths map[int]int
}

// hooks run before the engine's call. An error takes the call's place.
type hooks struct {
	compute     func(context.Context, []engine.Span) error
	imports     func(start int, state []byte) error
	checkpoints func(state []byte) error
	// logits runs after the call, and may change them.
	logits func(engine.Span, []float32)
}

type counts struct {
	calls, computed, imported int
	widestBatch               int // in sequences
	resident, mostResident    int // in tokens
	// exported counts the tokens since the latest step.
	exported, mostExportedInAGap int
}

func (s *spy) set(h hooks) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hooks = h
}

func (s *spy) current() hooks {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hooks
}

func (s *spy) counts() counts {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.seen
}

func (s *spy) forgetWarmUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen = counts{resident: s.seen.resident}
}

func (s *spy) Truncate(slot, length int) error {
	s.mu.Lock()
	s.setLength(slot, length)
	s.mu.Unlock()
	return s.Engine.Truncate(slot, length)
}

func (s *spy) setLength(slot, length int) {
	if s.lengths == nil {
		s.lengths = map[int]int{}
	}
	s.seen.resident += length - s.lengths[slot]
	s.seen.mostResident = max(s.seen.mostResident, s.seen.resident)
	s.lengths[slot] = length
}

func (s *spy) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	s.mu.Lock()
	s.seen.calls++
	if spans[0].IsStep() {
		s.seen.exported = 0
	}
	s.seen.widestBatch = max(s.seen.widestBatch, len(spans))
	for _, span := range spans {
		s.seen.computed += len(span.Tokens)
		s.setLength(span.Slot, span.Start+len(span.Tokens))
	}
	hook, steer := s.hooks.compute, s.hooks.logits
	s.mu.Unlock()
	if hook != nil {
		if err := hook(ctx, spans); err != nil {
			return nil, err
		}
	}
	logits, err := s.Engine.Compute(ctx, spans)
	for i := range logits {
		if steer != nil && spans[i].Logits {
			steer(spans[i], logits[i])
		}
	}
	return logits, err
}

// say makes the model of the next prompt want to write text and then end. A grammar can still overrule it.
func (s *spy) say(text string) {
	first := -1
	s.set(hooks{logits: func(span engine.Span, logits []float32) {
		if first < 0 {
			first = span.Start + len(span.Tokens) - span.Drafts - 1
		}
		if at := span.Start + len(span.Tokens) - span.Drafts - 1 - first; at < len(text) {
			logits[text[at]] += 1000
		} else {
			logits[testkit.EndToken] += 1000
		}
	}})
}

func (s *spy) Import(slot, start, end int, state []byte) error {
	if hook := s.current().imports; hook != nil {
		if err := hook(start, state); err != nil {
			return err
		}
	}
	s.mu.Lock()
	s.seen.imported += end - start
	s.setLength(slot, end)
	s.mu.Unlock()
	return s.Engine.Import(slot, start, end, state)
}

func (s *spy) ImportCheckpoint(slot, position int, state []byte) error {
	if hook := s.current().checkpoints; hook != nil {
		if err := hook(state); err != nil {
			return err
		}
	}
	return s.Engine.ImportCheckpoint(slot, position, state)
}

func (s *spy) Export(slot, start, end int) ([]byte, error) {
	s.mu.Lock()
	s.seen.exported += end - start
	s.seen.mostExportedInAGap = max(s.seen.mostExportedInAGap, s.seen.exported)
	s.mu.Unlock()
	return s.Engine.Export(slot, start, end)
}

func (s *spy) Clear(slot int) {
	s.Engine.Clear(slot)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setLength(slot, 0)
}

// gate holds the engine inside one call.
type gate struct {
	reached chan context.Context
	open    func()
}

// holdAt holds the first call that computes a position at or past the given one.
func (s *spy) holdAt(position int) gate {
	opened := make(chan struct{})
	g := gate{reached: make(chan context.Context, 1), open: sync.OnceFunc(func() { close(opened) })}
	s.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
		if spans[0].Start+len(spans[0].Tokens) > position {
			s.set(hooks{})
			g.reached <- ctx
			select {
			case <-opened:
			case <-s.ctx.Done():
			}
		}
		return nil
	}})
	return g
}

// await returns the held call's context.
func (g gate) await(t *testing.T) context.Context {
	t.Helper()
	return testkit.Receive(t, "the engine call", g.reached)
}
