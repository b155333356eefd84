package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/observe"
	"github.com/baton/baton/gateway/internal/text"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// answersAtOnce keeps one list of prompts from filling a worker's queue.
const answersAtOnce = 64

// generation is the whole state of one prompt and its answers.
type generation struct {
	*admitted
	out   *output
	model string
	// id names its prefill jobs. A request's id will not do, since clients may choose that.
	id   string
	jobs int32
	// seeded is the request's parameters, always with a seed.
	seeded *batonv1.Parameters
	tokens []int32
	form   *batonv1.AnswerForm
	caching
	// ticket stands for its present attempt in workers' reports.
	ticket uint64
	// tokenizer is the fingerprint of whatever made the tokens; empty if the client did.
	tokenizer  string
	firstIndex int32
	choices    []*choice
	timeline   *timeline
}

// generate has one of the gateway's models answer. No prompt runs until all are known to fit.
func (a *admitted) generate(ctx context.Context, model string, out *output) error {
	generations, promptTokens := make([]*generation, max(1, len(a.Prompts))), 0
	parameters := cmp.Or(proto.CloneOf(a.Parameters), &batonv1.Parameters{})
	parameters.Seed = cmp.Or(parameters.Seed, new(rand.Int64()))
	for i := range generations {
		g := &generation{
			admitted: a, out: out, model: model, id: newID(), seeded: parameters,
			firstIndex: int32(i * a.perPrompt()), timeline: newTimeline(a.history, model),
		}
		if err := g.prepare(ctx, i); err != nil {
			return err
		}
		generations[i], promptTokens = g, promptTokens+len(g.tokens)
	}
	if err := a.caller.account.Reserve(promptTokens); err != nil {
		return err
	}
	out.open(model, promptTokens)

	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(max(1, answersAtOnce/a.perPrompt()))
	for _, g := range generations {
		group.Go(func() error { return g.run(ctx) })
	}
	err := group.Wait()
	if !out.begun() && anotherMayServe(context.WithoutCancel(ctx), err) {
		a.caller.account.Spend(-promptTokens)
	}
	return err
}

func (g *generation) prepare(ctx context.Context, index int) (err error) {
	if g.Chat == nil {
		g.tokens = g.Prompts[index].GetTokenIds()
	}
	var prompt *batonv1.TokenizedPrompt
	if len(g.tokens) == 0 {
		started := time.Now()
		if prompt, g.tokenizer, err = g.relay.tokenize(ctx, g.model, g.toTokenize(index)); err != nil {
			return err
		}
		g.tokens, g.form, g.timeline.tokenizing = prompt.GetTokenIds(), prompt.GetForm(), time.Since(started)
	}
	for range g.perPrompt() {
		g.choices = append(g.choices, &choice{stage: text.NewStage(g.form, g.Parameters.GetStop()), minTokens: g.Parameters.GetMinTokens()})
	}
	decoders, err := g.able(g.relay.Fleet.Decoders(g.model))
	if err != nil {
		return err
	}
	g.settleCaching(prompt.GetMarks())
	size := decoders[0].GetVocabularySize()
	if index == 0 {
		err = checkVocabulary("logit_bias", maps.Keys(g.Parameters.GetLogitBias()), size)
	}
	// Hashed here, so that routing holds the fleet's lock only briefly.
	g.chain(decoders[0].GetFingerprint())
	return cmp.Or(err, checkVocabulary("prompt", slices.Values(g.tokens), size))
}

func (g *generation) run(ctx context.Context) error {
	defer g.timeline.observeEnd()
	return onDecoders(func(tried []string) (*batonv1.Worker, bool, error) {
		booking, err := g.book(tried)
		if err != nil {
			return nil, false, err
		}
		defer booking.Release()
		err = g.decodeOn(ctx, booking)
		again := !g.timeline.begun() && anotherMayServe(ctx, err)
		if again {
			g.timeline.fallBack(observe.OfDecode, err.Error())
		}
		return booking.Decode.Worker, again, err
	})
}

func (g *generation) decodeOn(ctx context.Context, booking fleet.Booking) error {
	decoder := booking.Decode.Worker
	conn, release, err := g.relay.Workers.Get(peer(decoder))
	if err != nil {
		return err
	}
	defer release()
	failed := func(err error) error {
		if errors.Is(err, io.EOF) {
			err = &Error{Code: codes.Unavailable, Message: "its stream ended before the answer did"}
		}
		return workerError(ctx, "decode", decoder.GetId(), err)
	}
	// Leaving this function frees the sequence.
	streamCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := batonv1.NewDecodeServiceClient(conn).Decode(streamCtx)
	if err != nil {
		return failed(err)
	}
	start := &batonv1.DecodeStart{
		Incarnation: decoder.GetIncarnation(), Prompt: g.tokens, Parameters: g.seeded, Form: g.form,
		AwaitKv: booking.Prefill.Candidate != nil, Cache: g.plan(booking.Decode), Urgency: g.urgency(g.ticket),
	}
	// If a Send fails, the next Recv says why.
	_ = stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: start}})
	withdraw, reserved := func() {}, false
	endPrefill := func() {
		withdraw()
		withdraw = func() {}
	}
	defer endPrefill()
	for {
		response, err := stream.Recv()
		switch {
		case err != nil:
			return failed(err)
		case response.GetReserved() != nil && start.GetAwaitKv():
			source := new(batonv1.KVSource)
			source.Lease, withdraw = g.dispatch(ctx, booking, reserved)
			reserved = true
			_ = stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Source{Source: source}})
		case response.GetReleased() != nil:
			endPrefill()
		case response.GetToken() != nil:
			finished, err := g.deliver(response.GetToken(), stream)
			if g.timeline.observeFirst(len(g.tokens)); finished || err != nil {
				return err
			}
			booking.Started()
			endPrefill()
		}
	}
}

// deliver reports whether the prompt's last answer has finished.
func (g *generation) deliver(token *batonv1.Token, stream grpc.BidiStreamingClient[batonv1.DecodeRequest, batonv1.DecodeResponse]) (bool, error) {
	index := token.GetIndex()
	if index < 0 || int(index) >= len(g.choices) {
		return false, &Error{Code: codes.Internal, Message: fmt.Sprintf("%s sent a token for answer %d of %d", g.timeline.decoder.GetId(), index, len(g.choices))}
	}
	if !g.timeline.begun() {
		g.out.countCached(token.GetReport().GetCache())
	}
	g.timeline.addReport(token.GetReport())
	c := g.choices[index]
	// The worker runs on until it hears of a stop string.
	if c.finished {
		return false, nil
	}
	delta, reason := c.add(token)
	delta.Index, delta.ElapsedMs = g.firstIndex+index, g.timeline.addToken(index)
	if err := g.out.send(&batonv1.Event{Kind: &batonv1.Event_Delta{Delta: delta}}); err != nil || !c.finished {
		return false, err
	}
	allFinished := !slices.ContainsFunc(g.choices, func(other *choice) bool { return !other.finished })
	if !allFinished {
		_ = stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Stop{Stop: index}})
	}
	finish := &batonv1.Finish{Index: g.firstIndex + index, Reason: reason, Record: g.timeline.record()}
	return allFinished, g.out.send(&batonv1.Event{Kind: &batonv1.Event_Finish{Finish: finish}})
}
