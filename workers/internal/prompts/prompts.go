// Package prompts turns texts and conversations into tokens, on behalf of gateways.
package prompts

import (
	"context"
	"errors"
	"fmt"

	"github.com/ardanlabs/jinja"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

// concurrency lets short prompts pass a huge one, and bounds what tokenizing takes from the engine.
const concurrency = 4

// Service is a TokenizerService.
type Service struct {
	batonv1.UnimplementedTokenizerServiceServer
	vocabulary engine.Vocabulary
	template   *jinja.Template
	noChat     error // why template is nil
	turns      chan struct{}
}

// New compiles the model's chat template. A model without a usable one still takes plain prompts.
func New(vocabulary engine.Vocabulary) *Service {
	s := &Service{vocabulary: vocabulary, turns: make(chan struct{}, concurrency)}
	s.template, s.noChat = compile(vocabulary.ChatFormat().Template)
	return s
}

// catch keeps a fault in the template engine from ending the worker.
func catch(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%v", cause)
	}
}

func compile(source string) (template *jinja.Template, err error) {
	defer catch(&err)
	if source == "" {
		return nil, errors.New("it has none")
	}
	return jinja.Compile(source)
}

// Tokenize implements TokenizerService.
func (s *Service) Tokenize(ctx context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizeResponse, error) {
	select {
	case s.turns <- struct{}{}:
		defer func() { <-s.turns }()
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	text := request.GetPrompt()
	if len(request.GetMessages()) > 0 {
		if s.noChat != nil {
			return nil, status.Errorf(codes.InvalidArgument, "the model's chat template is unusable (%v); send a plain prompt, or serve a chat model", s.noChat)
		}
		var err error
		if text, err = s.render(request.GetMessages()); err != nil {
			return nil, status.Errorf(codes.InvalidArgument, "the model's chat template refuses these messages: %v", err)
		}
	}
	return &batonv1.TokenizeResponse{TokenIds: s.vocabulary.Tokenize(text)}, nil
}

func (s *Service) render(messages []*batonv1.ChatMessage) (text string, err error) {
	defer catch(&err)
	list := make([]jinja.Value, len(messages))
	for i, message := range messages {
		role := message.GetRole()
		// OpenAI's newer name for the system role, which most templates do not know.
		if role == "developer" {
			role = "system"
		}
		list[i] = jinja.NewDict()
		list[i].AsDict().Set("role", jinja.NewString(role))
		list[i].AsDict().Set("content", jinja.NewString(message.GetContent()))
	}
	format := s.vocabulary.ChatFormat()
	return s.template.RenderValues(map[string]jinja.Value{
		"messages":              jinja.NewList(list),
		"add_generation_prompt": jinja.NewBool(true),
		"bos_token":             jinja.NewString(format.BOS),
		"eos_token":             jinja.NewString(format.EOS),
	})
}
