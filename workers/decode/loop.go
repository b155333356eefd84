// Package decode is the worker that generates tokens. Between two steps of its
// batch it imports the KV that has arrived, and prefills one chunk itself.
package decode

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/baton/baton/kvtransfer"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/line"
)

// Config is what a Worker is made of.
type Config struct {
	line.Kit
	Incarnation string
	// Chunk is the most prompt tokens computed between two steps of running streams, as policy.ChunkLimit takes it.
	Chunk int
	// Speculate allows guessing tokens ahead: by lookup, and with Draft if that is set.
	Speculate bool
	Draft     *draft.Model
	Log       *slog.Logger
}

// Worker is a DecodeService.
type Worker struct {
	batonv1.UnimplementedDecodeServiceServer
	line       *line.Line[*sequence]
	ctx        context.Context
	config     Config
	info       engine.Info
	speculator speculator

	streams, generated atomic.Int64
	requests           [3]atomic.Int64 // by class
}

// New returns a worker that works for as long as ctx lasts, once Run is called.
func New(ctx context.Context, c Config) *Worker {
	return &Worker{
		line: line.New[*sequence](c.Kit), ctx: ctx, config: c, info: c.Engine.Info(),
		speculator: speculator{target: c.Engine, model: c.Draft, most: cmp.Or(c.Engine.Info().MostDrafts, policy.MaxDrafts), log: c.Log},
	}
}

// Report is safe for concurrent use.
func (w *Worker) Report() (*batonv1.Load, *batonv1.Work) {
	load, work := w.line.Report()
	work.Totals.GeneratedTokens = w.generated.Load()
	for i := range w.requests {
		work.Totals.Requests = append(work.Totals.Requests, w.requests[i].Load())
	}
	return load, work
}

// Busy reports whether any gateway is yet to get its last token.
func (w *Worker) Busy() bool { return w.streams.Load() > 0 }

// Run is the worker's loop.
func (w *Worker) Run() {
	w.line.Run(w.ctx, func(turn line.Turn[*sequence]) bool {
		for _, s := range turn.Preempted {
			s.preemptions++
			s.unsent = true
			if s.handOff != nil {
				s.endHandOff(true)
			}
		}
		for _, s := range turn.Admitted {
			if s.begun.Store(true); s.awaiting {
				s.beginHandOff()
			}
		}
		imported := w.importBlocks(turn.Seated)
		stepped := !w.promptsGoFirst(turn.Seated) && w.step(turn.Seated)
		for _, s := range turn.Seated {
			s.save()
		}
		return w.prefill(turn.Seated) || w.speculator.catchUp(w.ctx, turn.Seated) || stepped || imported
	})
}

func (w *Worker) importLimit(seated []*sequence) int {
	if !slices.ContainsFunc(seated, (*sequence).Fed) {
		return policy.ImportBytes
	}
	costs := w.config.Engine.Costs()
	step, itl := pace(costs, seated)
	return policy.ImportLimit(costs, w.info.BlockBytes/kvtransfer.BlockTokens, step, itl)
}

func (w *Worker) importBlocks(seated []*sequence) bool {
	did, copied := w.line.Feed(seated, w.importLimit(seated)), false
	for _, s := range seated {
		if s.handOff != nil && !s.Fed() {
			s.endHandOff(false)
		}
		// One copy in a turn, since it is a whole prompt.
		if s.copy != nil && s.copy.state != nil && !s.Gone() && !copied {
			w.importCopy(s)
			copied = true
		}
	}
	return did || copied
}

func (w *Worker) importCopy(s *sequence) {
	state := s.copy.state
	s.copy = nil
	if err := w.config.Engine.Import(s.Slot, 0, s.prompt, state); err != nil {
		s.fail(fmt.Errorf("import the prompt's KV for another answer: %w", err))
	} else {
		s.Cached, s.Saved = s.prompt, s.chain.Boundary(s.prompt)
	}
}

