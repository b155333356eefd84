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

// Engine is an engine that is timed. Costs, Counters, Call, ChunkAge and Arrived are safe for concurrent use.
type Engine struct {
	engine.Engine
	// chunkStart is nil between prefill calls.
	chunkStart atomic.Pointer[time.Time]
	// calls is odd during a call.
	calls atomic.Int64
	// tokenTime is the latest call's, for each of its tokens.
	tokenTime float64

	mu       sync.Mutex
	counters *batonv1.Counters
	learner  cost.Learner
	costs    *batonv1.Costs // nil once there is more to learn from
}

// New knows no costs until Seed.
func New(e engine.Engine) *Engine {
	info := e.Info()
	learner := cost.Learner{LeastChunk: info.LeastChunk, BlockBytes: info.BlockBytes, WholeState: info.WholeState, AttendsWholeCache: info.AttendsWholeCache}
	return &Engine{Engine: e, counters: noCounts(), learner: learner}
}

func noCounts() *batonv1.Counters {
	return &batonv1.Counters{HandOff: &batonv1.Moved{}, Peer: &batonv1.Moved{}, Disk: &batonv1.Moved{}}
}

// Counters returns a copy of what has been done since Seed, without the generated tokens.
func (e *Engine) Counters() *batonv1.Counters {
	e.mu.Lock()
	defer e.mu.Unlock()
	return proto.CloneOf(e.counters)
}

// Share returns the seconds of the latest call that fall to so many of its tokens.
func (e *Engine) Share(tokens int) float64 { return e.tokenTime * float64(tokens) }

// learn calls from under the lock.
func (e *Engine) learn(from func(*cost.Learner)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	from(&e.learner)
	e.costs = nil
}

// Costs returns the latest, which must not be changed.
func (e *Engine) Costs() *batonv1.Costs {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.costs == nil {
		e.costs = e.learner.Costs(time.Now())
	}
	return e.costs
}

// Call names the engine call that is under way. It is 0 between calls.
func (e *Engine) Call() int64 {
	calls := e.calls.Load()
	return calls * (calls % 2)
}

// Export implements engine.Engine.
func (e *Engine) Export(slot, start, end int) ([]byte, error) {
	e.calls.Add(1)
	defer e.calls.Add(1)
	started := time.Now()
	state, err := e.Engine.Export(slot, start, end)
	if took := time.Since(started); err == nil {
		e.learn(func(l *cost.Learner) {
			l.Export(end-start, took)
			e.counters.ExportSeconds += took.Seconds()
		})
	}
	return state, err
}

// Prepare implements engine.Preparer, also for an engine that has nothing to prepare.
func (e *Engine) Prepare() bool {
	preparer, ok := e.Engine.(engine.Preparer)
	return ok && preparer.Prepare()
}

// SkippedExport counts tokens whose KV was dropped, because saving it would have made streams late.
func (e *Engine) SkippedExport(tokens int) {
	e.learn(func(*cost.Learner) { e.counters.SkippedExportTokens += int64(tokens) })
}

// Sampled takes in how long it took to sample so many answers of a step.
func (e *Engine) Sampled(answers int, took time.Duration) {
	e.learn(func(l *cost.Learner) {
		l.Sampling(answers, took)
		e.counters.SamplingSeconds += took.Seconds()
	})
}

// Compute implements engine.Engine. A call with logits counts as a step.
func (e *Engine) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	e.calls.Add(1)
	defer e.calls.Add(1)
	started := time.Now()
	if !spans[0].Logits {
		e.chunkStart.Store(&started)
		defer e.chunkStart.Store(nil)
	}
	logits, err := e.Engine.Compute(ctx, spans)
	if err != nil {
		return nil, err
	}
	took, step, tokens, pairs := time.Since(started), cost.Step{Sequences: len(spans)}, 0, 0.0
	for _, span := range spans {
		count := len(span.Tokens)
		tokens, pairs = tokens+count, pairs+cost.Pairs(span.Start, count)
		step.Context, step.Drafts, step.DraftPairs = step.Context+span.Start, step.Drafts+count-1, step.DraftPairs+cost.Pairs(span.Start, count-1)
	}
	e.tokenTime = took.Seconds() / float64(tokens)
	e.learn(func(l *cost.Learner) {
		e.counters.EngineSeconds += took.Seconds()
		if spans[0].Logits {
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

// ChunkAge returns for how long a prefill call has been under way.
func (e *Engine) ChunkAge() time.Duration {
	if started := e.chunkStart.Load(); started != nil {
		return time.Since(*started)
	}
	return 0
}

// Import implements engine.Engine.
func (e *Engine) Import(slot, start, end int, state []byte) error {
	e.calls.Add(1)
	defer e.calls.Add(1)
	started := time.Now()
	err := e.Engine.Import(slot, start, end, state)
	if now := time.Now(); err == nil {
		e.learn(func(l *cost.Learner) { l.Import(now, end-start, now.Sub(started)) })
	}
	return err
}

// Arrived takes in how long a block took to come.
func (e *Engine) Arrived(b kvtransfer.Block) {
	e.learn(func(l *cost.Learner) {
		l.Arrival(time.Now(), b.Tokens(), b.Arrival)
		moved := [...]*batonv1.Moved{kvtransfer.Disk: e.counters.GetDisk(), kvtransfer.Peer: e.counters.GetPeer(), kvtransfer.Job: e.counters.GetHandOff()}[b.Origin]
		if moved != nil {
			moved.Bytes += int64(cmp.Or(b.WireBytes, len(b.Data)))
			moved.Seconds += b.Took.Seconds()
		}
	})
}
