// Package meter times and counts an engine's calls, and learns the worker's costs from them.
package meter

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine"
)

// Engine wraps an engine to time its calls. Costs, Counters, Call and Arrived are safe for concurrent use.
type Engine struct {
	engine.Engine
	// calls goes up at the start and at the end of each call, so it is odd during one.
	calls atomic.Int64
	// tokenTime is the latest Compute's seconds, divided by its tokens.
	tokenTime float64
	// pauses is nil unless the engine shares its device.
	pauses *pauses

	*learning
	// counters is guarded by learning's lock.
	counters *batonv1.Counters
}

// learning is what one engine, or two equal ones on the same device, have learned about their costs.
type learning struct {
	mu      sync.Mutex
	learner cost.Learner
	// costs caches the learner's fit. It is nil once the learner has seen more.
	costs *batonv1.Costs
}

// New returns an Engine that knows no costs until Calibrate.
func New(e engine.Engine) *Engine {
	info := e.Info()
	learner := cost.Learner{
		ChunkTile: info.ChunkTile, BlockBytes: info.BlockBytes, CheckpointSize: info.CheckpointSize, AttendsWholeCache: info.AttendsWholeCache,
	}
	return &Engine{Engine: e, counters: newCounters(), learning: &learning{learner: learner}}
}

// NewTwin returns an Engine that shares the costs of an equally fast one. If each measured itself, the router
// would take their noise for a difference in speed, and the one that it then avoids would never correct that.
func NewTwin(e engine.Engine, twin *Engine) *Engine {
	return &Engine{Engine: e, counters: newCounters(), learning: twin.learning}
}

// OnPause makes the engine share its device. It calls pause before each call that takes time, and between the layers of
// a Compute if it is an engine.Pauser. pause gets the predicted seconds until the next pause, and its own time is not measured.
func (e *Engine) OnPause(pause func(next float64)) {
	e.pauses = &pauses{pause: pause}
	if pauser, ok := e.Engine.(engine.Pauser); ok {
		pauser.OnPause(func() {
			// The time of a pause must not look like a call that hangs.
			e.calls.Add(1)
			defer e.calls.Add(1)
			e.pauses.betweenLayers()
		})
	}
}

func newCounters() *batonv1.Counters {
	return &batonv1.Counters{HandOff: &batonv1.Moved{}, Peer: &batonv1.Moved{}, Disk: &batonv1.Moved{}}
}

// Counters returns a copy of the counts since Calibrate. The generated tokens are left for the caller to fill in.
func (e *Engine) Counters() *batonv1.Counters {
	e.mu.Lock()
	defer e.mu.Unlock()
	return proto.CloneOf(e.counters)
}

// Share returns the part of the latest Compute's seconds that falls to so many of its tokens.
func (e *Engine) Share(tokens int) float64 { return e.tokenTime * float64(tokens) }

// Learn runs update under the lock, and drops the cached fit.
func (e *Engine) Learn(update func(*cost.Learner)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	update(&e.learner)
	e.costs = nil
}

// Costs returns the latest cost model, which must not be changed.
func (e *Engine) Costs() *batonv1.Costs {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.costs == nil {
		e.costs = e.learner.Costs(time.Now())
	}
	return e.costs
}

// Call returns a number that identifies the engine call under way, or 0 between calls.
func (e *Engine) Call() int64 {
	calls := e.calls.Load()
	return calls * (calls % 2)
}

// Export implements engine.Engine.
func (e *Engine) Export(slot, start, end int) ([]byte, error) {
	if e.pauses != nil {
		e.pauses.pause(cost.ExportTime(e.Costs(), end-start))
	}
	e.calls.Add(1)
	defer e.calls.Add(1)
	started := time.Now()
	state, err := e.Engine.Export(slot, start, end)
	if took := time.Since(started); err == nil {
		e.Learn(func(l *cost.Learner) {
			l.Export(end-start, took)
			e.counters.ExportSeconds += took.Seconds()
		})
	}
	return state, err
}

// ExportCheckpoint implements engine.Engine.
func (e *Engine) ExportCheckpoint(slot int) (state []byte, err error) {
	took, err := e.copyCheckpoint(func() error {
		state, err = e.Engine.ExportCheckpoint(slot)
		return err
	})
	e.Learn(func(*cost.Learner) { e.counters.ExportSeconds += took.Seconds() })
	return state, err
}

