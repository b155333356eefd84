package gateway

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/record"
	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/autoscale"
)

// inference is the gRPC front end, the InferenceService.
type inference struct {
	batonv1.UnimplementedInferenceServiceServer
	relay      *relay.Relay
	registry   *fleet.Registry
	autoscaler *fleet.Autoscaler
	timeouts   Timeouts
}

func (s inference) complete(ctx context.Context, request api.Request) (*batonv1.Completion, error) {
	c := begin(ctx)
	completion, err := api.Complete(ctx, s.relay, request)
	if err == nil {
		timing := http.Header{}
		record.SetTimingHeaders(timing, completion.GetRecord())
		for name, values := range timing {
			c.header.Set(name, values...)
		}
	}
	return completion, c.end(err)
}

// eventStream is the sending half of a call that streams events.
type eventStream interface {
	SetHeader(metadata.MD) error
	Send(*batonv1.Event) error
}

func (s inference) emitter(c call, stream eventStream) api.Emit {
	setHeader := sync.OnceValue(func() error { return stream.SetHeader(c.header) })
	return func(event *api.Event, _ bool) error {
		c.watchdog.Reset(s.timeouts.Write)
		defer c.watchdog.Stop()
		return cmp.Or(setHeader(), stream.Send(event))
	}
}

func (s inference) stream(request api.Request, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	c := begin(stream.Context())
	return c.end(s.relay.Stream(c.ctx, request, s.emitter(c, stream)))
}

func (s inference) Generate(ctx context.Context, r *batonv1.GenerateRequest) (*batonv1.Completion, error) {
	return s.complete(ctx, api.FromGenerate(r))
}

func (s inference) GenerateStream(r *batonv1.GenerateRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.stream(api.FromGenerate(r), stream)
}

func (s inference) Chat(ctx context.Context, r *batonv1.ChatRequest) (*batonv1.Completion, error) {
	return s.complete(ctx, api.FromChat(r))
}

func (s inference) ChatStream(r *batonv1.ChatRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.stream(api.FromChat(r), stream)
}

func (s inference) Prefill(ctx context.Context, r *batonv1.PrefillRequest) (*batonv1.PrefillResponse, error) {
	c := begin(ctx)
	response, err := relay.Prefiller{Relay: s.relay}.Prefill(ctx, api.FromPrefill(r))
	return response, c.end(err)
}

func (s inference) ChatAhead(stream grpc.BidiStreamingServer[batonv1.ChatUpdate, batonv1.Event]) error {
	c := begin(stream.Context())
	receive := func() (*batonv1.ChatUpdate, error) {
		update, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil, &api.Error{Code: codes.Aborted, Message: "the stream was closed without a commit, so there is no reply"}
		}
		return update, err
	}
	return c.end(relay.LiveChats{Relay: s.relay}.Serve(c.ctx, receive, s.emitter(c, stream)))
}

func (s inference) Detokenize(ctx context.Context, r *batonv1.DetokenizeRequest) (*batonv1.DetokenizeResponse, error) {
	c := begin(ctx)
	text, err := s.relay.Detokenize(ctx, r)
	return text, c.end(err)
}

func (s inference) Tokenize(ctx context.Context, r *batonv1.TokenizeRequest) (*batonv1.TokenizeResponse, error) {
	c := begin(ctx)
	tokens, err := s.relay.Tokenize(ctx, api.FromTokenize(r))
	return &batonv1.TokenizeResponse{TokenIds: tokens}, c.end(err)
}

func (s inference) ListModels(ctx context.Context, _ *batonv1.ListModelsRequest) (*batonv1.ListModelsResponse, error) {
	return &batonv1.ListModelsResponse{Models: s.relay.Models()}, begin(ctx).end(nil)
}

func (s inference) ListWorkers(ctx context.Context, _ *batonv1.ListWorkersRequest) (*batonv1.ListWorkersResponse, error) {
	return &batonv1.ListWorkersResponse{Workers: s.registry.Workers()}, begin(ctx).end(nil)
}

func (s inference) GetStatus(ctx context.Context, _ *batonv1.GetStatusRequest) (*batonv1.FleetStatus, error) {
	workers := s.registry.Workers()
	status := &batonv1.FleetStatus{Workers: workers, Replicas: s.autoscaler.Replicas(), GpuAdvice: autoscale.AdviseGPUs(workers)}
	return status, begin(ctx).end(nil)
}
