package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/baton/baton/services/cluster/rpc"

	"github.com/baton/baton/services/cluster/bus"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/observe"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
)

const (
	// patience is how many times a predicted time is waited for.
	patience = 4
	// maxOffers is how many prefill workers are offered one job.
	maxOffers = 3
	// After maxFailedPrefillers, decode workers compute a prompt themselves, in case it is what ends the others.
	maxFailedPrefillers = 2
)

// able keeps the decode workers that read the prompt's tokens and have room for them.
func (g *generation) able(decoders []*batonv1.Worker) ([]*batonv1.Worker, error) {
	decoders = slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool {
		return g.tokenizer != "" && w.GetFingerprint().GetTokenizer() != g.tokenizer || !g.canTakeOver(w) || g.barred(w)
	})
	decoders, err := g.servable(decoders)
	if len(decoders) == 0 {
		return nil, cmp.Or(err, error(errNoDecoder))
	}
	var longest int32
	for _, w := range decoders {
		longest = max(longest, w.GetCapacity().GetContextTokens())
	}
	if g.longest > int(longest) {
		return nil, &Error{
			Code: codes.InvalidArgument, Field: g.promptField(), Reason: "context_length_exceeded",
			Message: fmt.Sprintf("the prompt has %d tokens, but the model's context holds %d; shorten it", len(g.tokens), longest),
		}
	}
	return slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool { return g.longest > int(w.GetCapacity().GetContextTokens()) }), nil
}

func (g *generation) barred(w *batonv1.Worker) bool {
	return g.only != nil && !slices.Contains(g.only, w.GetIncarnation()) || slices.Contains(g.failedPrefillers, w.GetIncarnation())
}

func (g *generation) maxTokens() int { return int(cmp.Or(g.Parameters.GetMaxTokens(), math.MaxInt32)) }

func (g *generation) toRoute() route.Request {
	return route.Request{
		Tokens: len(g.routed), MaxTokens: g.maxTokens() - (len(g.routed) - len(g.tokens)), Chain: g.chain,
		Class: g.history.class, TTFTLeft: g.due().Seconds(), ITL: g.objective.ITL.Seconds(), Seed: g.seed, Sticky: g.sticky,
	}
}

// book plans the request on the decode workers that it may use, and that fit.
func (g *generation) book(choose chooser, fits func(*route.Candidate) bool) (fleet.Booking, error) {
	g.ticket = rand.Uint64()
	first, split := g.firstIndex == 0 && !g.out.begun(), g.split
	// One job serves only one answer's tokens, and a worker that lingers has them all.
	if len(g.resume) > 1 || g.lingers || len(g.failedPrefillers) >= maxFailedPrefillers {
		split = route.Never
	}
	return g.relay.Fleet.Book(g.model, g.ticket, func(view route.View) (route.Plan, error) {
		var workers []*batonv1.Worker
		for _, c := range view.Decoders {
			if fits(c) {
				workers = append(workers, c.Worker)
			}
		}
		workers, err := g.able(choose.allowed(workers))
		if err != nil {
			return route.Plan{}, err
		}
		workers = prefer(prefer(prefer(workers, choose.trusts), g.sameModel), g.hasBudget)
		view.Prefillers = slices.DeleteFunc(view.Prefillers, func(c *route.Candidate) bool { return g.barred(c.Worker) })
		if len(workers) < len(view.Decoders) {
			view.Decoders = slices.DeleteFunc(view.Decoders, func(c *route.Candidate) bool { return !slices.Contains(workers, c.Worker) })
		}
		plan := route.Route(g.relay.Router, split, view, g.toRoute())
		if plan.Decode.Candidate == nil {
			return plan, &Error{Code: codes.Unavailable, Reason: rpc.PrefillUnavailable, Message: "this model's decode servers cannot prefill, and " + plan.Obstacle.Error()}
		}
		if first {
			err = g.checkObjective(cost.Duration(plan.SafeTTFT()))
		}
		return plan, err
	})
}

