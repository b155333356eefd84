package relay

import (
	"context"
	"slices"
	"time"

	"github.com/baton/baton/gateway/internal/fleet"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/route"
)

// place is where a generation stands before an attempt.
type place struct {
	// resume is empty before the first token.
	resume []*batonv1.BegunAnswer
	// routed are the tokens that one worker's prefill serves: the prompt, and the output too if one answer is left.
	routed []int32
	// longest is the context that a worker must have room for.
	longest int
	// former delivered the latest token, and lingers if it is draining and can still hand its blocks on.
	former  *batonv1.Worker
	lingers bool
	// next, if set, has been booked for the next attempt.
	next *fleet.Booking
}

// takeStock readies the next attempt. The text stages stay as they are, so they miss nothing of the change.
func (g *generation) takeStock() {
	if !g.timeline.begun() {
		return
	}
	g.resume, g.routed = nil, g.tokens
	for index, c := range g.choices {
		if !c.finished {
			g.resume = append(g.resume, &batonv1.BegunAnswer{Index: int32(index), Tokens: c.tokens, TextEnd: slices.Clone(c.textEnd)})
			g.longest = max(g.longest, len(g.tokens)+len(c.tokens))
		}
	}
	if len(g.resume) == 1 {
		g.routed = slices.Concat(g.tokens, g.resume[0].GetTokens())
	}
	clear(g.chains)
	g.chain(g.former.GetFingerprint())
}

// canTakeOver reports whether a worker reads the tokens so far as the client's answer means them.
func (p *place) canTakeOver(w *batonv1.Worker) bool {
	return p.former == nil || w.GetResumes() && w.GetFingerprint().GetTokenizer() == p.former.GetFingerprint().GetTokenizer()
}

func (p *place) sameModel(w *batonv1.Worker) bool {
	return p.former == nil || kvtransfer.Root(w.GetFingerprint(), "") == kvtransfer.Root(p.former.GetFingerprint(), "")
}

// hasBudget reports whether a worker's context lets the answers grow as long as the former one's did.
func (g *generation) hasBudget(w *batonv1.Worker) bool {
	return int(w.GetCapacity().GetContextTokens()) >= min(int(g.former.GetCapacity().GetContextTokens()), len(g.tokens)+g.maxTokens()-1)
}

// leave books a worker to take over from one that is draining. It reports false unless that
// worker answers now, has a seat, and would give the same answers, since there is no way back.
func (g *generation) leave(ctx context.Context, decoder *batonv1.Worker) bool {
	if g.timeline.begun() && g.relay.Migrations <= 0 {
		return false
	}
	g.takeStock()
	ticket, choose := g.ticket, chooser{excluded: append(g.relay.Fleet.Suspects(), decoder.GetIncarnation())}
	g.lingers = g.former == decoder
	booking, err := g.book(choose, func(c *route.Candidate) bool {
		return g.sameModel(c.Worker) && g.hasBudget(c.Worker) && c.HasSeat(g.toRoute())
	})
	if err == nil {
		if g.relay.takesWork(ctx, booking.Decode.Worker) {
			g.next = &booking
			return true
		}
		booking.Release()
	}
	g.ticket, g.lingers = ticket, false
	return false
}

// takesWork asks a worker itself. A stream waits meanwhile.
func (r *Relay) takesWork(ctx context.Context, w *batonv1.Worker) bool {
	const limit = 500 * time.Millisecond
	asking, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	presence, err := r.Workers.Ping(asking, Peer(w))
	if err != nil && ctx.Err() == nil {
		r.Fleet.Suspect(w.GetIncarnation(), err)
	}
	return err == nil && presence.GetWorker().GetDraining() == ""
}

// inherit has a plan take its blocks from a former worker that lingers.
func (g *generation) inherit(plan *batonv1.CachePlan, decoder *batonv1.Worker) *batonv1.CachePlan {
	// No other worker has the answer's blocks.
	plan.Spare = plan.GetSpare() && len(g.resume) == 0
	if g.lingers && kvtransfer.Compatible(g.former.GetFingerprint(), decoder.GetFingerprint()) == nil {
		plan.Sources = []*batonv1.CacheSource{{Address: g.former.GetAddress(), Incarnation: g.former.GetIncarnation(), End: int32(g.longest - 1)}}
	}
	return plan
}
