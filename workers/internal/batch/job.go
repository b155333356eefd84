package batch

import (
	"fmt"
	"math"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/meter"
	"github.com/baton/baton/workers/internal/session"
)

// job is a prefill job: it computes a prompt's KV without the last token, and offers the blocks to a decode worker. It never samples.
type job struct {
	sequence
	engine *meter.Engine
	lease  *session.Lease
	blocks *session.BlockJob
}

func newJob(w *Worker, lease *session.Lease) (*job, error) {
	tokens := int(lease.Request.GetTokenCount())
	if err := engine.CheckLength(int(w.config.Capacity.GetContextTokens()), tokens); err != nil {
		return nil, err
	}
	kv := w.config.Loader.New(lease.Context(), lease.Request.GetCache())
	blocks, err := session.NewBlockJob(lease, session.BlockJobConfig{
		Sender:        w.config.Sender,
		Refs:          kv.Refs,
		CheckTokens:   func(tokens []int32) error { return engine.CheckTokens(w.engine, tokens) },
		TokensArrived: w.config.Wake.Raise,
	})
	if err != nil {
		return nil, err
	}
	j := &job{sequence: sequence{ctx: lease.Context(), kv: kv}, engine: w.engine, lease: lease, blocks: blocks}
	kv.Chain = blocks.Chain()
	if kv.Chain.Len() == 0 {
		j.awaits = sched.PromptTokens
	}
	j.register(j, tokens+1, 0)
	return j, nil
}

func (j *job) admitted() {
	trace.SpanFromContext(j.ctx).AddEvent("seated")
	if j.awaits != sched.PromptTokens {
		j.prefillHere()
	}
}

// load looks whether the pull has brought the prompt.
func (j *job) load(*int) {
	j.kv.Chain = j.blocks.Chain()
	if j.kv.Chain.Len() > 0 {
		j.prefillHere()
	}
}

// exportUrgently offers the job's next blocks, from the store if it has them and otherwise from the engine.
// Blocks for which the store has no room stay in the engine until the decode worker has pulled earlier ones.
func (j *job) exportUrgently() {
	for !j.finished() && j.awaits != sched.PromptTokens {
		next, ok := j.blocks.Next()
		inSlot := next.End <= j.kv.Length
		// A prefetched block is offered only once it is imported, because that is when the stats count its origin.
		if !ok || !inSlot && j.awaits == sched.CachedBlocks {
			return
		}
		data, stored := j.kv.Refs.Get(next.Key)
		if !stored && !inSlot {
			return
		}
		stats := &j.kv.Stats
		progress := kvtransfer.Progress{
			Prefill:  stats.LastChunk.Sub(stats.FirstChunk),
			Computed: time.Now(),
			Hits:     stats.Hits(next.End),
			Loading:  stats.Loading,
			Joules:   j.energy.joules(),
		}
		if !stored {
			var err error
			data, err = j.engine.Export(j.kv.Slot, next.Start, next.End)
			if err != nil {
				j.fail(fmt.Errorf("export failed: %w", err))
				return
			}
			progress.Computed = stats.LastGain
		}
		j.blocks.Offer(data, progress)
		j.ended = next.End == j.kv.Chain.Len()
	}
}

// saveBeforeClearing keeps a preempted job's KV in the store. A prefill worker has no streams, so that may take any time.
func (j *job) saveBeforeClearing() {
	if !j.finished() {
		j.kv.ForgetSaved()
		j.kv.Save(j.kv.Length, new(math.Inf(1)))
	}
}

func (j *job) preempted() {
	if j.awaits == sched.CachedBlocks {
		j.awaits = sched.Nothing
	}
}

func (j *job) freed()                  { j.kv.Refs.Close() }
func (j *job) reportFailure(err error) { j.lease.Fail(err) }
func (j *job) shed(reason error)       { j.lease.Fail(reason) }
func (j *job) prefillName() string     { return "prefill" }
