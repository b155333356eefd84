package decode

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/workers/internal/line"
)

// Stream is a call of DecodeService, on the worker's side.
type Stream = grpc.BidiStreamingServer[batonv1.DecodeRequest, batonv1.DecodeResponse]

// Decode implements DecodeService.
func (w *Worker) Decode(stream Stream) error {
	w.streams.Add(1)
	defer w.streams.Add(-1)
	request, err := stream.Recv()
	if err != nil {
		return err
	}
	start := request.GetStart()
	if start.GetIncarnation() != w.config.Incarnation {
		return status.Error(codes.Unavailable, "the request was meant for another worker process")
	}
	ctx, cancel := context.WithCancelCause(stream.Context())
	defer cancel(nil)
	r, err := w.newRequest(ctx, start)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	r.shed = cancel
	awaiting := r.answers[0].awaiting
	if err := w.line.Join(r.answers...); errors.Is(err, line.ErrDraining) {
		_ = stream.Send(Leaving())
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
	if err == nil {
		// The gateway closes the stream once it has the last token. Until then a drain must wait.
		<-ctx.Done()
	}
	return err
}

// shedError ends a request whose place in a full line went to a more urgent one.
type shedError struct{ error }

func receiveStops(stream Stream, answers []*sequence) {
	for {
		request, err := stream.Recv()
		if err != nil {
			return
		}
		stop, ok := request.GetKind().(*batonv1.DecodeRequest_Stop)
		if i := slices.IndexFunc(answers, func(s *sequence) bool { return ok && s.index == stop.Stop }); i >= 0 {
			answers[i].leave()
		}
	}
}

// relay returns once every answer has finished. If the gateway has stopped some, it closes the stream.
func (w *Worker) relay(ctx context.Context, r *request, stream Stream) error {
	var again <-chan time.Time
	for open, draining := len(r.answers), w.config.Draining.Done(); ; {
		select {
		case <-draining:
			draining, again = nil, time.After(firstLeaving)
		case <-again:
			// If this fails, so does the next Send.
			again, _ = time.After(nextLeaving), stream.Send(Leaving())
		case <-r.out.posted:
		case <-ctx.Done():
			return ctx.Err()
		}
		tokens, failure := r.out.take()
		for i, token := range tokens {
			token.More = i+1 < len(tokens) && tokens[i+1].GetIndex() == token.GetIndex()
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
