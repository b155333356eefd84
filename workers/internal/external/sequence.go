package external

import (
	"context"

	"github.com/baton/baton/services/policy/sched"
)

// sequence is a prefill job or a choice, as the scheduler knows it. Each becomes one request to the server.
type sequence struct {
	entry sched.Sequence[*sequence]
	ctx   context.Context
	shed  func(reason error)
	// preempt ends the request for the gateway to resume. Only a choice has one, since a prefill job is pinned.
	preempt func()
	// admitted is closed when the request may go to the server.
	admitted chan struct{}
	// cached is how many of the prompt's tokens the server is thought to have cached.
	cached int
}

func newSequence(ctx context.Context, shed func(error), promptTokens, maxTokens int) *sequence {
	s := &sequence{ctx: ctx, shed: shed, admitted: make(chan struct{})}
	s.entry = sched.Sequence[*sequence]{Owner: s, PromptTokens: promptTokens, MaxTokens: maxTokens}
	return s
}

// Context implements runqueue.Sequence.
func (s *sequence) Context() context.Context { return s.ctx }

// Shed implements runqueue.Sequence.
func (s *sequence) Shed(reason error) { s.shed(reason) }

// await returns when a channel is closed, or with an error when nobody waits for the sequence any more.
func (s *sequence) await(closed <-chan struct{}) error {
	select {
	case <-closed:
		return nil
	case <-s.ctx.Done():
		return context.Cause(s.ctx)
	}
}
