// Package session speaks a worker's side of the protocols, once for every engine. On a decode worker that is the
// Decode stream to a gateway (decode.go). On a prefill worker it is the table of leased jobs (lease.go), and the
// stream of a job's blocks to the decode worker (blocks.go). Packages batch and external do the computing.
package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/notify"
	"github.com/baton/baton/workers/internal/runqueue"
)

// A draining worker asks its requests to migrate after firstLeaving, and then every nextLeaving. The first
// delay lets workers that were stopped together all start draining, so that no request moves to one of them.
const (
	firstLeaving = 100 * time.Millisecond
	nextLeaving  = 500 * time.Millisecond
)

// DecodeBackend runs decode requests on an engine.
type DecodeBackend interface {
	// StartDecode queues a session's choices, and returns without waiting for them. An error
	// is runqueue.ErrDraining, sched.ErrFull or sched.ErrBusy, or else says what is wrong with the request.
	StartDecode(*Session) error
}

type decodeStream = grpc.BidiStreamingServer[batonv1.DecodeRequest, batonv1.DecodeResponse]

// DecodeService serves the Decode streams of one worker. worker.proto gives the order of their messages.
type DecodeService struct {
	batonv1.UnimplementedDecodeServiceServer
	Backend       DecodeBackend
	Incarnation   string
	ContextTokens int
	// Draining is done once the worker takes no new work.
	Draining context.Context
	// Wake is raised when a session has got a message of a live migration. It may be nil.
	Wake notify.Signal

	streams atomic.Int64
}

// Busy reports whether any gateway has yet to get its last token.
func (d *DecodeService) Busy() bool { return d.streams.Load() > 0 }

// Decode implements batonv1.DecodeServiceServer.
func (d *DecodeService) Decode(stream decodeStream) error {
	d.streams.Add(1)
	defer d.streams.Add(-1)
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if first.GetStart().GetIncarnation() != d.Incarnation {
		return status.Error(codes.Unavailable, kvtransfer.ErrWrongIncarnation.Error())
	}

	ctx, cancel := context.WithCancel(stream.Context())
	s := &Session{Start: first.GetStart(), ctx: ctx, posted: notify.New(), flow: newFlowControl(first.GetStart().GetFlow())}
	defer s.goroutines.Wait()
	defer cancel()
	err = s.makeChoices(d.ContextTokens)
	if err == nil {
		err = d.Backend.StartDecode(s)
	}
	switch {
	case errors.Is(err, runqueue.ErrDraining):
		// Leaving tells the gateway that this refusal is no failure. If it cannot be sent, neither can the status.
		_ = stream.Send(leaving())
		return status.Error(codes.Unavailable, err.Error())
	case errors.Is(err, sched.ErrFull) || errors.Is(err, sched.ErrBusy):
		return status.Error(codes.ResourceExhausted, err.Error())
	case err != nil:
		return status.Error(codes.InvalidArgument, err.Error())
	}

	// This ends with the stream, which gRPC ends when Decode returns.
	go s.receive(stream, d.Wake)
	if err := s.send(stream, d.Draining.Done()); err != nil {
		return err
	}
	// The gateway cancels the stream once it has read the last token. Until then, a drain has to wait.
	<-ctx.Done()
	return nil
}

func leaving() *batonv1.DecodeResponse {
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Leaving{Leaving: &batonv1.Leaving{}}}
}

func tokenMessage(token *batonv1.Token) *batonv1.DecodeResponse {
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Token{Token: token}}
}

// Choice is one of the n completions of a prompt.
type Choice struct {
	Index int32
	// Tokens are the prompt, and then any output from a worker that had the request before.
	Tokens []int32
	// TextEnd is the end of that output's text, as far as the gateway has received it.
	TextEnd []byte
	// Context is done once the gateway has stopped this choice or left, or Stop has been called.
	Context context.Context
	Stop    context.CancelFunc
}

// Session is one Decode stream. None of its methods but AwaitReader blocks, so a slow gateway delays no other request.
// They are safe for concurrent use.
type Session struct {
	Start   *batonv1.DecodeStart
	Choices []Choice
	// MaxTokens bounds each choice's output, by the request's own limit and by the context.
	MaxTokens int

	ctx        context.Context
	goroutines sync.WaitGroup
	// posted is raised when the outbox or failure has changed.
	posted notify.Signal
	// saveAsked and takeOver are the latest such messages of a live migration.
	saveAsked atomic.Pointer[batonv1.SaveKV]
	takeOver  atomic.Pointer[batonv1.TakeOver]

	mu sync.Mutex
	// outbox has the messages that are yet to be sent. flow bounds it.
	outbox  []outgoing
	flow    flowControl
	failure error
	// leaseReplies has a channel for each Reserved message that the gateway has yet to answer, the oldest first.
	leaseReplies []chan *batonv1.Lease
}

