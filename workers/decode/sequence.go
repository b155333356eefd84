package decode

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/line"
	"github.com/baton/baton/workers/internal/sampling"
)

// sequence is one answer. The loop owns it; its handler uses only leave and the request's channels.
//
// It can step once all its tokens but the last are cached, however they got there.
type sequence struct {
	line.Seat
	*request
	ctx     context.Context
	leave   context.CancelFunc
	index   int32
	tokens  []int32          // the prompt, then the output
	chain   kvtransfer.Chain // of all but the last
	sampler *sampling.Sampler
	// awaiting is set while KV is expected from a prefill worker.
	awaiting bool
	handOff  *handOff
	// tries counts its hand-offs, and failedPulls those that broke.
	tries, failedPulls int
	copy               *promptCopy
	promptSaved        bool
	ended              bool
	guessing
}

// request is what the answers to one prompt share.
type request struct {
	worker            *Worker
	prompt, maxTokens int
	// resumed is set if another worker began the answers.
	resumed bool
	// Unless resumed, the first computes the prompt. Its logits give each its first token, and the others then copy its KV.
	answers []*sequence
	begun   atomic.Bool
	shed    context.CancelCauseFunc
	// handOffs says when a prefill job may go out.
	handOffs chan *handOff
	out      outbox
	account
}

// promptCopy is the KV that a later answer starts from. It is empty until the first has computed it.
type promptCopy struct{ state []byte }

func (s *sequence) generated() int { return len(s.tokens) - s.prompt }
func (s *sequence) canStep() bool {
	return !s.Gone() && s.copy == nil && !s.Fed() && s.Cached == s.Needs()
}

func (s *sequence) Context() context.Context { return s.ctx }
func (s *sequence) Begun() bool              { return s.begun.Load() }
func (s *sequence) Shed(reason error)        { s.shed(shedError{reason}) }
func (s *sequence) Gone() bool               { return s.ended || s.ctx.Err() != nil }
func (s *sequence) Wants() int               { return sched.Reservation(s.prompt, s.generated(), s.maxTokens) }
func (s *sequence) Chain() kvtransfer.Chain  { return s.chain }
func (s *sequence) Needs() int               { return len(s.tokens) - 1 }
func (s *sequence) PromptTokens() int        { return s.prompt }
func (s *sequence) Computes() bool           { return !s.awaiting && s.copy == nil }
func (s *sequence) Streaming() bool          { return s.generated() > 0 }
func (s *sequence) Settled() bool            { return true }

// Leaving keeps its KV in the store: for a chat's next turn, or for itself if it is preempted.
func (s *sequence) Leaving() {
	if !s.Gone() {
		// Earlier blocks may have been evicted since.
		s.Saved = 0
	}
	s.worker.saver.saveAll(s)
	s.worker.speculator.forget(s)
}

// atFirstToken is set until the step that ends the prompt has been sampled.
func (s *sequence) atFirstToken() bool { return !s.Streaming() && !s.resumed }

// sampledAnswers are those that get a token from its step.
func (s *sequence) sampledAnswers() []*sequence {
	if s.atFirstToken() {
		return s.answers
	}
	return []*sequence{s}
}

// exportable is how many of its tokens have KV that a later request could use.
func (s *sequence) exportable() int { return min(s.Cached, s.Needs()) }

// emit adds a sampled token to the answer, and sends it on.
func (s *sequence) emit(token *batonv1.Token) {
	s.tokens = append(s.tokens, token.GetId())
	s.chain = s.chain.Grown(s.tokens[:s.Needs()])
	s.worker.generated.Add(1)
	if s.lookup != nil {
		s.lookup.See(s.tokens)
	}
	if s.generated() == s.maxTokens {
		token.FinishReason = cmp.Or(token.GetFinishReason(), batonv1.FinishReason_FINISH_REASON_LENGTH)
	}
	if token.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
		s.end()
	}
	// Energy goes with every token, since the gateway can end an answer at any.
	if s.unsent || s.worker.config.GPUs != nil {
		token.Report, s.unsent = s.report(), false
	}
	s.out.post(token, nil)
}

func (s *sequence) end() { s.ended, s.copy = true, nil }

// fail ends the whole request, unless nobody waits for this answer any more.
func (s *sequence) fail(err error) {
	s.Broken = true
	s.end()
	if s.ctx.Err() == nil {
		s.out.post(nil, err)
	}
}

// account is what the answers' tallies do not tell of a request.
type account struct {
	preemptions, drafted, accepted int
	firstStep                      time.Duration
	// spare is set if the prefill worker keeps the prompt's blocks.
	spare bool
	// unsent is set while the gateway lacks the latest figures.
	unsent bool
}

func (r *request) report() *batonv1.DecodeReport {
	t := &r.answers[0].Tally
	report := &batonv1.DecodeReport{
		KvBytes:        int64(t.JobBytes),
		WireKvType:     t.Job.Wire.Type,
		Preemptions:    int32(r.preemptions),
		Prefill:        durationpb.New(t.Job.Prefill + t.LastChunk.Sub(t.FirstChunk)),
		Transfer:       durationpb.New(t.Job.Loading + t.JobLag + t.Loading),
		Importing:      durationpb.New(t.Importing),
		FirstStep:      durationpb.New(r.firstStep),
		Cache:          t.Hits(r.prompt),
		CacheFailures:  slices.Clone(t.Failures),
		DraftedTokens:  int32(r.drafted),
		AcceptedTokens: int32(r.accepted),
	}
	var energy line.Energy
	if t.Job.End > 0 {
		energy.Add(t.Job.Joules)
	}
	for _, s := range r.answers {
		report.PromptTokensComputed += int32(s.Tally.Computed)
		energy.Add(s.Tally.Energy.Joules())
	}
	report.EnergyJoules = energy.Joules()
	if t.Abandoned != nil {
		report.Fallback = t.Abandoned.Error()
	}
	return report
}
