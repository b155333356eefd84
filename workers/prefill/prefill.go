// Package prefill is the worker that turns tokens into KV blocks. It never samples.
package prefill

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/line"
)

// Worker takes jobs from the bus and computes them by their deadlines.
type Worker struct {
	*line.Line[*job]
	ctx     context.Context
	kv      *kvtransfer.Server
	address string
	tracer  trace.Tracer
}

// New returns a worker that works for as long as ctx lasts, once Run is called.
func New(ctx context.Context, kit line.Kit, kv *kvtransfer.Server, address string, tracer trace.Tracer) *Worker {
	return &Worker{Line: line.New[*job](kit), ctx: ctx, kv: kv, address: address, tracer: tracer}
}

type job struct {
	line.Seat
	worker     *Worker
	lease      *kvtransfer.Lease
	count      int
	begun      atomic.Bool
	offeredAll bool
}

func (j *job) Context() context.Context { return j.lease.Context() }
func (j *job) Begun() bool              { return j.begun.Load() }
func (j *job) Shed(reason error)        { j.lease.Fail(reason) }
func (j *job) Gone() bool               { return j.offeredAll || j.Context().Err() != nil }
func (j *job) Wants() int               { return j.count }
func (j *job) Chain() kvtransfer.Chain  { return j.lease.Chain() }
func (j *job) Needs() int               { return j.count }
func (j *job) PromptTokens() int        { return j.count }
func (j *job) Computes() bool           { return true }
func (j *job) Streaming() bool          { return false }

// Settled is set once the store could not be relied on to give its KV back.
func (j *job) Settled() bool {
	return int64(j.Cached/kvtransfer.BlockTokens)*int64(j.worker.Puller.BlockBytes) > j.worker.Store.Capacity()/2
}

// Leaving keeps a preempted job's KV in the store.
func (j *job) Leaving() {
	if !j.Gone() {
		j.Saved = 0
		// No stream waits on a prefill worker.
		j.worker.Save(j, j.Cached, new(math.Inf(1)))
	}
}

// Take implements bus.JobTaker.
func (w *Worker) Take(request *batonv1.PrefillJob) (*batonv1.Lease, error) {
	count := int(request.GetTokenCount())
	if err := engine.CheckLength(w.Engine, count); err != nil {
		return nil, err
	}
	ctx, cancel := w.ctx, func() {}
	if left := request.GetTimeLeft(); left != nil {
		ctx, cancel = context.WithTimeout(ctx, left.AsDuration())
	}
	link := telemetry.Link{Parent: request.GetTraceparent(), State: request.GetTracestate()}
	ctx, span := link.Continue(ctx, w.tracer, "prefill job", trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(attribute.Int("baton.tokens", count)))
	lease, err := w.kv.Grant(ctx, request, func(tokens []int32) error { return engine.CheckTokens(w.Engine, tokens) })
	if err != nil {
		cancel()
		telemetry.End(span, err)
		return nil, err
	}
	context.AfterFunc(lease.Context(), func() {
		cancel()
		telemetry.End(span, context.Cause(lease.Context()))
	})
	j := &job{worker: w, lease: lease, count: count}
	j.Urgency, j.Sources, j.Hold = request.GetUrgency(), request.GetCache().GetSources(), lease.Hold()
	if err := w.Join(j); err != nil {
		lease.Fail(err)
		return nil, err
	}
	return &batonv1.Lease{Job: request.GetId(), Address: w.address, NeedsTokens: len(request.GetTokens()) == 0}, nil
}

// Busy reports whether any job is yet to be pulled.
func (w *Worker) Busy() bool { return w.kv.Leased() }

// Cancel implements bus.JobTaker.
func (w *Worker) Cancel(id *batonv1.JobID) { w.kv.Cancel(id) }

// Run is the worker's loop.
func (w *Worker) Run() {
	batch := int(w.Engine.Info().Capacity.GetBatchTokens())
	w.Line.Run(w.ctx, func(turn line.Turn[*job]) bool {
		for _, j := range turn.Admitted {
			j.begun.Store(true)
			trace.SpanFromContext(j.Context()).AddEvent("seated")
		}
		// Blocks go out before the next chunk starts, and a finished job's space is handed on.
		did := w.Feed(turn.Seated, sched.ImportBytes)
		for _, j := range turn.Seated {
			did = w.offer(j) || did
		}
		if did {
			return true
		}
		did, failed, err := w.Prefill(w.ctx, turn.Seated, func(int) int { return batch })
		for _, j := range failed {
			j.lease.Fail(fmt.Errorf("prefill failed: %w", err))
		}
		return did
	})
}

// offer hands on the job's next blocks, from the store or the engine. Those that the store has no room for stay in the engine.
func (w *Worker) offer(j *job) (did bool) {
	for !j.Gone() && j.lease.HasRoom() {
		next, ok := j.lease.Next()
		// A block that a feed brings is counted as it is imported.
		if !ok || next.End > j.Cached && j.Fed() {
			break
		}
		t := &j.Tally
		progress := kvtransfer.Progress{Prefill: t.LastChunk.Sub(t.FirstChunk), Computed: time.Now(), Hits: t.Hits(next.End), Loading: t.Loading, Joules: t.Energy.Joules()}
		data, stored := j.Hold.Get(next.Key)
		if !stored {
			if next.End > j.Cached {
				break
			}
			var err error
			data, err = w.Engine.Export(j.Slot, next.Start, next.End)
			if err != nil {
				j.lease.Fail(fmt.Errorf("export failed: %w", err))
				return true
			}
			progress.Computed = t.Ready
		}
		j.lease.Offer(data, progress)
		j.offeredAll, did = next.End == j.count, true
	}
	return did
}
