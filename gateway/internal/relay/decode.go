package relay

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/status"

	"github.com/baton/baton/services/telemetry/stats"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/fleet"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// decoding is one attempt: a stream to one decode worker.
type decoding struct {
	*generation
	booking fleet.Booking
	decoder *batonv1.Worker
	stream  grpc.BidiStreamingClient[batonv1.DecodeRequest, batonv1.DecodeResponse]
	// prefiller has the present job, and withdraw ends that.
	prefiller *batonv1.Worker
	withdraw  func()
	reserved  bool
	// chunk has the tokens that are yet to be delivered.
	chunk []*batonv1.Token
	// ifCut is what a failure of the link would mean.
	ifCut mishap
}

func (g *generation) decodeOn(ctx context.Context, booking fleet.Booking) error {
	d := &decoding{generation: g, booking: booking, decoder: booking.Decode.Worker, ifCut: broken}
	conn, release, err := g.relay.Workers.Get(Peer(d.decoder))
	if err != nil {
		return err
	}
	defer release()
	// Leaving this function frees the sequence.
	streamCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	d.stream, err = batonv1.NewDecodeServiceClient(conn).Decode(streamCtx)
	if err != nil {
		return blame(ctx, "decode", d.decoder, err, unreachable)
	}
	d.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: &batonv1.DecodeStart{
		Incarnation: d.decoder.GetIncarnation(), Prompt: g.tokens, Parameters: g.seeded, Form: g.form, Resume: g.resume, SeedDrawn: g.Parameters == nil || g.Parameters.Seed == nil,
		AwaitKv: booking.Prefill.Candidate != nil, Cache: g.inherit(g.plan(booking.Decode), d.decoder), Urgency: g.urgency(),
	}}})
	g.lingers = false
	defer d.endPrefill()
	started, tokens := time.Now(), g.timeline.tokens()
	for {
		response, err := d.stream.Recv()
		if err != nil {
			// It cannot have ended this worker while it was still computing what another had survived.
			if d.ifCut == broken && tokens > 0 && tokens == g.timeline.tokens() && time.Since(started).Seconds() < booking.TTFT/2 {
				d.ifCut = unreachable
			}
			// The hand-offs that failed were this worker's fault, and the next cannot do without one.
			if status.Code(err) == codes.Internal && d.decoder.GetServer().GetNeedsPrefill() {
				g.failedPrefillers = nil
			}
			return blame(ctx, "decode", d.decoder, err, d.ifCut)
		}
		if finished, err := d.take(ctx, response); finished || err != nil {
			return err
		}
	}
}

// send leaves it to the next Recv to say why it failed.
func (d *decoding) send(request *batonv1.DecodeRequest) { _ = d.stream.Send(request) }

func (d *decoding) endPrefill() {
	if d.withdraw != nil {
		d.withdraw()
		d.withdraw = nil
	}
}

func (d *decoding) take(ctx context.Context, response *batonv1.DecodeResponse) (finished bool, err error) {
	switch kind := response.GetKind().(type) {
	case *batonv1.DecodeResponse_Reserved:
		if d.booking.Prefill.Candidate != nil {
			d.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Source{Source: &batonv1.KVSource{Lease: d.dispatch(ctx)}}})
			d.reserved = true
		}
	case *batonv1.DecodeResponse_Released:
		d.endPrefill()
		if kind.Released.GetFailure() != "" {
			d.failedPrefillers = append(d.failedPrefillers, d.prefiller.GetIncarnation())
			d.timeline.giveUpHandOff(kind.Released.GetFailure())
		}
	case *batonv1.DecodeResponse_Leaving:
		d.ifCut = left
		if d.leave(ctx, d.decoder) {
			return false, blame(ctx, "decode", d.decoder, errLeaving, left)
		}
	case *batonv1.DecodeResponse_Token:
		// A server's chunk has its text on its last token, so a stream must not move in the middle of one.
		d.chunk = append(d.chunk, kind.Token)
		if kind.Token.GetMore() && besideServer(d.decoder) && len(d.chunk) < int(d.decoder.GetCapacity().GetContextTokens()) {
			return false, nil
		}
		for i := 0; i < len(d.chunk) && !finished && err == nil; i++ {
			finished, err = d.deliver(d.chunk[i])
		}
		d.chunk = d.chunk[:0]
		d.timeline.observeFirst(len(d.tokens))
		d.booking.Started()
		d.endPrefill()
	}
	return finished, err
}

var errLeaving = &Error{Code: codes.Unavailable, Message: "it is draining"}

// deliver reports whether the prompt's last answer has finished.
func (d *decoding) deliver(token *batonv1.Token) (bool, error) {
	index := token.GetIndex()
	if index < 0 || int(index) >= len(d.choices) {
		return false, &Error{Code: codes.Internal, Message: fmt.Sprintf("%s sent a token for answer %d of %d", d.decoder.GetId(), index, len(d.choices))}
	}
	if hits := d.timeline.addReport(token.GetReport()); hits != nil {
		d.out.countCached(hits)
	}
	c := d.choices[index]
	// The worker runs on until it hears of a stop string.
	if c.finished {
		return false, nil
	}
	if d.former != d.decoder {
		d.takeOver()
	}
	event, reason := c.add(token)
	delta := event.GetDelta()
	// A first token never waits for others.
	more := len(c.tokens) > 1 && (token.GetMore() || c.finished)
	delta.Index = d.firstIndex + index
	if token.GetBare() {
		delta.ElapsedMs = stats.Milliseconds(time.Since(d.timeline.arrived))
	} else {
		delta.ElapsedMs = d.timeline.addToken(index)
	}
	if err := d.out.send(event, more); err != nil || !c.finished {
		return false, err
	}
	allFinished := !slices.ContainsFunc(d.choices, func(other *choice) bool { return !other.finished })
	if !allFinished {
		d.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Stop{Stop: index}})
	}
	finish := &batonv1.Finish{Index: d.firstIndex + index, Reason: reason, Record: d.timeline.record()}
	return allFinished, d.out.send(&batonv1.Event{Kind: &batonv1.Event_Finish{Finish: finish}}, false)
}

// takeOver is for the worker's first token.
func (d *decoding) takeOver() {
	if !d.sameModel(d.decoder) {
		d.timeline.warn("%s has other weights than %s, which began the answer", d.decoder.GetId(), d.former.GetId())
	}
	if !d.hasBudget(d.decoder) {
		d.timeline.warn("%s has a shorter context than %s, which began the answer", d.decoder.GetId(), d.former.GetId())
	}
	d.former = d.decoder
}
