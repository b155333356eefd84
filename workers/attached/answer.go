package attached

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine/remote"
)

// answer is one request to the server.
type answer struct {
	*request
	index int32
	asked remote.Request
	// earlier is what another worker gave it, and tokens are those of this one.
	earlier *batonv1.BegunAnswer
	tokens  []int32
	stop    context.CancelCauseFunc
	// leads is set for the answer whose times the report has.
	leads   bool
	started atomic.Bool
}

// run has the others wait for the leader's first token, so that they find the prompt in the server's cache.
func (a *answer) run(ctx context.Context, leads bool) error {
	a.leads = leads
	if leads {
		if err := a.awaitSeat(ctx); err != nil {
			return err
		}
		return a.lead(ctx)
	}
	select {
	case <-a.begun:
		return a.generate(ctx, nil, func() {})
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// generate calls atFirst before the first token goes out.
func (a *answer) generate(ctx context.Context, ticket *batonv1.Ticket, atFirst func()) error {
	w, asked := a.worker, a.asked
	asked.Ticket = ticket.GetData()
	seam, err := newSeam(ctx, w.server, a.earlier)
	if err != nil {
		return err
	}
	sent, last := time.Now(), time.Time{}
	err = w.server.Generate(ctx, asked, func(chunk remote.Chunk) error {
		if err := seam.mend(ctx, &chunk); err != nil {
			return err
		}
		now, first, gap := time.Now(), len(a.tokens) == 0, time.Since(last)
		switch {
		case len(chunk.Tokens) == 0 && chunk.Text == "" && chunk.Finish == batonv1.FinishReason_FINISH_REASON_UNSPECIFIED:
			return nil
		case first && len(chunk.Tokens) == 0:
			return status.Error(codes.Internal, w.server.Engine+" failed: it gave no token ids")
		case first:
			a.started.Store(true)
			atFirst()
			gap = 0
		}
		report := a.account(chunk, ticket, now.Sub(sent))
		last, a.tokens = now, append(a.tokens, chunk.Tokens...)
		w.noteTokens(a.entry, len(chunk.Tokens), gap)
		if err := a.pass(chunk, report); err != nil || !first || !a.leads {
			return err
		}
		close(a.begun)
		w.remember(a.chain)
		return nil
	})
	// The next turn of a chat begins with this one.
	w.suspect(err)
	if len(a.tokens) > 1 {
		w.remember(w.chain(asked.Salt, slices.Concat(asked.Prompt, a.tokens)))
	}
	return err
}

// account returns the report, if the chunk adds to it. What a server does not break down counts as prefill.
func (a *answer) account(chunk remote.Chunk, ticket *batonv1.Ticket, took time.Duration) *batonv1.DecodeReport {
	first, report := len(a.tokens) == 0, a.report
	if !a.leads || !first && chunk.Cache == nil {
		return nil
	}
	if first {
		report.Prefill, report.ByTicket, report.Cache = durationpb.New(took), ticket != nil, ticket.GetCache()
	}
	if first && ticket.GetPrefill() != nil {
		report.Prefill, report.FirstStep = ticket.GetPrefill(), report.GetPrefill()
	}
	if first && ticket == nil {
		a.worker.notePrefill(a.entry, chunk.Cache, took)
	}
	if chunk.Cache != nil {
		report.Cache = chunk.Cache
		if ticket == nil {
			report.PromptTokensComputed = int32(a.prompt) - chunk.Cache.GetMemoryTokens()
		}
	}
	return proto.CloneOf(report)
}

// pass sends a chunk's tokens together, so the first has the whole gap and the others none. The last has the text.
func (a *answer) pass(chunk remote.Chunk, report *batonv1.DecodeReport) error {
	tokens := make([]*batonv1.Token, max(1, len(chunk.Tokens)))
	for i := range tokens {
		tokens[i] = &batonv1.Token{Index: a.index, More: i+1 < len(tokens), Bare: len(chunk.Tokens) == 0}
		if i < len(chunk.Tokens) {
			tokens[i].Id = chunk.Tokens[i]
		}
		if i < len(chunk.Logprobs) {
			tokens[i].Logprob = chunk.Logprobs[i]
		}
	}
	last := tokens[len(tokens)-1]
	tokens[0].Report, last.Piece, last.FinishReason = report, []byte(chunk.Text), chunk.Finish
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, token := range tokens {
		if err := a.stream.Send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Token{Token: token}}); err != nil {
			return err
		}
	}
	return nil
}
