package batch

import (
	"fmt"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/session"
)

// job is a prefill job: it computes a prompt's KV without the last token, and offers the blocks to a decode worker. It never samples.
type job struct {
	sequence
	worker *Worker
	lease  *session.Lease
	// outgoing streams the blocks to the decode worker.
	outgoing *session.BlockStream
}

func newJob(w *Worker, lease *session.Lease) (*job, error) {
	tokens := int(lease.Request.GetTokenCount())
	if err := engine.CheckLength(int(w.config.Capacity.GetContextTokens()), tokens); err != nil {
		return nil, err
	}
	kv := w.config.Loader.New(lease.Context(), lease.Request.GetCache(), tokens+1)
	outgoing, err := session.NewBlockStream(lease, session.BlockStreamConfig{
		Sender:        w.config.Sender,
		Refs:          kv.Refs,
		CheckTokens:   func(tokens []int32) error { return engine.CheckTokens(w.engine, tokens) },
		TokensArrived: w.config.Wake.Raise,
	})
	if err != nil {
		return nil, err
	}
	j := &job{sequence: sequence{ctx: lease.Context(), kv: kv, deviceSeconds: new(float64)}, worker: w, lease: lease, outgoing: outgoing}
	kv.Chain = outgoing.Chain()
	if kv.Chain.Len() == 0 {
		j.awaits = sched.PromptTokens
	}
	// The scheduler counts the whole prompt, of which a job leaves out the last token.
	j.register(j, tokens+1, sched.PrefillOnly)
	return j, nil
}

func (j *job) admitted() {
	// Users' traces know admission by this name.
	trace.SpanFromContext(j.ctx).AddEvent("seated")
	if j.awaits != sched.PromptTokens {
		// Unless the disk or a peer has some of the prompt, the scheduler prefills the job from now on.
		j.preparePrefill()
	}
}

// load looks whether the pull has brought the prompt.
func (j *job) load(*int) {
	j.kv.Chain = j.outgoing.Chain()
	if j.kv.Chain.Len() > 0 {
		j.preparePrefill()
	}
}

// enqueueBlocks is how KV leaves a prefill worker. After each chunk it queues the new blocks for the decode worker's pull, and
// the job ends with its last block, or with the checkpoint after that.
// Blocks for which the store has no room stay in the engine until earlier ones have been pulled.
func (j *job) enqueueBlocks() {
	for !j.finished() && j.awaits != sched.PromptTokens {
		next, ok := j.outgoing.Next()
		if !ok {
			return
		}
		data, computedAt, ready := j.blockData(next)
		if !ready {
			return
		}
		stats := &j.kv.Stats
		j.ended = j.outgoing.Enqueue(data, kvtransfer.Progress{
			Prefill:  stats.LastChunk.Sub(stats.FirstChunk),
			Computed: computedAt,
			Hits:     stats.Hits(next.End),
			Loading:  stats.Loading,
			Joules:   j.energy.joules(),

			DeviceSeconds: *j.deviceSeconds,
		})
	}
}

// blockData exports a block that has been computed. A block that the store already has needs no export, and not even a prefill.
func (j *job) blockData(block kvtransfer.Extent) (data []byte, computedAt time.Time, ready bool) {
	inSlot := block.End <= j.kv.Length
	if block.IsCheckpoint() {
		inSlot = j.kv.IsComplete()
	}
	// A prefetched block is offered only once it is imported, because that is when the stats count its origin.
	if j.awaits == sched.CachedBlocks && !inSlot {
		return nil, computedAt, false
	}
	if data, stored := j.kv.Refs.Get(block.Key); stored {
		return data, time.Now(), true
	}
	if !inSlot {
		return nil, computedAt, false
	}
	data, err := engine.ExportBlock(j.worker.engine, j.kv.Slot, block)
	if err != nil {
		j.fail(fmt.Errorf("export failed: %w", err))
	}
	return data, j.kv.Stats.LastGrowth, err == nil
}

// saveBeforeClearing keeps a preempted job's KV in the store. What the worker's streams cannot wait for is computed again.
func (j *job) saveBeforeClearing() {
	if !j.finished() {
		j.kv.ForgetSaved()
		seconds := j.worker.queue.ExportTime(nil)
		if j.kv.Save(j.kv.Length, &seconds) {
			j.kv.SaveCheckpoint(&seconds)
		}
	}
}

func (j *job) preempted() {
	if j.awaits == sched.CachedBlocks {
		j.endPrefetch()
	}
}

func (j *job) freed() {
	j.kv.Refs.Close()
	// The checkpoint that the hand-off ended with serves a later prompt only if the job's request expects one to diverge there.
	if end := j.kv.Chain.Len(); j.kv.Chain.HasCheckpoints() && end > 0 && !j.kv.IsMarked(end) {
		j.worker.config.Loader.Store.MarkRedundant(j.kv.Chain.Checkpoint(end).Key)
	}
}

func (j *job) input() []int32          { return j.kv.Chain.Tokens() }
func (j *job) reportFailure(err error) { j.lease.Fail(err) }
func (j *job) shed(reason error)       { j.lease.Fail(reason) }
func (j *job) prefillName() string     { return "prefill" }