// pace returns the predicted time of the sequences' step, and their tightest ITL objective.
func pace(costs *batonv1.Costs, sequences []*sequence) (step, itl float64) {
	context := 0
	for _, s := range sequences {
		context, itl = context+s.Cached, line.Tighter(itl, s.Urgency)
	}
	return policy.StepTime(costs, len(sequences), context), itl
}

// promptsGoFirst holds the streams back while there is a prompt to compute, unless one is ready for its first token.
func (w *Worker) promptsGoFirst(seated []*sequence) bool {
	return w.config.Chunk == policy.Unchunked &&
		slices.ContainsFunc(seated, func(s *sequence) bool { return !s.Gone() && s.Computes() && !s.Fed() && s.Cached < s.Needs() }) &&
		!slices.ContainsFunc(seated, func(s *sequence) bool { return s.canStep() && !s.Streaming() })
}

func (w *Worker) prefill(seated []*sequence) bool {
	did, failed, err := w.line.Prefill(w.ctx, seated, func(start int) int {
		batch, costs := int(w.info.Capacity.GetBatchTokens()), w.config.Engine.Costs()
		streams := slices.DeleteFunc(slices.Clone(seated), func(s *sequence) bool { return !s.canStep() && !s.awaiting })
		step, itl := pace(costs, streams)
		return policy.ChunkLimit(costs, w.config.Chunk, start, batch, len(streams), step, itl)
	})
	for _, s := range failed {
		s.fail(fmt.Errorf("local prefill failed: %w", err))
	}
	return did
}

func (w *Worker) step(seated []*sequence) bool {
	batch := slices.DeleteFunc(slices.Clone(seated), func(s *sequence) bool { return !s.canStep() })
	if len(batch) == 0 {
		return false
	}
	drafts := w.speculator.draft(w.ctx, batch)
	spans := make([]engine.Span, len(batch))
	for i, s := range batch {
		if w.info.WholeState && !s.Streaming() {
			// The step leaves no way back to the prompt's state.
			w.line.Save(s, s.Cached)
		}
		spans[i] = engine.Span{Slot: s.Slot, Start: s.Cached, Tokens: slices.Concat(s.tokens[s.Cached:], drafts[i]), Logits: true, Drafts: len(drafts[i])}
	}
	logits, err := w.config.Engine.Compute(w.ctx, spans)
	for i, s := range batch {
		s.Tally.Energy.Add(w.line.Joules(len(spans[i].Tokens)))
		switch {
		case err != nil:
			s.fail(fmt.Errorf("decode step failed: %w", err))
		case s.Streaming() || s.resumed:
			w.advance(s, drafts[i], logits[i])
		default:
			w.begin(s, logits[i])
		}
	}
	return true
}

// advance samples as a plain step would, and goes on for as long as that gives the drafted token.
// So drafts change no token, whatever the parameters.
func (w *Worker) advance(s *sequence, drafts []int32, logits []float32) {
	size, end, accepted := len(logits)/(len(drafts)+1), s.Cached+len(drafts)+1, 0
	s.drafted += len(drafts)
	for {
		s.Cached++
		s.unsent = s.unsent || len(drafts) > 0
		s.sample(logits[accepted*size:][:size])
		if s.ended || accepted == len(drafts) || s.tokens[len(s.tokens)-1] != drafts[accepted] {
			break
		}
		accepted++
		s.accepted++
	}
	if s.Cached < end {
		if err := w.config.Engine.Truncate(s.Slot, s.Cached); err != nil {
			s.fail(fmt.Errorf("take back drafted tokens: %w", err))
		}
	}
	w.speculator.settle(s, len(drafts), accepted)
}

// begin gives each of the prompt's answers its first token.
func (w *Worker) begin(s *sequence, logits []float32) {
	s.Cached++
	s.Tally.Computed++
	s.firstStep = time.Since(s.Tally.Ready)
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
