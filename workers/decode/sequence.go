package decode

import (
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

// sequence is one request. The loop owns it; its handler uses only ctx, handoff and out.
//
// It can step once all its tokens but the last are cached, however they got there.
type sequence struct {
	line.Seat
	ctx       context.Context
	tokens    []int32 // the prompt, then the output
	prompt    int
	maxTokens int
	ignoreEOS bool
	sampler   *sampling.Sampler
	handoff   *handoff // nil on the local route
	awaiting  bool     // more KV is expected from the handoff
	ended     bool
	out       outbox
	account   account
}

func (s *sequence) generated() int { return len(s.tokens) - s.prompt }
func (s *sequence) canStep() bool  { return !s.Gone() && s.Cached == len(s.tokens)-1 }

func (s *sequence) Context() context.Context { return s.ctx }
func (s *sequence) Gone() bool               { return s.ended || s.ctx.Err() != nil }
func (s *sequence) Wants() int               { return policy.Reservation(s.prompt, s.generated(), s.maxTokens) }
func (s *sequence) Backlog() int             { return len(s.Uncomputed()) }

func (s *sequence) Uncomputed() []int32 {
	if s.awaiting {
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

func (s *sequence) fail(err error) {
	s.ended = true
	s.out.post(nil, err)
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

// account is a sequence's share of the record.
type account struct {
	kvBytes, promptComputed, preemptions int
	fallback                             string
	remotePrefill, transfer              time.Duration
	localStart, localEnd                 time.Time
	// ready is when the sequence last got KV, or its slot.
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

// outbox never blocks the loop, so a slow reader delays nobody else. max_tokens bounds it.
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
	o.err = err
	o.posted.Raise()
}

func (o *outbox) take() ([]*batonv1.Token, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	tokens := o.tokens
	o.tokens = nil
	return tokens, o.err
}