// bookAttempt is for the attempt that begins now.
func (g *generation) bookAttempt(choose chooser) (booking fleet.Booking, err error) {
	if g.next != nil {
		booking, g.next = *g.next, nil
	} else {
		g.takeStock()
		booking, err = g.book(choose, func(*route.Candidate) bool { return true })
		if err != nil {
			return booking, err
		}
	}
	g.timeline.addPlan(booking.Plan)
	g.allowSilence(g.objective.TTFT + cost.Duration(patience*(booking.TTFT+cost.LongestCall(booking.Decode.Worker, g.longest))))
	return booking, nil
}

// bookAnother finds another prefill worker for a decode worker that has reserved.
func (g *generation) bookAnother(decoder *batonv1.Worker, tried []string) (fleet.Booking, error) {
	return g.relay.Fleet.Book(g.model, g.ticket, func(view route.View) (route.Plan, error) {
		view.Decoders = []*route.Candidate{{Worker: decoder}}
		view.Prefillers = slices.DeleteFunc(view.Prefillers, func(c *route.Candidate) bool {
			return slices.Contains(tried, c.GetIncarnation()) || g.barred(c.Worker)
		})
		plan := route.Route(g.relay.Router, route.Always, view, g.toRoute())
		return route.Plan{Prefill: plan.Prefill}, plan.Obstacle
	})
}

// dispatch offers the tokens to the booked prefill worker, and then to others. Without a taker the
// lease is nil, and the reasons are in the record. A booking serves once; later jobs are planned anew.
func (d *decoding) dispatch(ctx context.Context) *batonv1.Lease {
	booking, err := d.booking, ctx.Err()
	if d.reserved && err == nil {
		booking, err = d.bookAnother(d.decoder, nil)
		if err != nil {
			d.timeline.fallBack(observe.OfPrefill, err.Error())
		}
	}
	for tried := []string(nil); err == nil; booking, err = d.bookAnother(d.decoder, tried) {
		lease, refusal := d.offer(ctx, booking)
		if refusal == nil {
			return lease
		}
		d.endPrefill()
		if ctx.Err() == nil && errors.Is(refusal, bus.ErrNoAnswer) {
			d.relay.Fleet.Unheard(d.prefiller.GetIncarnation())
		}
		d.timeline.fallBack(observe.OfPrefill, fmt.Sprintf("%s did not take the job: %v", d.prefiller.GetId(), refusal))
		tried = append(tried, d.prefiller.GetIncarnation())
		if ctx.Err() != nil || len(tried) == maxOffers {
			break
		}
	}
	return nil
}

func (d *decoding) offer(ctx context.Context, booking fleet.Booking) (*batonv1.Lease, error) {
	d.jobs++
	d.prefiller = booking.Prefill.Worker
	id := &batonv1.JobID{RequestId: d.id, Attempt: d.jobs, Incarnation: d.prefiller.GetIncarnation()}
	// Closing the pull cancels a job too, but the pull may never have begun.
	d.withdraw = func() {
		d.relay.Bus.Cancel(id)
		booking.Started()
	}
	lease, err := d.relay.Bus.Dispatch(ctx, &batonv1.PrefillJob{
		Id: id, Fingerprint: d.decoder.GetFingerprint(), Tokens: d.routed[:len(d.routed)-1], Cache: d.plan(booking.Prefill), Urgency: d.urgency(),
		Patience: durationpb.New(cost.Duration(patience * cost.LongestCall(d.decoder, int(d.decoder.GetCapacity().GetContextTokens())))),
	})
	if err == nil {
		d.timeline.prefiller = d.prefiller.GetId()
	}
	return lease, err
}

// allowSilence raises the stall limit, unless the operator has set one.
func (a *admitted) allowSilence(predicted time.Duration) {
	if a.relay.StallLimit == 0 {
		a.stall.restart(predicted)
	}
}
