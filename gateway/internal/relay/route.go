package relay

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/observe"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// patience is how many times a predicted time is waited for.
const patience = 4

// able keeps the decode workers that read the prompt's tokens and have room for them.
func (g *generation) able(decoders []*batonv1.Worker) ([]*batonv1.Worker, error) {
	decoders = slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool {
		return g.tokenizer != "" && w.GetFingerprint().GetTokenizer() != g.tokenizer
	})
	if len(decoders) == 0 {
		return nil, errNoDecoder
	}
	var longest int32
	for _, w := range decoders {
		longest = max(longest, w.GetCapacity().GetContextTokens())
	}
	if len(g.tokens) > int(longest) {
		return nil, &Error{
			Code: codes.InvalidArgument, Field: g.promptField(), Reason: "context_length_exceeded",
			Message: fmt.Sprintf("the prompt has %d tokens, but the model's context holds %d; shorten it", len(g.tokens), longest),
		}
	}
	return slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool { return len(g.tokens) > int(w.GetCapacity().GetContextTokens()) }), nil
}

func (g *generation) toRoute() policy.Request {
	return policy.Request{
		Tokens: len(g.tokens), MaxTokens: int(cmp.Or(g.Parameters.GetMaxTokens(), math.MaxInt32)), Chain: g.chain,
		Class: g.history.class, TTFTLeft: g.ttftLeft().Seconds(), ITL: g.objective.ITL.Seconds(), Seed: g.seed, Sticky: g.sticky,
	}
}

// book plans the request on the decode workers that have not been tried.
func (g *generation) book(tried []string) (fleet.Booking, error) {
	g.ticket = rand.Uint64()
	first := g.firstIndex == 0 && !g.out.begun()
	booking, err := g.relay.Fleet.Book(g.model, g.ticket, func(view policy.View) (policy.Plan, error) {
		var workers []*batonv1.Worker
		for _, c := range view.Decoders {
			workers = append(workers, c.Worker)
		}
		workers, err := g.able(without(workers, tried))
		if err != nil {
			return policy.Plan{}, err
		}
		view.Decoders = slices.DeleteFunc(view.Decoders, func(c *policy.Candidate) bool { return !slices.Contains(workers, c.Worker) })
		plan := policy.Route(g.relay.Router, g.relay.Split, view, g.toRoute())
		if first {
			err = g.checkObjective(policy.Duration(plan.TTFT))
		}
		return plan, err
	})
	if err == nil {
		g.timeline.addPlan(booking.Plan)
		g.allowSilence(g.objective.TTFT + policy.Duration(patience*(booking.TTFT+policy.LongestCall(booking.Decode.Worker, len(g.tokens)))))
	}
	return booking, err
}

// bookAnother finds another prefill worker for a decode worker that has reserved.
func (g *generation) bookAnother(decoder *batonv1.Worker, tried []string) (fleet.Booking, error) {
	return g.relay.Fleet.Book(g.model, g.ticket, func(view policy.View) (policy.Plan, error) {
		view.Decoders = []*policy.Candidate{{Worker: decoder}}
		view.Prefillers = slices.DeleteFunc(view.Prefillers, func(c *policy.Candidate) bool { return slices.Contains(tried, c.GetIncarnation()) })
		plan := policy.Route(g.relay.Router, policy.Always, view, g.toRoute())
		return policy.Plan{Prefill: plan.Prefill}, plan.Obstacle
	})
}

// dispatch offers the prompt to the booked prefill worker, and then to others. Without a taker the
// lease is nil, and the reasons are in the record. end withdraws whatever is left of the job.
// A stale booking has been used, and the prefill worker is chosen anew.
func (g *generation) dispatch(ctx context.Context, booking fleet.Booking, stale bool) (lease *batonv1.Lease, end func()) {
	decoder, err := booking.Decode.Worker, ctx.Err()
	if stale && err == nil {
		if booking, err = g.bookAnother(decoder, nil); err != nil {
			g.timeline.fallBack(observe.OfPrefill, err.Error())
		}
	}
	var tried []string
	for err == nil && len(tried) < attempts {
		prefiller, started := booking.Prefill, booking.Started
		g.jobs++
		id := &batonv1.JobID{RequestId: g.id, Attempt: g.jobs, Incarnation: prefiller.GetIncarnation()}
		// Closing the pull cancels a job too, but the pull may never have begun.
		end = func() {
			g.relay.Bus.Cancel(id)
			started()
		}
		lease, err = g.relay.Bus.Dispatch(ctx, &batonv1.PrefillJob{
			Id: id, Fingerprint: decoder.GetFingerprint(), Tokens: g.tokens[:len(g.tokens)-1], Cache: g.plan(prefiller), Urgency: g.urgency(g.ticket),
			Patience: durationpb.New(policy.Duration(patience * policy.LongestCall(decoder, int(decoder.GetCapacity().GetContextTokens())))),
		})
		if err == nil {
			g.timeline.prefiller = prefiller.GetId()
			return lease, end
		}
		end()
		g.timeline.fallBack(observe.OfPrefill, fmt.Sprintf("%s did not take the job: %v", prefiller.GetId(), err))
		if tried, err = append(tried, prefiller.GetIncarnation()), ctx.Err(); err == nil && len(tried) < attempts {
			booking, err = g.bookAnother(decoder, tried)
		}
	}
	return nil, func() {}
}

// allowSilence raises the stall limit, unless the operator has set one.
func (a *admitted) allowSilence(predicted time.Duration) {
	if a.relay.StallLimit == 0 {
		a.stall.raise(predicted)
	}
}
