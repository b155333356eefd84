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
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/sampling"
	"github.com/baton/baton/workers/internal/session"
)

// request is what the choices of one Decode stream share.
//
// The first choice gets the prompt's KV, and its logits give every choice its first token. The other choices then start
// from a copy of that KV. The choices of a resumed request are independent instead, like preempted ones.
type request struct {
	worker  *Worker
	session *session.Session
	choices []*choice
	// unfreed counts the choices that are still in the scheduler.
	unfreed int

	// promptCopy is the KV that the later choices start from.
	promptCopy promptCopy

	// These go into the report, beside the stats of the first choice.
	preemptions, drafted, accepted int
	firstStep                      time.Duration
	// handOffErr is why the hand-off was given up, if it was.
	handOffErr error
	// reportDue is set while the gateway lacks the latest report.
	reportDue bool
}

// promptCopy is a prompt's KV in host memory, where it outlasts the first choice, and where the others need no slot to get it.
type promptCopy struct {
	// settled is set once the first choice has made the copy, or has found that other requests cannot wait for that.
	settled bool
	// state is nil if there is no copy.
	state []byte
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
		c.standby = start.GetStandby()
		if s.Resumed() {
			if err := c.replay(asked.Tokens[len(prompt):]); err != nil {
				return nil, err
			}
		}
		if i == 0 || s.Resumed() {
			chain = kvtransfer.NewChain(w.engine.Info().Fingerprint, start.GetCache().GetSalt(), c.tokens[:len(c.tokens)-1])
		}
		c.kv = w.config.Loader.New(c.ctx, start.GetCache())
		c.kv.Chain = chain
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
	mayMove := r.worker.isDraining() || r.session.SaveAsked() != nil
	return !r.session.Start.GetCache().GetTransient() || len(r.choices) > 1 || mayMove
}

// copyPrompt exports the prompt's KV for the later choices. If the streams of other requests
// cannot wait for that, the later choices get their KV as preempted ones do: from the store, or by prefill.
func (r *request) copyPrompt() error {
	r.promptCopy.settled = true
	if !r.awaitsCopy() {
		return nil
	}
	w := r.worker
	ownChoice := func(s *sequence) bool {
		c, ok := s.kind.(*choice)
		return ok && c.request == r
	}
	if cost.ExportTime(w.engine.Costs(), r.promptTokens()) > w.queue.ExportTime(ownChoice) {
		return nil
	}
	var err error
	r.promptCopy.state, err = w.engine.Export(r.choices[0].kv.Slot, 0, r.promptTokens())
	return err
}

func (r *request) awaitsCopy() bool {
	return slices.ContainsFunc(r.choices, func(c *choice) bool { return c.awaits == sched.SiblingKV && !c.finished() })
}

// dropUnneededCopy frees the copy's memory once every choice has imported it or finished.
func (r *request) dropUnneededCopy() {
	if r.promptCopy.state != nil && !r.awaitsCopy() {
		r.promptCopy.state = nil
	}
}

// choiceFreed closes the references of all choices with the last of them, since a choice that still waits may need an earlier one's blocks.
func (r *request) choiceFreed() {
	r.dropUnneededCopy()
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
