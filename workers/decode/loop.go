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
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/line"
	"github.com/baton/baton/workers/internal/sampling"
)

// Config is what a Worker is made of.
type Config struct {
	line.Kit
	Incarnation string
	// Chunk is the most prompt tokens computed between two steps of running streams, as sched.ChunkLimit takes it.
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
	saver      saver

	streams, generated atomic.Int64
	requests           [3]atomic.Int64 // by class
}

// New returns a worker that works for as long as ctx lasts, once Run is called.
func New(ctx context.Context, c Config) *Worker {
	sequences := line.New[*sequence](c.Kit)
	return &Worker{
		line: sequences, ctx: ctx, config: c, info: c.Engine.Info(), saver: saver{line: sequences},
		speculator: speculator{target: c.Engine, model: c.Draft, most: cmp.Or(c.Engine.Info().MostDrafts, sched.MaxDrafts), log: c.Log},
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
			s.begun.Store(true)
			if s.awaiting {
				s.beginHandOff()
			}
		}
		imported := w.importBlocks(turn.Seated)
		stepped := !w.promptsGoFirst(turn.Seated) && w.step(turn.Seated)
		if !stepped {
			// No stream is between two tokens, or all wait for prompts anyway.
			w.saver.beginGap(nil)
		}
		w.saver.saveNew(turn.Seated)
		defer w.saver.spend(time.Now())
		return w.prefill(turn.Seated) || w.speculator.catchUp(w.ctx, turn.Seated) || stepped || imported
	})
}

func (w *Worker) importLimit(seated []*sequence) int {
	if !slices.ContainsFunc(seated, (*sequence).Fed) {
		return sched.ImportBytes
	}
	costs := w.config.Engine.Costs()
	step, itl := pace(costs, seated)
	return sched.ImportLimit(costs, w.info.BlockBytes/kvtransfer.BlockTokens, step, itl)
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
	return cost.StepTime(costs, len(sequences), context), itl
}

// promptsGoFirst holds the streams back while there is a prompt to compute, unless one is ready for its first token.
func (w *Worker) promptsGoFirst(seated []*sequence) bool {
	return w.config.Chunk == sched.Unchunked &&
		slices.ContainsFunc(seated, func(s *sequence) bool { return !s.Gone() && s.Computes() && !s.Fed() && s.Cached < s.Needs() }) &&
		!slices.ContainsFunc(seated, func(s *sequence) bool { return s.canStep() && !s.Streaming() })
}

func (w *Worker) prefill(seated []*sequence) bool {
	did, failed, err := w.line.Prefill(w.ctx, seated, func(start int) int {
		batch, costs := int(w.info.Capacity.GetBatchTokens()), w.config.Engine.Costs()
		streams := slices.DeleteFunc(slices.Clone(seated), func(s *sequence) bool { return !s.canStep() && !s.awaiting })
		step, itl := pace(costs, streams)
		return sched.ChunkLimit(costs, w.config.Chunk, start, batch, len(streams), step+w.saver.spent, itl)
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
			w.saver.saveAll(s)
		}
		spans[i] = engine.Span{Slot: s.Slot, Start: s.Cached, Tokens: slices.Concat(s.tokens[s.Cached:], drafts[i]), Logits: true, Drafts: len(drafts[i])}
	}
	logits, err := w.config.Engine.Compute(w.ctx, spans)
	w.saver.beginGap(batch)
	for i, s := range batch {
		s.Tally.Energy.Add(w.line.Joules(len(spans[i].Tokens)))
		if err != nil {
			s.fail(fmt.Errorf("decode step failed: %w", err))
		}
	}
	if err == nil {
		w.sample(batch, drafts, logits)
	}
	return true
}

// sample draws the step's tokens in parallel, and then hands them out in the batch's order.
func (w *Worker) sample(batch []*sequence, drafts [][]int32, logits [][]float32) {
	draws := make([]sampling.Draw, 0, len(batch))
	for i, s := range batch {
		for _, answer := range s.sampledAnswers() {
			draws = append(draws, sampling.Draw{Sampler: answer.sampler, Logits: logits[i], Drafts: drafts[i]})
		}
	}
	started := time.Now()
	sampling.DrawAll(draws)
	w.config.Engine.Sampled(len(draws), time.Since(started))

	for _, s := range batch {
		count := len(s.sampledAnswers())
		if s.atFirstToken() {
			w.begin(s, draws[:count])
		} else {
			w.advance(s, draws[0])
		}
		draws = draws[count:]
	}
}

// advance hands out a running answer's tokens, and takes back the drafts that were wrong.
func (w *Worker) advance(s *sequence, draw sampling.Draw) {
	computed, accepted := s.Cached+len(draw.Drafts)+1, 0
	s.drafted += len(draw.Drafts)
	for i, token := range draw.Tokens {
		if s.ended {
			break
		}
		if i > 0 {
			accepted++
			s.accepted++
		}
		s.Cached++
		s.unsent = s.unsent || len(draw.Drafts) > 0
		s.emit(token)
	}
	if draw.Err != nil && !s.ended {
		s.fail(draw.Err)
	}
	if s.Cached < computed && !s.Broken {
		if err := w.config.Engine.Truncate(s.Slot, s.Cached); err != nil {
			s.fail(fmt.Errorf("take back drafted tokens: %w", err))
		}
	}
	w.speculator.settle(s, len(draw.Drafts), accepted)
}

// begin gives each of the prompt's answers its first token.
func (w *Worker) begin(s *sequence, draws []sampling.Draw) {
	s.Cached++
	s.Tally.Computed++
	s.firstStep = time.Since(s.Tally.Ready)
	for i, answer := range s.answers {
		if draws[i].Err != nil {
			answer.fail(draws[i].Err)
		} else {
			answer.emit(draws[i].Tokens[0])
		}
	}
	if err := w.saver.copyPrompt(s); err != nil {
		s.fail(fmt.Errorf("export the prompt's KV for its other answers: %w", err))
	}
}
