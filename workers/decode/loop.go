// Package decode is the worker that generates tokens. Between two steps of its
// batch it imports the KV that has arrived, and prefills one chunk itself.
package decode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/rpc"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/line"
)

// importBytesPerTurn keeps a burst of blocks from stalling the running streams.
const importBytesPerTurn = 64 << 20

// Config is what a Worker is made of.
type Config struct {
	Engine      engine.Engine
	Model       kvtransfer.Model
	Store       *kvtransfer.Store
	Peers       *rpc.Pool
	Incarnation string
	// Chunk is the most prompt tokens computed between two steps of running streams.
	Chunk int
	// Wake must also be raised when Store changes.
	Wake line.Signal
	// Changed is told when the load may differ.
	Changed func()
}

// Worker is a DecodeService.
type Worker struct {
	batonv1.UnimplementedDecodeServiceServer
	*line.Line[*sequence]
	ctx    context.Context
	config Config
}

// New returns a worker that works for as long as ctx lasts, once Run is called.
func New(ctx context.Context, c Config) *Worker {
	return &Worker{Line: line.New[*sequence](c.Engine, c.Wake, c.Changed), ctx: ctx, config: c}
}

// Run is the worker's loop.
func (w *Worker) Run() {
	w.Line.Run(w.ctx, func(turn line.Turn[*sequence]) bool {
		for _, s := range turn.Preempted {
			s.account.preemptions++
			s.account.unsent = true
			if s.awaiting {
				s.stopAwaiting(errors.New("older requests needed its KV space during the hand-off"))
			}
		}
		for _, s := range turn.Admitted {
			if s == s.answers[0] {
				s.account.ready = time.Now()
			}
			if s.awaiting {
				s.handoff.reserved.Raise()
			}
		}
		imported := w.importBlocks(turn.Seated)
		stepped := w.step(turn.Seated)
		return w.prefill(turn.Seated) || stepped || imported
	})
}

func (w *Worker) importBlocks(seated []*sequence) (did bool) {
	budget := importBytesPerTurn
	for _, s := range seated {
		if s.copy != nil && s.copy.state != nil && !s.Gone() && budget > 0 {
			budget -= w.importCopy(s)
			did = true
		}
		for s.awaiting && !s.Gone() && budget > 0 {
			size, progressed := w.importBlock(s)
			if !progressed {
				break
			}
			budget -= size
			did = true
		}
	}
	return did
}

func (w *Worker) importCopy(s *sequence) (size int) {
	state := s.copy.state
	s.copy = nil
	if err := w.config.Engine.Import(s.Slot, 0, s.prompt, state); err != nil {
		s.fail(fmt.Errorf("import the prompt's KV for another answer: %w", err))
	} else {
		s.Cached = s.prompt
	}
	return len(state)
}

func (w *Worker) importBlock(s *sequence) (size int, progressed bool) {
	// Looked at before the queue, so that every block that did arrive is used.
	over := false
	select {
	case <-s.handoff.over:
		over = true
	default:
	}
	block, ok := s.handoff.blocks.Peek()
	if !ok {
		if over {
			s.stopAwaiting(s.handoff.err)
		}
		return 0, over
	}
	if err := w.config.Engine.Import(s.Slot, block.Start, block.End, block.Data); err != nil {
		s.stopAwaiting(fmt.Errorf("import KV: %w", err))
		return len(block.Data), true
	}
	s.handoff.blocks.Pop()
	s.Cached = block.End
	a := &s.account
	a.ready = time.Now()
	a.kvBytes += len(block.Data)
	a.remotePrefill, a.transfer = block.Prefill, max(0, a.ready.Sub(block.Computed))
	if s.canStep() {
		s.stopAwaiting(nil)
	}
	return len(block.Data), true
}

func (w *Worker) prefill(seated []*sequence) bool {
	limit := int(w.config.Engine.Info().Capacity.GetBatchTokens())
	if slices.ContainsFunc(seated, func(s *sequence) bool { return s.canStep() || s.awaiting }) {
		limit = min(limit, w.config.Chunk)
	}
	started := time.Now()
	sequences, spans, err := line.ComputeChunk(w.ctx, w.config.Engine, seated, limit)
	for i, s := range sequences {
		if err != nil {
			s.fail(fmt.Errorf("local prefill failed: %w", err))
			continue
		}
		a := &s.account
		a.promptComputed += max(0, min(s.Cached, s.prompt)-spans[i].Start)
		if a.localStart.IsZero() {
			a.localStart = started
		}
		a.localEnd = time.Now()
		a.ready = a.localEnd
	}
	return len(sequences) > 0
}

func (w *Worker) step(seated []*sequence) bool {
	var batch []*sequence
	var spans []engine.Span
	for _, s := range seated {
		if s.canStep() {
			batch = append(batch, s)
			spans = append(spans, engine.Span{Slot: s.Slot, Start: s.Cached, Tokens: s.tokens[s.Cached:], Logits: true})
		}
	}
	if len(batch) == 0 {
		return false
	}
	logits, err := w.config.Engine.Compute(w.ctx, spans)
	for i, s := range batch {
		if err != nil {
			s.fail(fmt.Errorf("decode step failed: %w", err))
		} else {
			w.advance(s, logits[i])
		}
	}
	return true
}

func (w *Worker) advance(s *sequence, logits []float32) {
	if s.Cached < s.prompt {
		s.account.promptComputed++
	}
	s.Cached++
	if s.generated() > 0 {
		s.sample(logits)
		return
	}
	for _, answer := range s.answers {
		answer.sample(logits)
	}
	// Through host memory, so that it outlasts this answer and the others need no slot yet.
	if i := slices.IndexFunc(s.answers[1:], func(later *sequence) bool { return !later.Gone() }); i >= 0 {
		var err error
		if s.answers[1+i].copy.state, err = w.config.Engine.Export(s.Slot, 0, s.prompt); err != nil {
			s.fail(fmt.Errorf("export the prompt's KV for its other answers: %w", err))
		}
	}
}
