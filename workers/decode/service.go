package decode

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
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

	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	s := w.newSequence(ctx, start)
	if s.handoff != nil {
		defer s.handoff.abandon()
		defer s.handoff.blocks.Close()
	}
	if err := w.Join(s); err != nil {
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	if s.handoff != nil {
		if err := w.handOff(ctx, stream, s.handoff, start.GetPrompt()); err != nil {
			return err
		}
	}
	return w.relay(ctx, &s.out, stream)
}

func (w *Worker) newSequence(ctx context.Context, start *batonv1.DecodeStart) *sequence {
	prompt, parameters := start.GetPrompt(), start.GetParameters()
	// The last token needs no place in the context, so a prompt that fills it still gets one.
	maxTokens := int(w.config.Engine.Info().Capacity.GetContextTokens()) - len(prompt) + 1
	if asked := int(parameters.GetMaxTokens()); asked > 0 {
		maxTokens = min(maxTokens, asked)
	}
	s := &sequence{
		ctx:       ctx,
		tokens:    slices.Clone(prompt),
		prompt:    len(prompt),
		maxTokens: maxTokens,
		ignoreEOS: parameters.GetIgnoreEos(),
		sampler:   sampling.New(parameters, prompt),
		awaiting:  start.GetAwaitKv() && len(prompt) > 1,
		out:       outbox{posted: line.NewSignal()},
		account:   account{unsent: true},
	}
	if s.awaiting {
		s.handoff = &handoff{blocks: w.config.Store.NewQueue(), reserved: line.NewSignal(), over: make(chan struct{})}
		s.handoff.ctx, s.handoff.abandon = context.WithCancel(ctx)
	}
	return s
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

func (w *Worker) relay(ctx context.Context, out *outbox, stream decodeStream) error {
	for {
		select {
		case <-out.posted:
		case <-ctx.Done():
			return ctx.Err()
		}
		tokens, failure := out.take()
		for _, token := range tokens {
			err := stream.Send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Token{Token: token}})
			if err != nil || token.GetFinishReason() != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
				return err
			}
		}
		if failure != nil && w.ctx.Err() != nil {
			return status.Error(codes.Unavailable, "the worker is shutting down")
		}
		if failure != nil {
			return status.Error(codes.Internal, failure.Error())
		}
	}
}
