package external

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

// choice is one completion of a decode request. It runs in a goroutine of its own.
type choice struct {
	*sequence
	request *request
	index   int32
	prompt  engineclient.Request
	earlier earlierOutput
	// output has the tokens from this worker's server. hasOutput says whether there are any, to other goroutines too.
	output    []int32
	hasOutput atomic.Bool
}

func (c *choice) isFirst() bool { return c == c.request.choices[0] }

// run takes the choice from the queue to its last token.
func (c *choice) run() {
	defer c.request.worker.queue.Finish(&c.entry)
	err := c.await(c.admitted)
	switch {
	case err != nil:
	case c.isFirst():
		err = c.runFirst()
	default:
		err = c.runLater()
	}
	// A choice that the gateway has stopped is no failure of the request.
	if err != nil && c.ctx.Err() == nil {
		c.request.session.Fail(err)
	}
}

func (c *choice) runLater() error {
	if err := c.await(c.request.promptCached); err != nil {
		return err
	}
	return c.generate(c.ctx, nil, func() {})
}

// runFirst gets the prompt's KV by a hand-off if the gateway planned one. Otherwise, or if that fails, the server prefills.
func (c *choice) runFirst() error {
	w := c.request.worker
	var failure error = handOffError{reason: "no prefill worker took the job"}
	if c.request.session.Start.GetAwaitKv() {
		failure = c.tryHandOffs(failure)
	}
	lastHandOff, canFallBack := errors.AsType[handOffError](failure)
	switch {
	case !canFallBack || c.ctx.Err() != nil:
		return failure
	case !w.server.NeedsPeer:
		w.queue.Update(&c.entry, sched.Progress{Computed: c.cached})
		return c.generate(c.ctx, nil, func() {})
	case lastHandOff.byOwnServer:
		return status.Error(codes.Internal, lastHandOff.reason)
	default:
		// WithDetails fails only for the code OK.
		s, _ := status.Newf(codes.Unavailable, "its server cannot prefill, and the hand-off failed: %v", failure).
			WithDetails(&errdetails.ErrorInfo{Reason: rpc.PrefillUnavailable})
		return s.Err()
	}
}

// tryHandOffs runs the choice on the KV of one prefill job after the other, since a ticket can be used only once.
// It returns nil once the choice has run to its end. If no prefill worker takes a job, it returns the latest failure.
func (c *choice) tryHandOffs(failure error) error {
	s := c.request.session
	var handOffs retry.HandOffs
	for {
		var lease *batonv1.Lease
		select {
		case lease = <-s.SendReserved():
		case <-c.ctx.Done():
		}
		if lease == nil {
			return failure
		}
		failure = runHandOff(c, lease)
		if _, ok := errors.AsType[handOffError](failure); !ok || c.ctx.Err() != nil {
			return failure
		}
		if c.hasOutput.Load() {
			// The prefill worker failed just as the first token came, so the gateway has to resume the choice.
			return status.Error(codes.Unavailable, failure.Error())
		}
		end := retry.PullFailed
		if errors.Is(failure, errNoTicket) {
			end = retry.UnusableKV
		}
		if !handOffs.Ended(end) {
			c.request.report.Fallback = failure.Error()
			s.SendReleased(nil)
			return failure
		}
		s.SendReleased(failure)
	}
}

// generate has the server run the choice, with a prefill server's ticket if there is one. It calls atFirstToken before that is sent.
func (c *choice) generate(ctx context.Context, ticket *batonv1.Ticket, atFirstToken func()) error {
	r := c.request
	w := r.worker
	plan := r.session.Start.GetCache()
	text, err := newResumedText(ctx, w.server, c.earlier)
	if err != nil {
		return err
	}
	var prefill *prefillTimer
	if c.isFirst() && ticket == nil {
		prefill = w.costs.startPrefill()
		defer prefill.stop()
	}
	steps := w.costs.startStream(len(c.prompt.Prompt))
	defer steps.stop()

	prompt := c.prompt
	prompt.Ticket = ticket.GetData()
	sent := time.Now()
	err = w.server.Generate(ctx, prompt, func(chunk engineclient.Chunk) error {
		if err := text.correct(ctx, &chunk); err != nil {
			return err
		}
		isEmpty := len(chunk.Tokens) == 0 && chunk.Text == "" && chunk.Finish == batonv1.FinishReason_FINISH_REASON_UNSPECIFIED
		isFirstChunk := len(c.output) == 0
		switch {
		case isEmpty:
			return nil
		case isFirstChunk && len(chunk.Tokens) == 0:
			return status.Error(codes.Internal, w.server.Engine+" failed: it gave no token ids")
		case isFirstChunk:
			c.hasOutput.Store(true)
			atFirstToken()
			prefill.observe(c.sequence, chunk.Cache)
		}
		report := c.updateReport(chunk, ticket, time.Since(sent))
		c.output = append(c.output, chunk.Tokens...)
		steps.observe(len(chunk.Tokens))
		w.queue.Update(&c.entry, sched.Progress{Computed: len(prompt.Prompt) + len(c.output) - 1, Generated: len(c.output)})
		c.emit(chunk, report)
		if isFirstChunk && c.isFirst() {
			close(r.promptCached)
			w.recordSent(plan, r.prompt)
		}
		// A server cannot be told to pause. While its stream is not read, it keeps the tokens itself.
		r.session.AwaitReader(ctx)
		return nil
	})
	w.Health.checkAfter(err)
	if len(c.output) > 1 {
		// The next turn of a chat begins with this one.
		w.recordSent(plan, w.chain(plan, slices.Concat(prompt.Prompt, c.output)))
	}
	return err
}

// updateReport returns the request's report if a chunk adds to it, or else nil. sinceSent is the time since the server was asked.
func (c *choice) updateReport(chunk engineclient.Chunk, ticket *batonv1.Ticket, sinceSent time.Duration) *batonv1.DecodeReport {
	isFirstChunk := len(c.output) == 0
	if !c.isFirst() || !isFirstChunk && chunk.Cache == nil {
		return nil
	}
	report := c.request.report
	if isFirstChunk {
		report.ByTicket = ticket != nil
		report.Cache = ticket.GetCache()
		// All the time to the first token counts as prefill, unless the ticket says how long the prefill took.
		report.Prefill = durationpb.New(sinceSent)
		if ticket.GetPrefill() != nil {
			report.FirstStep = report.GetPrefill()
			report.Prefill = ticket.GetPrefill()
		}
	}
	if chunk.Cache != nil {
		report.Cache = chunk.Cache
		if ticket == nil {
			report.PromptTokensComputed = int32(c.entry.PromptTokens) - chunk.Cache.GetMemoryTokens()
		}
	}
	return proto.CloneOf(report)
}

// emit sends a chunk's tokens together. The first has the report, and the last has the whole chunk's text.
func (c *choice) emit(chunk engineclient.Chunk, report *batonv1.DecodeReport) {
	tokens := make([]*batonv1.Token, max(1, len(chunk.Tokens)))
	for i := range tokens {
		tokens[i] = &batonv1.Token{Index: c.index, Bare: len(chunk.Tokens) == 0}
		if i < len(chunk.Tokens) {
			tokens[i].Id = chunk.Tokens[i]
		}
		if i < len(chunk.Logprobs) {
			tokens[i].Logprob = chunk.Logprobs[i]
		}
	}
	tokens[0].Report = report
	last := tokens[len(tokens)-1]
	last.Piece = []byte(chunk.Text)
	last.FinishReason = chunk.Finish
	c.request.session.EmitChunk(tokens)
}
