package gateway

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/tap"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/rpc"
)

func newGRPCServer(r *relay.Relay, key apiKey, status *health.Server) *grpc.Server {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(rpc.MaxMessageBytes),
		grpc.ConnectionTimeout(headerLimit),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: idleLimit}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		// Before any of the request is read. Health and reflection stay open.
		grpc.InTapHandle(func(ctx context.Context, call *tap.Info) (context.Context, error) {
			if !strings.HasPrefix(call.FullMethodName, "/baton.") {
				return ctx, nil
			}
			return ctx, key.check(strings.Join(call.Header.Get("authorization"), ","))
		}),
	)
	batonv1.RegisterInferenceServiceServer(server, inference{relay: r})
	healthpb.RegisterHealthServer(server, status)
	reflection.Register(server)
	return server
}

// inference is the InferenceService.
type inference struct {
	batonv1.UnimplementedInferenceServiceServer
	relay *relay.Relay
}

func generateRequest(r *batonv1.GenerateRequest) relay.Request {
	return relay.Request{Arrived: time.Now(), Model: r.GetModel(), Prompt: r.GetPrompt(), Tokens: r.GetPromptTokenIds(), Parameters: r.GetParameters()}
}

func chatRequest(r *batonv1.ChatRequest) relay.Request {
	return relay.Request{Arrived: time.Now(), Model: r.GetModel(), Messages: r.GetMessages(), Parameters: r.GetParameters(), Chat: true}
}

func (s inference) Generate(ctx context.Context, r *batonv1.GenerateRequest) (*batonv1.Completion, error) {
	return s.relay.Complete(ctx, generateRequest(r))
}

func (s inference) GenerateStream(r *batonv1.GenerateRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.relay.Stream(stream.Context(), generateRequest(r), stream.Send)
}

func (s inference) Chat(ctx context.Context, r *batonv1.ChatRequest) (*batonv1.Completion, error) {
	return s.relay.Complete(ctx, chatRequest(r))
}

func (s inference) ChatStream(r *batonv1.ChatRequest, stream grpc.ServerStreamingServer[batonv1.Event]) error {
	return s.relay.Stream(stream.Context(), chatRequest(r), stream.Send)
}

func (s inference) Tokenize(ctx context.Context, r *batonv1.TokenizeRequest) (*batonv1.TokenizeResponse, error) {
	tokens, err := s.relay.Tokenize(ctx, relay.Request{Model: r.GetModel(), Prompt: r.GetPrompt(), Messages: r.GetMessages()})
	return &batonv1.TokenizeResponse{TokenIds: tokens}, err
}

func (s inference) ListModels(context.Context, *batonv1.ListModelsRequest) (*batonv1.ListModelsResponse, error) {
	return &batonv1.ListModelsResponse{Models: s.relay.Fleet.Models()}, nil
}

func (s inference) ListWorkers(context.Context, *batonv1.ListWorkersRequest) (*batonv1.ListWorkersResponse, error) {
	return &batonv1.ListWorkersResponse{Workers: s.relay.Fleet.Workers()}, nil
}