// makeChoices fills in Choices and MaxTokens, or says why the request does not fit the worker.
func (s *Session) makeChoices(contextTokens int) error {
	prompt := slices.Clip(s.Start.GetPrompt())
	// The last token needs no place in the context, so a prompt that fills the context still gets one.
	s.MaxTokens = contextTokens - len(prompt) + 1
	if asked := int(s.Start.GetParameters().GetMaxTokens()); asked > 0 {
		s.MaxTokens = min(s.MaxTokens, asked)
	}
	resumed := s.Start.GetResume()
	if s.Start.GetStandby() && len(resumed) != 1 {
		return errors.New("a live migration moves exactly one answer")
	}
	count := cmp.Or(len(resumed), max(1, int(s.Start.GetParameters().GetN())))
	if count > formats.MaxChoices {
		return fmt.Errorf("n is %d, but a worker takes %d at most", count, formats.MaxChoices)
	}
	for i := range count {
		c := Choice{Index: int32(i), Tokens: prompt}
		if s.Resumed() {
			c = Choice{Index: resumed[i].GetIndex(), Tokens: slices.Concat(prompt, resumed[i].GetTokens()), TextEnd: resumed[i].GetTextEnd()}
		}
		if err := engine.CheckLength(contextTokens, len(c.Tokens)); err != nil {
			return err
		}
		if len(c.Tokens)-len(prompt) >= s.MaxTokens {
			return fmt.Errorf("answer %d already has all its %d tokens", c.Index, s.MaxTokens)
		}
		c.Context, c.Stop = context.WithCancel(s.ctx)
		s.Choices = append(s.Choices, c)
	}
	return nil
}

// Resumed reports whether another worker began the choices.
func (s *Session) Resumed() bool { return len(s.Start.GetResume()) > 0 }

// Request returns what the scheduler needs to know of the session, apart from its prompt.
func (s *Session) Request() sched.Request {
	return sched.Request{
		Urgency:    s.Start.GetUrgency(),
		Resumed:    s.Resumed(),
		Resumable:  s.Start.GetResumable(),
		MaxRunning: int(s.Start.GetFlow().GetMaxRunning()),
	}
}

// OnFlow has a function called whenever the session is paused or may go on, or more or fewer of its choices may run.
// The function is called under the session's lock.
func (s *Session) OnFlow(onChange func(sched.Flow)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flow.onChange = onChange
}

// AwaitReader returns once the session is not paused, or ctx is done.
func (s *Session) AwaitReader(ctx context.Context) {
	s.mu.Lock()
	resumed := s.flow.resumed
	s.mu.Unlock()
	if resumed == nil {
		return
	}
	select {
	case <-resumed:
	case <-ctx.Done():
	}
}

// Go runs f in a goroutine that the session waits for. f must return once the choices' contexts are done.
func (s *Session) Go(f func()) { s.goroutines.Go(f) }

// SendReserved tells the gateway that the sequence has its slot, so that the gateway dispatches a prefill job.
// The channel gets the job's lease, or nil if no prefill worker took the job.
func (s *Session) SendReserved() <-chan *batonv1.Lease {
	reply := make(chan *batonv1.Lease, 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leaseReplies = append(s.leaseReplies, reply)
	s.post(outgoing{message: &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Reserved{Reserved: &batonv1.Reserved{}}}})
	return reply
}

// SendReleased tells the gateway to cancel the latest job, which would otherwise pin its blocks until its lease expires.
// failure says why the pull failed if another SendReserved follows for that reason, and is nil otherwise.
func (s *Session) SendReleased(failure error) {
	released := new(batonv1.Released)
	if failure != nil {
		released.Failure = failure.Error()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.post(outgoing{message: &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Released{Released: released}}})
}

// SaveAsked returns the gateway's latest SaveKV, or nil. SendSaved answers it.
func (s *Session) SaveAsked() *batonv1.SaveKV { return s.saveAsked.Load() }

// SendSaved tells the gateway that the target of a live migration can fetch the blocks.
func (s *Session) SendSaved() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.post(outgoing{message: &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Saved{Saved: &batonv1.Saved{}}}})
}

