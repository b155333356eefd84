// Package batch runs prefill jobs and decode requests on an in-process engine, with continuous batching.
//
// [Worker.Run] is the worker's loop, and the only goroutine that calls the engine. It asks the scheduler for an action,
// carries it out, and reports the progress. The scheduler repeats the actions in the order of perform's switch, and skips those with
// nothing to do. A sequence is either a prefill job (job.go) or one of the n choices of a decode request (choice.go).
//
// A slot holds one sequence's KV in the engine. A block is the KV of 64 tokens, copied out to host memory and keyed by
// a hash of its prefix. The block store caches blocks, and buffers those in transfer. For a sliding-window
// or recurrent model it also has checkpoints, and a hand-off ends with one.
//
// A split request passes through the decode worker (D) and the prefill worker (P) as below. P computes without
// waiting for the pull, and the five rows from Prefill to Load overlap, chunk by chunk.
//
//	   Goroutine        Where                              What happens
//	D  Decode handler   Decode in session/decode.go        StartDecode queues the choice. With AwaitKv, it awaits sched.HandOff.
//	D  loop, Admit      startHandOff in choice.go          It has a slot. Reserved makes the gateway dispatch a job.
//	P  NATS callback    Take in session/lease.go           The job is queued, and its lease goes to the gateway.
//	D  Decode reader    receive in session/decode.go       The lease comes from the gateway, and goes to the fetcher.
//	D  fetcher          handOff in kvload/transfer.go      With the lease, D opens a Pull stream to P.
//	P  Pull handler     pull in session/lease.go           The lease is claimed.
//	P  loop, Admit      admitted in job.go                 The job has a slot. With nothing cached, it is ready for prefill.
//	P  loop, Prefill    prefill in this file               A chunk of the prompt, which lacks its last token, is computed.
//	P  loop, Export     enqueueBlocks in job.go            In the next iteration, the chunk's blocks are queued in P's block store.
//	P  Pull handler     Serve in session/blocks.go         They are sent while the next chunk is computed.
//	D  fetcher          Pull in kvtransfer/pull.go         Each is verified and queued in D's block store, which wakes the loop.
//	D  loop, Load       Load in kvload/kv.go               They are imported into the slot, between other requests' steps.
//	D  loop, Step       step in step.go                    The prompt's last token is run, and the first output token is sampled.
//	D  Decode handler   send in session/decode.go          The token goes to the gateway.
//
// Where the loop calls a method of a sequence's kind, job.go and choice.go each have their version of that method.
// sequence.go only declares what the two share. request.go builds a request's choices and its statistics, and speculate.go drafts tokens.
// pair.go has the loop of two workers that share a device.
package batch

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/kvload"
	"github.com/baton/baton/workers/internal/meter"
	"github.com/baton/baton/workers/internal/runqueue"
	"github.com/baton/baton/workers/internal/session"
)

// Config is what a Worker is made of.
type Config struct {
	runqueue.Signals
	// Capacity is the engine's, with the worker's chunk setting.
	Capacity *batonv1.Capacity
	// Loader has the engine and the block store. Wake must be raised whenever that store changes.
	Loader *kvload.Loader
	Sender *kvtransfer.Sender
	// GPUs may be nil.
	GPUs *gpu.Monitor
	// Speculate turns speculative decoding on: by prompt lookup, and with DraftModel if that is set.
	Speculate  bool
	DraftModel *draft.Model
	Log        *slog.Logger
}

// Worker is a session.DecodeBackend and a session.PrefillBackend.
type Worker struct {
	// ctx is done when the worker stops.
	ctx     context.Context
	config  Config
	engine  *meter.Engine
	queue   *runqueue.Queue[*sequence]
	stepper stepper
	// running has the sequences that hold a slot, by slot. Only the loop uses it.
	running map[int]*sequence
}

// New returns a worker that works for as long as ctx lasts, once Run is called.
func New(ctx context.Context, c Config) *Worker {
	e := c.Loader.Engine
	tokenBytes := max(1, e.Info().BlockBytes/kvtransfer.BlockTokens)
	checkpointBytes := e.Info().CheckpointSize.At(int(c.Capacity.GetContextTokens()))
	w := &Worker{ctx: ctx, config: c, engine: e, running: map[int]*sequence{}}
	w.queue = runqueue.New(sched.Config[*sequence]{
		Capacity:   c.Capacity,
		Costs:      e.Costs,
		Cache:      memoryTier{},
		TokenBytes: tokenBytes,
		SwapTokens: int(max(0, c.Loader.Store.Capacity()/2-checkpointBytes) / int64(tokenBytes)),
		DraftModel: c.DraftModel != nil,
	}, c.Signals)
	w.stepper = stepper{worker: w, speculator: newSpeculator(e, c.DraftModel, c.Log)}
	return w
}

