// Package chat turns texts and conversations into tokens, on behalf of gateways.
package chat

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

// concurrency lets short prompts pass a huge one, and bounds what tokenizing takes from the engine.
const concurrency = 4

// Service is a TokenizerService.
type Service struct {
	batonv1.UnimplementedTokenizerServiceServer
	vocabulary engine.Vocabulary
	chat       *chat
	noChat     error // why chat is nil
	turns      chan struct{}
}

// New compiles a chat template: the given one, or else the model's. A model without a usable one still takes plain prompts.
func New(vocabulary engine.Vocabulary, template string) *Service {
	s := &Service{vocabulary: vocabulary, turns: make(chan struct{}, concurrency)}
	s.chat, s.noChat = newChat(vocabulary, cmp.Or(template, vocabulary.ChatFormat().Template))
	return s
}

// Tokenize implements TokenizerService.
func (s *Service) Tokenize(ctx context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, error) {
	select {
	case s.turns <- struct{}{}:
		defer func() { <-s.turns }()
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	if request.GetChat() == nil {
		return &batonv1.TokenizedPrompt{TokenIds: s.vocabulary.Tokenize(request.GetPrompt())}, nil
	}
	if s.noChat != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the model's chat template is unusable (%v); send a plain prompt, or give its workers --chat-template", s.noChat)
	}
	var marked *batonv1.ChatRequest
	if hasMarks(request.GetChat()) {
		marked = proto.CloneOf(request.GetChat())
	}
	parts, form, err := s.chat.prompt(request.GetChat())
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the model's chat template refuses these messages: %.500v", err)
	}
	tokens := s.vocabulary.Tokenize(parts...)
	return &batonv1.TokenizedPrompt{TokenIds: tokens, Form: form, Marks: s.marks(marked, tokens)}, nil
}
