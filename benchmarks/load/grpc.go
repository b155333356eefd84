package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/openaiclient"
	"github.com/baton/baton/services/term/plaintext"
)

type overGRPC struct {
	client batonv1.InferenceServiceClient
	key    string
}

// GRPC is Baton through a connection that the caller owns.
func GRPC(ctx context.Context, client batonv1.InferenceServiceClient, address, key string, a Asking) (*Target, error) {
	t := &Target{Address: address, Protocol: "grpc", Asking: a, protocol: overGRPC{client, key}}
	if err := t.Survey(ctx); err != nil {
		return nil, fmt.Errorf("ask %s for its workers: %s", address, status.Convert(err).Message())
	}
	if len(t.Workers) > 0 && !slices.ContainsFunc(t.Workers, func(w *batonv1.Worker) bool { return w.GetModel() != t.Workers[0].GetModel() }) {
		t.Model = cmp.Or(t.Model, t.Workers[0].GetModel())
	}
	return t, nil
}

func (overGRPC) close() {}

func (p overGRPC) withKey(ctx context.Context) context.Context {
	if p.key == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+p.key)
}

func (p overGRPC) workers(ctx context.Context) ([]*batonv1.Worker, error) {
	list, err := p.client.ListWorkers(p.withKey(ctx), &batonv1.ListWorkersRequest{})
	return list.GetWorkers(), err
}

type events = grpc.ServerStreamingClient[batonv1.Event]

func (p overGRPC) prepare(a Asking, r workload.Request, salt uint64) call {
	parameters := &batonv1.Parameters{MaxTokens: new(int32(r.Output)), Temperature: &a.Temperature, IgnoreEos: a.IgnoreEOS}
	var open func(context.Context) (events, error)
	if a.API == Chat {
		request := &batonv1.ChatRequest{Model: a.Model, Parameters: parameters}
		for _, m := range r.Chat(salt) {
			request.Messages = append(request.Messages, &batonv1.ChatMessage{Role: m.Role, Content: m.Content})
		}
		open = func(ctx context.Context) (events, error) { return p.client.ChatStream(ctx, request) }
	} else {
		request := &batonv1.GenerateRequest{Model: a.Model, PromptTokenIds: r.Tokens(a.Vocabulary, salt), Parameters: parameters}
		open = func(ctx context.Context) (events, error) { return p.client.GenerateStream(ctx, request) }
	}
	return func(ctx context.Context) (answer openaiclient.Answer, err error) {
		stream, err := open(p.withKey(ctx))
		if err == nil {
			answer, err = receive(stream)
		}
		if err == nil {
			return answer, nil
		}
		code := status.Code(err)
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return answer, failure{
			message: fmt.Sprintf("%s: %.400s", code, plaintext.Printable(status.Convert(err).Message())),
			lasting: slices.Contains([]codes.Code{codes.InvalidArgument, codes.NotFound, codes.Unauthenticated, codes.PermissionDenied}, code),
		}
	}
}

func receive(stream events) (a openaiclient.Answer, _ error) {
	for finished := false; ; {
		event, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF) && finished && len(a.Chunks) > 0:
			return a, nil
		case errors.Is(err, io.EOF):
			return a, errors.New("the stream ended before the answer did")
		case err != nil:
			return a, err
		case event.GetDelta() != nil:
			a.Chunks = append(a.Chunks, time.Now())
		case event.GetFinish() != nil:
			a.Usage, a.Record, finished = event.GetFinish().GetUsage(), event.GetFinish().GetRecord(), true
		}
	}
}