// SendReady tells the gateway that this worker, the target of a live migration, has the KV of so many tokens.
func (s *Session) SendReady(kvTokens int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.post(outgoing{message: &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Ready{Ready: &batonv1.Ready{KvTokens: int32(kvTokens)}}}})
}

// TakeOver returns the gateway's answer to SendReady, or nil while there is none.
func (s *Session) TakeOver() *batonv1.TakeOver { return s.takeOver.Load() }

// Emit sends a token to the gateway. If the choice's next token is ready by then, the gateway sends both to the client in one write.
func (s *Session) Emit(token *batonv1.Token) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.post(outgoing{message: tokenMessage(token), mayJoinNext: true})
	s.flow.emit()
}

// EmitChunk sends tokens that an external engine gave as one chunk. The gateway passes them on as exactly that chunk.
func (s *Session) EmitChunk(tokens []*batonv1.Token) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, token := range tokens {
		s.post(outgoing{message: tokenMessage(token), mayJoinNext: i+1 < len(tokens)})
		s.flow.emit()
	}
}

// Fail ends the stream with a gRPC status, after the messages so far. Only the first failure counts.
func (s *Session) Fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failure = cmp.Or(s.failure, err)
	s.posted.Raise()
}

// Shed ends a request whose place has gone to a more urgent one.
func (s *Session) Shed(reason error) { s.Fail(status.Error(codes.ResourceExhausted, reason.Error())) }

// Preempt ends a resumable request whose slot has gone to another, after the tokens so far.
func (s *Session) Preempt() { s.Fail(status.Error(codes.Aborted, "the request was preempted")) }

// post needs the lock.
func (s *Session) post(next outgoing) {
	s.outbox = append(s.outbox, next)
	s.posted.Raise()
}

func (s *Session) takeOutbox() ([]outgoing, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	messages := s.outbox
	s.outbox = nil
	return messages, s.failure
}

// send writes the outbox to the stream until every choice has finished. While the worker drains, it also asks
// the gateway to migrate the request, whether that has tokens yet or not. A choice that the gateway
// has stopped never finishes here; the gateway then cancels the stream itself.
func (s *Session) send(stream decodeStream, drainBegins <-chan struct{}) error {
	unfinished := len(s.Choices)
	var askToLeave <-chan time.Time
	for {
		select {
		case <-s.posted:
		case <-drainBegins:
			drainBegins = nil
			askToLeave = time.After(firstLeaving)
		case <-askToLeave:
			askToLeave = time.After(nextLeaving)
			if err := stream.Send(leaving()); err != nil {
				return err
			}
		case <-s.ctx.Done():
			return s.ctx.Err()
		}

		messages, failure := s.takeOutbox()
		unfinished -= countFinishes(messages)
		markMore(messages)
		for len(messages) > 0 {
			message, used := nextMessage(messages, s.Start.GetAcceptsTokens())
			if err := stream.Send(message); err != nil {
				return err
			}
			if message.GetToken() != nil || message.GetTokens() != nil {
				s.mu.Lock()
				s.flow.sent(used)
				s.mu.Unlock()
			}
			messages = messages[used:]
		}
		if unfinished == 0 {
			return nil
		}
		if failure != nil {
			return failure
		}
	}
}

// receive handles the gateway's messages until the stream ends.
func (s *Session) receive(stream decodeStream, wake notify.Signal) {
	for {
		message, err := stream.Recv()
		if err != nil {
			return
		}
		switch kind := message.GetKind().(type) {
		case *batonv1.DecodeRequest_Source:
			s.deliverLease(kind.Source.GetLease())
		case *batonv1.DecodeRequest_Stop:
			if i := slices.IndexFunc(s.Choices, func(c Choice) bool { return c.Index == kind.Stop }); i >= 0 {
				s.Choices[i].Stop()
			}
		case *batonv1.DecodeRequest_Flow:
			s.mu.Lock()
			s.flow.set(kind.Flow.GetTokenLimit(), int(kind.Flow.GetMaxRunning()))
			s.mu.Unlock()
		case *batonv1.DecodeRequest_SaveKv:
			s.saveAsked.Store(kind.SaveKv)
			wake.Raise()
		case *batonv1.DecodeRequest_TakeOver:
			s.takeOver.Store(kind.TakeOver)
			wake.Raise()
		}
	}
}

func (s *Session) deliverLease(lease *batonv1.Lease) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.leaseReplies) > 0 {
		s.leaseReplies[0] <- lease
		s.leaseReplies = s.leaseReplies[1:]
	}
}