// StartPrefill implements session.PrefillBackend.
func (w *Worker) StartPrefill(lease *session.Lease) (session.PullHandler, error) {
	j, err := newJob(w, lease)
	if err != nil {
		return nil, err
	}
	request := sched.Request{Urgency: lease.Request.GetUrgency(), Prompt: j.kv.Chain, CacheMatch: j.kv.ExpectHits()}
	return j.outgoing, w.queue.Add(request, &j.entry)
}

// StartDecode implements session.DecodeBackend.
func (w *Worker) StartDecode(s *session.Session) error {
	r, err := newRequest(w, s)
	if err != nil {
		return err
	}
	entries := make([]*sched.Sequence[*sequence], len(r.choices))
	for i, c := range r.choices {
		entries[i] = &c.entry
	}
	first := r.choices[0].kv
	request := s.Request()
	request.Prompt = first.Chain
	request.CacheMatch = first.ExpectHits()
	s.OnFlow(func(flow sched.Flow) { w.queue.SetFlow(entries[0], flow) })
	return w.queue.Add(request, entries...)
}

// Report returns the worker's load. It is safe for concurrent use.
func (w *Worker) Report() (*batonv1.Load, *batonv1.Work) { return w.queue.Report() }

// Run is the worker's loop. It makes every call to the engine.
func (w *Worker) Run() {
	for w.ctx.Err() == nil {
		if !w.perform() {
			w.idle(nil)
		}
	}
	w.stop()
}

// perform carries out the scheduler's next action, and reports whether there was one.
func (w *Worker) perform() bool {
	action := w.queue.Next()
	switch action.Kind {
	case sched.Free:
		w.free(action.Work)
	case sched.Preempt:
		w.preempt(action.Work)
	case sched.Admit:
		w.admit(action.Work)
	case sched.Load:
		w.load(action.Work, action.Bytes)
	case sched.Step:
		choices := choicesOf(action.Work)
		w.stepper.step(choices)
		sharePrompts(choices)
	case sched.Export:
		w.export(action.Work)
	case sched.Restore:
		w.restore(action.Work, action.Bytes, action.FreeTokens)
	case sched.Prefill:
		w.prefill(action.Work)
	case sched.CatchUp:
		w.stepper.speculator.catchUp(w.ctx, choicesOf(action.Work))
	case sched.Idle:
		return false
	}
	for _, work := range action.Work {
		w.update(work.Owner)
	}
	return true
}

// stop ends the loop's work. It saves the sequences' KV, which the disk tier then keeps across the restart.
func (w *Worker) stop() {
	for _, s := range w.running {
		w.detach(s)
	}
	w.config.Loader.Wait()
}

// update tells the scheduler what has become of a sequence.
func (w *Worker) update(s *sequence) {
	progress := sched.Progress{Computed: s.kv.Length, LacksCheckpoint: s.kv.LacksCheckpoint, Generated: s.generated, Awaits: s.awaits}
	w.queue.Update(&s.entry, progress)
	if s.finished() {
		w.queue.Finish(&s.entry)
	}
}

func (w *Worker) free(finished []work) {
	for _, work := range finished {
		s := work.Owner
		s.ended = true
		if work.Slot != sched.NoSlot {
			w.detach(s)
		}
		s.kind.freed()
	}
}

func (w *Worker) preempt(preempted []work) {
	for _, work := range preempted {
		w.detach(work.Owner)
		work.Owner.kind.preempted()
	}
}

// detach saves what is worth keeping of a sequence's KV, and clears its slot.
func (w *Worker) detach(s *sequence) {
	s.kind.saveBeforeClearing()
	w.stepper.speculator.clear(s.kv.Slot)
	delete(w.running, s.kv.Slot)
	s.kv.Detach()
}

func (w *Worker) admit(admitted []work) {
	for _, work := range admitted {
		s := work.Owner
		s.kv.Attach(work.Slot)
		w.running[work.Slot] = s
		s.kind.admitted()
	}
}

// load imports the KV that has arrived from a prefill worker, a peer, the disk or another choice.
func (w *Worker) load(awaiting []work, bytes int) {
	for _, work := range awaiting {
		s := work.Owner
		switch {
		case s.finished():
		case s.awaits == sched.CachedBlocks:
			s.loadCachedBlocks(&bytes)
		default:
			s.kind.load(&bytes)
		}
	}
}

