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
	"github.com/baton/baton/services/rpc"
	"github.com/baton/baton/workers/engine"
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

	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	r := w.newRequest(ctx, start, rules)
	h := r.answers[0].handoff
	if h != nil {
		defer h.abandon()
		defer h.blocks.Close()
	}
	if err := w.Join(r.answers...); err != nil {
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	if h != nil {
		if err := w.handOff(ctx, stream, h, start.GetPrompt()); err != nil {
			return err
		}
	}
	if len(r.answers) > 1 {
		// Ends with the stream, which ends when this function returns.
		go receiveStops(stream, r.answers)
	}
	return w.relay(ctx, r, stream)
}

func (w *Worker) newRequest(ctx context.Context, start *batonv1.DecodeStart, rules *sampling.Rules) *request {
	prompt, parameters := slices.Clip(start.GetPrompt()), start.GetParameters()
	r := &request{
		prompt: len(prompt),
		// The last token needs no place in the context, so a prompt that fills it still gets one.
		maxTokens: int(w.config.Engine.Info().Capacity.GetContextTokens()) - len(prompt) + 1,
		out:       outbox{posted: line.NewSignal()},
		account:   account{unsent: true},
	}
	if asked := int(parameters.GetMaxTokens()); asked > 0 {
		r.maxTokens = min(r.maxTokens, asked)
	}
	shared := new(promptCopy)
	for index := range min(max(1, parameters.GetN()), answer.MaxPerPrompt) {
		s := &sequence{request: r, tokens: prompt, sampler: rules.Sampler(index), copy: shared}
		s.ctx, s.leave = context.WithCancel(ctx)
		r.answers = append(r.answers, s)
	}
	first := r.answers[0]
	if first.copy, first.awaiting = nil, start.GetAwaitKv() && len(prompt) > 1; first.awaiting {
		first.handoff = &handoff{blocks: w.config.Store.NewQueue(), reserved: line.NewSignal(), over: make(chan struct{})}
		first.handoff.ctx, first.handoff.abandon = context.WithCancel(ctx)
	}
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

// handOff returns an error only if the gateway is gone. A failed pull is left to the loop.
func (w *Worker) handOff(ctx context.Context, stream decodeStream, h *handoff, prompt []int32) error {
	select {
	case <-h.reserved:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := stream.Send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Reserved{Reserved: &batonv1.Reserved{}}}); err != nil {
		return err
	}
	request, err := stream.Recv()
	if err != nil {
		return err
	}
	if lease := request.GetSource().GetLease(); lease != nil {
		h.err = w.pull(h, lease, prompt[:len(prompt)-1])
	}
	close(h.over)
	w.config.Wake.Raise()
	return nil
}

func (w *Worker) pull(h *handoff, lease *batonv1.Lease, tokens []int32) error {
	peer, release, err := w.config.Peers.Get(rpc.Peer{Address: lease.GetAddress(), Incarnation: lease.GetJob().GetIncarnation()})
	if err != nil {
		return err
	}
	defer release()
	return kvtransfer.Pull(h.ctx, peer, lease, w.config.Model, tokens, h.blocks)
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
