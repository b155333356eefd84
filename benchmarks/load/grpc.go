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

type grpcTransport struct {
	client batonv1.InferenceServiceClient
	key    string
}

// GRPC returns a target for Baton, over a connection that the caller owns. If no model is given, it takes the workers' only one.
func GRPC(ctx context.Context, client batonv1.InferenceServiceClient, address, key string, a RequestOptions) (*Target, error) {
	t := &Target{Address: address, Protocol: "grpc", RequestOptions: a, transport: grpcTransport{client, key}}
	if err := t.RefreshWorkers(ctx); err != nil {
		return nil, fmt.Errorf("ask %s for its workers: %s", address, status.Convert(err).Message())
	}
	servesAnotherModel := func(w *batonv1.Worker) bool { return w.GetModel() != t.Workers[0].GetModel() }
	if len(t.Workers) > 0 && !slices.ContainsFunc(t.Workers, servesAnotherModel) {
		t.Model = cmp.Or(t.Model, t.Workers[0].GetModel())
	}
	return t, nil
}

func (grpcTransport) close() {}

func (g grpcTransport) withKey(ctx context.Context) context.Context {
	if g.key == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+g.key)
}

func (g grpcTransport) listWorkers(ctx context.Context) ([]*batonv1.Worker, error) {
	list, err := g.client.ListWorkers(g.withKey(ctx), &batonv1.ListWorkersRequest{})
	return list.GetWorkers(), err
}

type eventStream = grpc.ServerStreamingClient[batonv1.Event]

// permanentCodes are those with which every other request would fail too.
var permanentCodes = []codes.Code{codes.InvalidArgument, codes.NotFound, codes.Unauthenticated, codes.PermissionDenied}

func (g grpcTransport) prepare(a RequestOptions, r workload.Request, salt uint64) call {
	parameters := &batonv1.Parameters{MaxTokens: new(int32(r.Output)), Temperature: &a.Temperature, IgnoreEos: a.IgnoreEOS}
	var hints *batonv1.CacheHints
	if r.CacheKey != "" {
		hints = &batonv1.CacheHints{PromptCacheKey: r.CacheKey}
	}
	var open func(context.Context) (eventStream, error)
	if a.API == Chat {
		request := &batonv1.ChatRequest{Model: a.Model, Parameters: parameters, CacheHints: hints}
		for _, m := range r.Chat(salt) {
			request.Messages = append(request.Messages, &batonv1.ChatMessage{Role: m.Role, Content: m.Content})
		}
		open = func(ctx context.Context) (eventStream, error) { return g.client.ChatStream(ctx, request) }
	} else {
		prompt := r.Tokens(a.Vocabulary, salt)
		request := &batonv1.GenerateRequest{Model: a.Model, PromptTokenIds: prompt, Parameters: parameters, CacheHints: hints}
		open = func(ctx context.Context) (eventStream, error) { return g.client.GenerateStream(ctx, request) }
	}
	return func(ctx context.Context) (answer openaiclient.Answer, err error) {
		stream, err := open(g.withKey(ctx))
		if err == nil {
			answer, err = Receive(stream, nil)
		}
		if err == nil {
			return answer, nil
		}
		code := status.Code(err)
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return answer, requestError{
			message:   fmt.Sprintf("%s: %.400s", code, plaintext.Printable(status.Convert(err).Message())),
			permanent: slices.Contains(permanentCodes, code),
		}
	}
}

// Receive reads one of Baton's streams to its end, and notes when each delta arrives. If onDelta is set, it sees each delta,
// and an error from it ends the reading. After an error, the Answer has what arrived before it.
func Receive(stream grpc.ServerStreamingClient[batonv1.Event], onDelta func(*batonv1.Delta) error) (openaiclient.Answer, error) {
	var answer openaiclient.Answer
	finished := false
	for {
		event, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF) && finished && len(answer.Chunks) > 0:
			return answer, nil
		case errors.Is(err, io.EOF):
			return answer, errors.New("the stream ended before the answer did")
		case err != nil:
			return answer, err
		case event.GetFinish() != nil:
			answer.Usage = event.GetFinish().GetUsage()
			answer.Record = event.GetFinish().GetRecord()
			finished = true
		case event.GetDelta() != nil:
			answer.Chunks = append(answer.Chunks, time.Now())
			if onDelta == nil {
				continue
			}
			if err := onDelta(event.GetDelta()); err != nil {
				return answer, err
			}
		}
	}
}