// sharePrompts follows each engine call that can give first tokens, because the next call would move a checkpoint past the prompt.
func sharePrompts(choices []*choice) {
	for _, c := range choices {
		if c.generated > 0 && !c.request.promptShared {
			c.request.sharePrompt()
		}
	}
}

// export queues the new blocks of prefill jobs for their pulls. It then saves
// the new blocks of choices in the prefix cache, as far as the streams' ITL objective allows.
func (w *Worker) export(running []work) {
	for _, work := range running {
		if j, ok := work.Owner.kind.(*job); ok {
			j.enqueueBlocks()
		}
	}
	choices := choicesOf(running)
	if len(choices) == 0 {
		return
	}
	seconds := w.queue.ExportTime(nil)
	for _, c := range choices {
		c.saveForMigration(&seconds)
	}
	// Finished choices go first, because their blocks cannot wait for a later step.
	for _, c := range choices {
		if c.finished() {
			c.saveNewBlocks(&seconds)
		}
	}
	for _, c := range choices {
		if !c.finished() {
			c.saveNewBlocks(&seconds)
		}
	}
}

// restore imports the prefixes of prompts that this worker's own memory tier has cached.
func (w *Worker) restore(prompts []work, bytes, freeTokens int) {
	for _, work := range prompts {
		s := work.Owner
		s.kv.Restore(work.End, &bytes)
		if s.kv.Length == work.End && work.End < s.kv.Chain.Len() {
			s.kv.ReusePartialBlock(s.reservation() + freeTokens)
		}
	}
}

// prefill computes one chunk. Jobs and choices both come through here, so at equal chunk sizes they compute the same KV.
func (w *Worker) prefill(chunk []work) {
	ctx := w.ctx
	if len(chunk) == 1 {
		// No other sequence needs this call, so it can end as soon as its client leaves.
		ctx = chunk[0].Owner.ctx
	}
	spans := make([]engine.Span, len(chunk))
	for i, work := range chunk {
		spans[i] = engine.Span{Slot: work.Slot, Start: work.Start, Tokens: work.Owner.kind.input()[work.Start:work.End], Logits: work.FirstToken}
	}
	started := time.Now()
	logits, err := w.engine.Compute(ctx, spans)
	for i, work := range chunk {
		s := work.Owner
		if err != nil {
			s.fail(fmt.Errorf("%s failed: %w", s.kind.prefillName(), err))
			continue
		}
		s.kv.Length = work.End
		// After a preemption or a migration, a chunk can also cover output tokens.
		s.kv.Stats.AddChunk(started, max(0, min(work.End, s.entry.PromptTokens)-work.Start))
		w.charge(s, work.End-work.Start)
		if work.FirstToken {
			w.stepper.sampleFirstTokens(choicesOf(chunk[i : i+1])[0], logits[i])
		}
		if work.Checkpoint {
			// The scheduler has left time for it.
			s.kv.SaveCheckpoint(new(math.Inf(1)))
		}
	}
	sharePrompts(choicesOf(chunk))
}

// idle returns when the loop is woken, or the worker or its partner stops. partner may be nil. Meanwhile the engines prepare for
// later calls, with pauses in which the worker's other goroutines can send the last tokens and take in new requests.
func (w *Worker) idle(partner *Worker) {
	const pause = 5 * time.Millisecond
	partner = cmp.Or(partner, w)
	prepare := time.After(pause)
	for {
		select {
		case <-w.config.Wake:
			return
		case <-partner.config.Wake:
			return
		case <-w.ctx.Done():
			return
		case <-partner.ctx.Done():
			return
		case <-prepare:
			if partner.engine.Prepare() || w.engine.Prepare() {
				prepare = time.After(pause)
			}
		}
	}
}

// charge counts a sequence's share of the latest engine call, in which it had so many tokens.
func (w *Worker) charge(s *sequence, tokens int) {
	*s.deviceSeconds += w.engine.Share(tokens)
	s.energy.add(w.joules(tokens))
}

// joules returns the energy of so many tokens of the latest engine call, at the latest power reading. It is nil without a reading.
func (w *Worker) joules(tokens int) *float64 {
	readings, _ := w.config.GPUs.State()
	watts := gpu.Sum(readings, func(g *batonv1.GPU) *float64 { return g.PowerWatts })
	if watts == nil {
		return nil
	}
	return new(*watts * w.engine.Share(tokens))
}

func (w *Worker) isDraining() bool { return w.config.Draining.Err() != nil }
