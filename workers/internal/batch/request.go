package batch

import (
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/sampling"
	"github.com/baton/baton/workers/internal/session"
)

// request is what the choices of one Decode stream share.
//
// The first choice gets the prompt's KV, and its logits give every choice its first token. The other choices then get
// that KV from the block store. The choices of a resumed request are independent instead, like preempted ones.
type request struct {
	worker  *Worker
	session *session.Session
	choices []*choice
	// unfreed counts the choices that are still in the scheduler.
	unfreed int

	// promptShared is set once the later choices need not wait for the first one's KV any more.
	promptShared bool

	// These go into the report, beside the stats of the first choice.
	preemptions, drafted, accepted int
	firstStep                      time.Duration
	// deviceSeconds is the choices' share of this worker's engine calls.
	deviceSeconds float64
	// handOffErr is why the hand-off was given up, if it was.
	handOffErr error
	// reportDue is set while the gateway lacks the latest report.
	reportDue bool
}

// newRequest fails only for a fault of the request's own.
func newRequest(w *Worker, s *session.Session) (*request, error) {
	start := s.Start
	prompt := start.GetPrompt()
	if err := engine.CheckTokens(w.engine, prompt); err != nil {
		return nil, err
	}
	params, err := sampling.NewParams(w.engine.Vocabulary(), start)
	if err != nil {
		return nil, err
	}
	var promptIndex draft.Table
	if w.config.Speculate {
		promptIndex = draft.NewTable(prompt)
	}

	r := &request{worker: w, session: s, unfreed: len(s.Choices), reportDue: true}
	var chain kvtransfer.Chain
	for i, asked := range s.Choices {
		c := &choice{request: r, index: asked.Index, tokens: asked.Tokens, sampler: params.Sampler(asked.Index)}
		c.ctx = asked.Context
		c.deviceSeconds = &r.deviceSeconds
		c.standby = start.GetStandby()
		if s.Resumed() {
			if err := c.replay(asked.Tokens[len(prompt):]); err != nil {
				return nil, err
			}
		}
		if i == 0 || s.Resumed() {
			chain = kvtransfer.NewChain(w.engine.Info().Fingerprint, start.GetCache().GetSalt(), c.tokens[:len(c.tokens)-1])
		}
		c.kv = w.config.Loader.New(c.ctx, start.GetCache(), len(prompt))
		c.kv.Chain = chain
		if len(s.Choices) > 1 {
			c.kv.Refs.Protect()
		}
		if c.standby {
			// The source takes its checkpoint only when it stops.
			c.kv.Chain = chain.WithCheckpoints(false)
		}
		c.awaits = r.initiallyAwaits(i, chain)
		if promptIndex != nil {
			c.drafting.lookup = draft.NewLookup(promptIndex)
		}
		c.register(c, len(prompt), s.MaxTokens)
		r.choices = append(r.choices, c)
	}
	return r, nil
}

// initiallyAwaits returns what the choice at a position in the request starts out waiting for.
func (r *request) initiallyAwaits(position int, chain kvtransfer.Chain) sched.Input {
	s := r.session
	switch {
	case s.Start.GetStandby():
		return sched.TakeOver
	case s.Resumed() && len(s.Choices) > 1:
		return sched.Nothing
	case position > 0:
		return sched.SiblingKV
	case s.Start.GetAwaitKv() && chain.Len() > 0:
		return sched.HandOff
	default:
		return sched.Nothing
	}
}

func (r *request) promptTokens() int { return len(r.session.Start.GetPrompt()) }

// savesBlocks reports whether anything could use the request's blocks. With the prefix cache off,
// only its own choices could, or the worker that takes it over from this one.
func (r *request) savesBlocks() bool {
	return !r.session.Start.GetCache().GetTransient() || len(r.choices) > 1 || r.mayMove()
}

// mayMove reports whether another worker may be about to take the request over.
func (r *request) mayMove() bool { return r.worker.isDraining() || r.session.SaveAsked() != nil }

// sharePrompt puts the prompt's KV into the store for the later choices, right after the first token. What the
// streams of other requests cannot wait for, or the store has no room for, the later choices compute again.
func (r *request) sharePrompt() {
	r.promptShared = true
	if !slices.ContainsFunc(r.choices, func(c *choice) bool { return c.awaits == sched.SiblingKV && !c.finished() }) {
		return
	}
	seconds := r.worker.queue.ExportTime(func(s *sequence) bool {
		c, ok := s.kind.(*choice)
		return ok && c.request == r
	})
	first := r.choices[0]
	// Only now can the checkpoint be taken. Blocks can also be saved after later steps.
	if first.kv.SaveCheckpoint(&seconds) {
		first.kv.Save(first.reusable(), &seconds)
	}
}

// choiceFreed closes the references of all choices with the last of them, since a choice that still waits may need an earlier one's blocks.
func (r *request) choiceFreed() {
	r.unfreed--
	if r.unfreed > 0 {
		return
	}
	for _, c := range r.choices {
		if r.worker.isDraining() {
			c.kv.Refs.Keep()
		}
		c.kv.Refs.Close()
	}
}

// fail ends the Decode stream with the status that tells the gateway whether another worker could do better.
func (r *request) fail(err error) {
	switch {
	case errors.Is(err, grammar.ErrTooAmbiguous):
		err = status.Errorf(codes.InvalidArgument, "the schema cannot be enforced: %v; give it fewer options or repetitions that overlap", err)
	case r.worker.ctx.Err() != nil:
		err = status.Error(codes.Unavailable, "the worker is shutting down")
	default:
		err = status.Error(codes.Internal, err.Error())
	}
	r.session.Fail(err)
}

// report returns this worker's share of the request's record.
func (r *request) report() *batonv1.DecodeReport {
	stats := &r.choices[0].kv.Stats
	handOff := stats.HandOff
	report := &batonv1.DecodeReport{
		KvBytes:        int64(handOff.Bytes),
		WireKvType:     handOff.Wire.Type,
		Preemptions:    int32(r.preemptions),
		Prefill:        durationpb.New(handOff.Prefill + stats.LastChunk.Sub(stats.FirstChunk)),
		Transfer:       durationpb.New(handOff.Loading + handOff.Lag + stats.Loading),
		Importing:      durationpb.New(stats.Importing),
		FirstStep:      durationpb.New(r.firstStep),
		Cache:          stats.Hits(r.promptTokens()),
		CacheFailures:  slices.Clone(stats.Failures),
		DraftedTokens:  int32(r.drafted),
		AcceptedTokens: int32(r.accepted),
	}
	var total energy
	if handOff.End > 0 {
		total.add(handOff.Joules)
	}
	for _, c := range r.choices {
		report.PromptTokensComputed += int32(c.kv.Stats.Computed)
		total.add(c.energy.joules())
	}
	report.EnergyJoules = total.joules()
	if r.handOffErr != nil {
		report.Fallback = r.handOffErr.Error()
	}
	return report
}
