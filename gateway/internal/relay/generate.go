package relay

import (
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/text"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/stats"
)

// generation is a request's whole state.
type generation struct {
	Request
	relay *Relay
	id    string
	// tokenizer is the fingerprint of whatever made Tokens; empty if the client did.
	tokenizer string
	split     bool
	jobs      int32
	stage     *text.Stage
	timeline  timeline
	emit      func(*batonv1.Event) error
}

// Stream passes a request's events to emit. Without an error, the last is a Finish.
func (r *Relay) Stream(ctx context.Context, request Request, emit func(*batonv1.Event) error) error {
	return r.admit(ctx, &request, func(ctx context.Context, progress func()) (err error) {
		g := &generation{
			Request:  request,
			relay:    r,
			id:       strings.ToLower(cryptorand.Text()),
			stage:    text.NewStage(request.Parameters.GetStop()),
			timeline: timeline{arrived: request.Arrived, admitted: time.Now()},
		}
		g.emit = func(event *batonv1.Event) error {
			progress()
			event.RequestId, event.Model = g.id, g.Model
			return emit(event)
		}
		g.Parameters = cmp.Or(proto.CloneOf(g.Parameters), &batonv1.Parameters{})
		if g.Parameters.Seed == nil {
			g.Parameters.Seed = new(rand.Int64())
		}
		if len(g.Tokens) == 0 {
			if g.Tokens, g.tokenizer, err = r.tokenize(ctx, request); err != nil {
				return err
			}
		}
		g.timeline.tokenized = time.Now()
		return r.onDecoder(g.Model, g.route, func(decoder policy.Candidate) (bool, error) {
			err := g.decodeOn(ctx, decoder)
			again := g.timeline.tokens == 0 && anotherMayServe(ctx, err)
			if again {
				g.timeline.fallbacks = append(g.timeline.fallbacks, err.Error())
			}
			return again, err
		})
	})
}

// Complete is Stream with the events joined.
func (r *Relay) Complete(ctx context.Context, request Request) (*batonv1.Completion, error) {
	var answer strings.Builder
	choice := new(batonv1.Choice)
	completion := &batonv1.Completion{Choices: []*batonv1.Choice{choice}}
	err := r.Stream(ctx, request, func(event *batonv1.Event) error {
		answer.WriteString(event.GetDelta().GetText())
		choice.TokenIds = append(choice.TokenIds, event.GetDelta().GetTokenIds()...)
		if finish := event.GetFinish(); finish != nil {
			choice.Text, choice.FinishReason = answer.String(), finish.GetReason()
			completion.RequestId, completion.Model = event.GetRequestId(), event.GetModel()
			completion.Usage, completion.Record = finish.GetUsage(), finish.GetRecord()
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return completion, nil
}

// route picks the decode worker, and whether to split.
func (g *generation) route(view fleet.View) (policy.Candidate, error) {
	decoders := slices.DeleteFunc(view.Decoders, func(c policy.Candidate) bool {
		return g.tokenizer != "" && c.GetFingerprint().GetTokenizer() != g.tokenizer
	})
	if len(decoders) == 0 {
		return policy.Candidate{}, errNoDecoder
	}
	decoder, ok := policy.Decoder(decoders, len(g.Tokens))
	if !ok {
		var longest int32
		for _, c := range decoders {
			longest = max(longest, c.GetCapacity().GetContextTokens())
		}
		return decoder, &Error{
			Code: codes.InvalidArgument, Field: g.promptField(), Reason: "context_length_exceeded",
			Message: fmt.Sprintf("the prompt has %d tokens, but the model's context holds %d; shorten it", len(g.Tokens), longest),
		}
	}
	g.split = policy.Splits(g.relay.Split, decoder, view.Prefillers, len(g.Tokens))
	return decoder, nil
}

func (g *generation) decodeOn(ctx context.Context, decoder policy.Candidate) error {
	if err := g.checkVocabulary(decoder.GetVocabularySize()); err != nil {
		return err
	}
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
	g.timeline.decoder, g.timeline.prefiller = decoder.GetId(), ""

	// If a Send fails, the next Recv says why.
	_ = stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: &batonv1.DecodeStart{
		Incarnation: decoder.GetIncarnation(), Prompt: g.Tokens, Parameters: g.Parameters, AwaitKv: g.split,
	}}})
	endPrefill := func() {}
	defer func() { endPrefill() }()
	for {
		response, err := stream.Recv()
		if err != nil {
			return failed(err)
		}
		if response.GetReserved() != nil {
			source := new(batonv1.KVSource)
			source.Lease, endPrefill = g.dispatch(ctx, decoder)
			_ = stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Source{Source: source}})
		} else if token := response.GetToken(); token != nil {
			finished, err := g.deliver(token)
			if finished || err != nil {
				return err
			}
			endPrefill()
			endPrefill = func() {}
		}
	}
}

// dispatch finds a prefill worker that takes the prompt. Without one the lease is nil,
// and the reasons are in the record. end withdraws whatever is left of the job.
func (g *generation) dispatch(ctx context.Context, decoder policy.Candidate) (lease *batonv1.Lease, end func()) {
	tokens := g.Tokens[:len(g.Tokens)-1]
	var tried []string
	for len(tried) < attempts && ctx.Err() == nil {
		prefiller, release, err := g.relay.Fleet.Claim(g.Model, len(tokens), func(view fleet.View) (policy.Candidate, error) {
			return policy.Prefiller(without(view.Prefillers, tried), decoder, len(g.Tokens))
		})
		if err != nil {
			if len(tried) == 0 {
				g.timeline.fallbacks = append(g.timeline.fallbacks, err.Error())
			}
			break
		}
		g.jobs++
		id := &batonv1.JobID{RequestId: g.id, Attempt: g.jobs, Incarnation: prefiller.GetIncarnation()}
		// Closing the pull cancels a job too, but the pull may never have begun.
		end = func() {
			g.relay.Bus.Cancel(id)
			release()
		}
		if lease, err = g.relay.Bus.Dispatch(ctx, id, decoder.GetFingerprint(), tokens); err == nil {
			g.timeline.prefiller = prefiller.GetId()
			return lease, end
		}
		end()
		g.timeline.fallbacks = append(g.timeline.fallbacks, fmt.Sprintf("%s did not take the job: %v", prefiller.GetId(), err))
		tried = append(tried, prefiller.GetIncarnation())
	}
	return nil, func() {}
}

func (g *generation) deliver(token *batonv1.Token) (finished bool, err error) {
	elapsed := g.timeline.addToken(time.Now(), token.GetReport())
	reason := token.GetFinishReason()
	visible, stopped := g.stage.Add(token.GetPiece(), reason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED)
	if stopped {
		reason = batonv1.FinishReason_FINISH_REASON_STOP
	}
	err = g.emit(&batonv1.Event{Kind: &batonv1.Event_Delta{Delta: &batonv1.Delta{
		TokenIds: []int32{token.GetId()}, Text: visible, ElapsedMs: stats.Milliseconds(elapsed),
	}}})
	if err != nil || reason == batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
		return false, err
	}
	return true, g.emit(&batonv1.Event{Kind: &batonv1.Event_Finish{Finish: &batonv1.Finish{
		Reason: reason,
		Usage:  &batonv1.Usage{PromptTokens: int32(len(g.Tokens)), CompletionTokens: int32(g.timeline.tokens)},
		Record: g.timeline.record(),
	}}})
}