// ImportCheckpoint implements engine.Engine.
func (e *Engine) ImportCheckpoint(slot, position int, state []byte) error {
	_, err := e.copyCheckpoint(func() error { return e.Engine.ImportCheckpoint(slot, position, state) })
	return err
}

// copyCheckpoint times an engine call that copies a checkpoint in either direction.
func (e *Engine) copyCheckpoint(call func() error) (took time.Duration, err error) {
	if e.pauses != nil {
		e.pauses.pause(e.Costs().GetCheckpointCopy())
	}
	e.calls.Add(1)
	defer e.calls.Add(1)
	started := time.Now()
	err = call()
	took = time.Since(started)
	if err == nil {
		e.Learn(func(l *cost.Learner) { l.CheckpointCopy(took) })
	}
	return took, err
}

// Prepare implements engine.Preparer, also for an engine that has nothing to prepare.
func (e *Engine) Prepare() bool {
	preparer, ok := e.Engine.(engine.Preparer)
	return ok && preparer.Prepare()
}

// SkippedExport counts tokens whose KV was dropped, because saving it would have made streams late.
func (e *Engine) SkippedExport(tokens int) {
	e.Learn(func(*cost.Learner) { e.counters.SkippedExportTokens += int64(tokens) })
}

// Sampled takes in how long it took to sample so many answers of a step.
func (e *Engine) Sampled(answers int, took time.Duration) {
	e.Learn(func(l *cost.Learner) {
		l.Sampling(answers, took)
		e.counters.SamplingSeconds += took.Seconds()
	})
}

// Compute implements engine.Engine.
func (e *Engine) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	if e.pauses != nil {
		e.pauses.beforeCompute(chunkTime(e.Costs(), spans) / float64(1+e.Info().Pauses))
	}
	e.calls.Add(1)
	defer e.calls.Add(1)
	started := time.Now()
	logits, err := e.Engine.Compute(ctx, spans)
	if err != nil {
		return nil, err
	}
	took := time.Since(started)
	if e.pauses != nil {
		took -= e.pauses.total
	}
	step := cost.Step{Sequences: len(spans)}
	tokens := 0
	pairs := 0.0
	for _, span := range spans {
		count := len(span.Tokens)
		tokens += count
		pairs += cost.Pairs(span.Start, count)
		step.Context += span.Start
		step.Drafts += count - 1
		step.DraftPairs += cost.Pairs(span.Start, count-1)
	}
	e.tokenTime = took.Seconds() / float64(tokens)
	e.Learn(func(l *cost.Learner) {
		e.counters.EngineSeconds += took.Seconds()
		if spans[0].IsStep() {
			l.Step(step, took)
			e.counters.Steps++
			e.counters.StepSequences += int64(len(spans))
		} else {
			l.Chunk(tokens, pairs, took)
			e.counters.PromptTokens += int64(tokens)
		}
	})
	return logits, nil
}

func chunkTime(costs *batonv1.Costs, spans []engine.Span) (seconds float64) {
	for _, span := range spans {
		seconds += cost.PrefillTime(costs, span.Start, span.Start+len(span.Tokens), len(span.Tokens))
	}
	return seconds
}

// Import implements engine.Engine.
func (e *Engine) Import(slot, start, end int, state []byte) error {
	if e.pauses != nil {
		e.pauses.pause(e.Costs().GetImportToken() * float64(end-start))
	}
	e.calls.Add(1)
	defer e.calls.Add(1)
	started := time.Now()
	err := e.Engine.Import(slot, start, end, state)
	if now := time.Now(); err == nil {
		e.Learn(func(l *cost.Learner) { l.Import(now, end-start, now.Sub(started)) })
	}
	return err
}

// Arrived takes in how long a block took to come from the disk or from another worker.
func (e *Engine) Arrived(b kvtransfer.Block) {
	e.Learn(func(l *cost.Learner) {
		l.Arrival(time.Now(), b.Tokens(), b.Arrival)
		var moved *batonv1.Moved
		switch b.Origin {
		case kvtransfer.Memory:
			return
		case kvtransfer.Disk:
			moved = e.counters.GetDisk()
		case kvtransfer.Peer:
			moved = e.counters.GetPeer()
		case kvtransfer.Job:
			moved = e.counters.GetHandOff()
		}
		moved.Bytes += int64(cmp.Or(b.WireBytes, len(b.Data)))
		moved.Seconds += b.Took.Seconds()
	})
}
