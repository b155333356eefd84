// Package prefill is the worker that turns tokens into KV blocks. It never samples.
package prefill

import (
	"context"
	"fmt"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/line"
)

// Worker takes jobs from the bus and computes them in order.
type Worker struct {
	*line.Line[*job]
	ctx     context.Context
	engine  engine.Engine
	kv      *kvtransfer.Server
	address string
}

// New returns a worker that works for as long as ctx lasts, once Run is called.
// wake must also be raised when the store behind kv changes.
func New(ctx context.Context, e engine.Engine, kv *kvtransfer.Server, address string, wake line.Signal, changed func()) *Worker {
	return &Worker{Line: line.New[*job](e, wake, changed), ctx: ctx, engine: e, kv: kv, address: address}
}

type job struct {
	line.Seat
	lease *kvtransfer.Lease
	count int
	// The start of its first chunk, and the end of its latest.
	started, computed time.Time
	offeredAll        bool
}

func (j *job) Context() context.Context { return j.lease.Context() }
func (j *job) Gone() bool               { return j.offeredAll || j.Context().Err() != nil }
func (j *job) Wants() int               { return j.count }
func (j *job) Backlog() int             { return j.count - j.Cached }

// Uncomputed is empty while the tokens are still on their way with the pull.
func (j *job) Uncomputed() []int32 {
	tokens := j.lease.Tokens()
	return tokens[min(j.Cached, len(tokens)):]
}

// Take implements bus.JobTaker.
func (w *Worker) Take(request *batonv1.PrefillJob) (*batonv1.Lease, error) {
	count := int(request.GetTokenCount())
	if err := engine.CheckLength(w.engine, count); err != nil {
		return nil, err
	}
	ctx, cancel := w.ctx, func() {}
	if left := request.GetTimeLeft(); left != nil {
		ctx, cancel = context.WithTimeout(ctx, left.AsDuration())
	}
	lease, err := w.kv.Grant(ctx, request, func(tokens []int32) error { return engine.CheckTokens(w.engine, tokens) })
	if err != nil {
		cancel()
		return nil, err
	}
	context.AfterFunc(lease.Context(), cancel)
	if err := w.Join(&job{lease: lease, count: count}); err != nil {
		lease.Fail(err)
		return nil, err
	}
	return &batonv1.Lease{Job: request.GetId(), Address: w.address, NeedsTokens: len(request.GetTokens()) == 0}, nil
}

// Cancel implements bus.JobTaker.
func (w *Worker) Cancel(id *batonv1.JobID) { w.kv.Cancel(id) }

// Run is the worker's loop.
func (w *Worker) Run() {
	w.Line.Run(w.ctx, func(turn line.Turn[*job]) bool {
		// Blocks go out before the next chunk starts, and a finished job's space is handed on.
		offered := false
		for _, j := range turn.Seated {
			offered = w.offer(j) || offered
		}
		return offered || w.compute(turn.Seated)
	})
}

func (w *Worker) compute(seated []*job) bool {
	started := time.Now()
	jobs, _, err := line.ComputeChunk(w.ctx, w.engine, seated, int(w.engine.Info().Capacity.GetBatchTokens()))
	for _, j := range jobs {
		if err != nil {
			j.lease.Fail(fmt.Errorf("prefill failed: %w", err))
		}
		if j.started.IsZero() {
			j.started = started
		}
		j.computed = time.Now()
	}
	return len(jobs) > 0
}

// offer exports the job's finished blocks. Those that the store has no room for stay in the engine.
func (w *Worker) offer(j *job) (did bool) {
	for !j.Gone() && j.lease.HasRoom() {
		next, ok := j.lease.Next()
		if !ok || next.End > j.Cached {
			break
		}
		did = true
		data, err := w.engine.Export(j.Slot, next.Start, next.End)
		if err != nil {
			j.lease.Fail(fmt.Errorf("export failed: %w", err))
			break
		}
		j.lease.Offer(kvtransfer.Block{Extent: next, Data: data, Prefill: j.computed.Sub(j.started), Computed: j.computed})
		j.offeredAll = next.End == j.count
	}
	return did
}
