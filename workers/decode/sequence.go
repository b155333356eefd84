package decode

import (
	"cmp"
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/workers/internal/line"
	"github.com/baton/baton/workers/internal/sampling"
)

// sequence is one answer. The loop owns it; its handler uses only leave, handoff and out.
//
// It can step once all its tokens but the last are cached, however they got there.
type sequence struct {
	line.Seat
	*request
	ctx      context.Context
	leave    context.CancelFunc
	tokens   []int32 // the prompt, then the output
	sampler  *sampling.Sampler
	handoff  *handoff // nil on the local route
	awaiting bool     // more KV is expected from the handoff
	copy     *promptCopy
	ended    bool
}

// request is what the answers to one prompt share.
type request struct {
	prompt, maxTokens int
	// The first computes the prompt. Its logits give each its first token, and the others then copy its KV.
	answers []*sequence
	out     outbox
	account account
}

// promptCopy is the KV that a later answer starts from. It is empty until the first has computed it.
type promptCopy struct{ state []byte }

func (s *sequence) generated() int { return len(s.tokens) - s.prompt }
func (s *sequence) canStep() bool {
	return !s.Gone() && s.copy == nil && s.Cached == len(s.tokens)-1
}

func (s *sequence) Context() context.Context { return s.ctx }
func (s *sequence) Gone() bool               { return s.ended || s.ctx.Err() != nil }
func (s *sequence) Wants() int               { return policy.Reservation(s.prompt, s.generated(), s.maxTokens) }
func (s *sequence) Backlog() int             { return len(s.Uncomputed()) }

func (s *sequence) Uncomputed() []int32 {
	if s.awaiting || s.copy != nil {
		return nil
	}
	return s.tokens[s.Cached : len(s.tokens)-1]
}

// stopAwaiting leaves what has not arrived to local prefill.
func (s *sequence) stopAwaiting(reason error) {
	s.awaiting = false
	s.handoff.abandon()
	s.handoff.blocks.Close()
	if reason != nil {
		s.account.fallback = reason.Error()
	}
}

func (s *sequence) sample(logits []float32) {
	token, err := s.sampler.Next(logits)
	if err != nil {
		s.fail(err)
		return
	}
	s.tokens = append(s.tokens, token.GetId())
	if s.generated() == s.maxTokens {
		token.FinishReason = cmp.Or(token.GetFinishReason(), batonv1.FinishReason_FINISH_REASON_LENGTH)
	}
	if token.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
		s.end()
	}
	if s.account.unsent {
		token.Report, s.account.unsent = s.account.report(), false
	}
	s.out.post(token, nil)
}

func (s *sequence) end() { s.ended, s.copy = true, nil }

// fail ends the whole request, unless nobody waits for this answer any more.
func (s *sequence) fail(err error) {
	if s.end(); s.ctx.Err() == nil {
		s.out.post(nil, err)
	}
}

// handoff is the KV that a sequence's handler pulls for it.
type handoff struct {
	ctx      context.Context
	abandon  context.CancelFunc
	blocks   *kvtransfer.Queue
	reserved line.Signal
	// over is closed when no more blocks will come, after err is set.
	over chan struct{}
	err  error
}

// account is a request's share of the record.
type account struct {
	kvBytes, promptComputed, preemptions int
	fallback                             string
	remotePrefill, transfer              time.Duration
	localStart, localEnd                 time.Time
	// ready is when its first answer last got KV, or its slot.
	ready time.Time
	// unsent is set while the gateway lacks the latest figures.
	unsent bool
}

func (a *account) report() *batonv1.DecodeReport {
	return &batonv1.DecodeReport{
		KvBytes:              int64(a.kvBytes),
		PromptTokensComputed: int32(a.promptComputed),
		Preemptions:          int32(a.preemptions),
		Fallback:             a.fallback,
		Prefill:              durationpb.New(a.remotePrefill + a.localEnd.Sub(a.localStart)),
		Transfer:             durationpb.New(a.transfer),
		FirstStep:            durationpb.New(time.Since(a.ready)),
	}
}

// outbox never blocks the loop, so a slow reader delays nobody else. max_tokens and n bound it.
type outbox struct {
	posted line.Signal

	mu     sync.Mutex
	tokens []*batonv1.Token
	err    error
}

func (o *outbox) post(token *batonv1.Token, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if token != nil {
		o.tokens = append(o.tokens, token)
	}
	o.err = cmp.Or(o.err, err)
	o.posted.Raise()
}

func (o *outbox) take() ([]*batonv1.Token, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	tokens := o.tokens
	o.tokens = nil
	return tokens, o.err
}
