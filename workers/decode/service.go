package decode

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/answer"
	"github.com/baton/baton/services/grammar"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/draft"
	"github.com/baton/baton/workers/internal/line"
	"github.com/baton/baton/workers/internal/sampling"
)

type decodeStream = grpc.BidiStreamingServer[batonv1.DecodeRequest, batonv1.DecodeResponse]

// Decode implements DecodeService.
func (w *Worker) Decode(stream decodeStream) error {
	request, err := stream.Recv()
	if err != nil {
		return err
	}
	start := request.GetStart()
	if start.GetIncarnation() != w.config.Incarnation {
		return status.Error(codes.Unavailable, "the request was meant for another worker process")
	}
	if err := engine.CheckTokens(w.config.Engine, start.GetPrompt()); err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}

	rules, err := sampling.NewRules(w.config.Engine.Vocabulary(), start)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}

	ctx, cancel := context.WithCancelCause(stream.Context())
	defer cancel(nil)
	r := w.newRequest(ctx, start, rules)
	r.shed = cancel
	awaiting := r.answers[0].awaiting
	if err := w.line.Join(r.answers...); errors.Is(err, line.ErrDraining) {
		return status.Error(codes.Unavailable, err.Error())
	} else if err != nil {
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	if class := int(start.GetUrgency().GetClass()) - 1; class >= 0 && class < len(w.requests) {
		w.requests[class].Add(1)
	}
	if awaiting {
		err = r.askForLeases(ctx, stream)
	}
	if err == nil {
		if len(r.answers) > 1 {
			// Ends with the stream, which ends when this function returns.
			go receiveStops(stream, r.answers)
		}
		err = w.relay(ctx, r, stream)
	}
	if shed, ok := errors.AsType[shedError](context.Cause(ctx)); ok {
		return status.Error(codes.ResourceExhausted, shed.Error())
	}
	return err
}

// shedError ends a request whose place in a full line went to a more urgent one.
type shedError struct{ error }

func (w *Worker) newRequest(ctx context.Context, start *batonv1.DecodeStart, rules *sampling.Rules) *request {
	prompt, parameters, plan := slices.Clip(start.GetPrompt()), start.GetParameters(), start.GetCache()
	r := &request{
		worker: w, prompt: len(prompt),
		// The last token needs no place in the context, so a prompt that fills it still gets one.
		maxTokens: int(w.info.Capacity.GetContextTokens()) - len(prompt) + 1,
		handOffs:  make(chan *handOff, maxHandOffs),
		out:       outbox{posted: line.NewSignal()},
		account:   account{unsent: true, spare: plan.GetSpare()},
	}
	if asked := int(parameters.GetMaxTokens()); asked > 0 {
		r.maxTokens = min(r.maxTokens, asked)
	}
	var table draft.Table
	if w.config.Speculate {
		table = draft.NewTable(prompt)
	}
	chain, shared := kvtransfer.NewChain(w.info.Fingerprint, plan.GetSalt(), prompt[:len(prompt)-1]), new(promptCopy)
	for index := range min(max(1, parameters.GetN()), answer.MaxPerPrompt) {
		s := &sequence{request: r, tokens: prompt, chain: chain, sampler: rules.Sampler(index), copy: shared}
		s.Urgency, s.Sources, s.Hold = start.GetUrgency(), plan.GetSources(), w.config.Store.NewHold(plan)
		if s.ctx, s.leave = context.WithCancel(ctx); table != nil {
			s.lookup = draft.NewLookup(table)
		}
		r.answers = append(r.answers, s)
	}
	r.answers[0].copy, r.answers[0].awaiting = nil, start.GetAwaitKv() && len(prompt) > 1
	return r
}

func receiveStops(stream decodeStream, answers []*sequence) {
	for {
		request, err := stream.Recv()
		if err != nil {
			return
		}
		if stop, ok := request.GetKind().(*batonv1.DecodeRequest_Stop); ok && stop.Stop >= 0 && int(stop.Stop) < len(answers) {
			answers[stop.Stop].leave()
		}
	}
}

// relay returns once every answer has finished. If the gateway has stopped some, it closes the stream.
func (w *Worker) relay(ctx context.Context, r *request, stream decodeStream) error {
	for open := len(r.answers); ; {
		select {
		case <-r.out.posted:
		case <-ctx.Done():
			return ctx.Err()
		}
		tokens, failure := r.out.take()
		for _, token := range tokens {
			if token.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
				open--
			}
			if err := stream.Send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Token{Token: token}}); err != nil || open == 0 {
				return err
			}
		}
		if errors.Is(failure, grammar.ErrTooAmbiguous) {
			return status.Errorf(codes.InvalidArgument, "the schema cannot be enforced: %v; give it fewer options or repetitions that overlap", failure)
		}
		if failure != nil && w.ctx.Err() != nil {
			return status.Error(codes.Unavailable, "the worker is shutting down")
		}
		if failure != nil {
			return status.Error(codes.Internal, failure.Error())
		}
	}
}
