// Package chat is the workers' TokenizerService: it turns prompts and chats into tokens for gateways, which have no model
// files.
//
// A chat is rendered with the model's Jinja chat template (template.go), with special tokens in the client's text escaped
// (escape.go). The result includes the output format: how the model will delimit reasoning and tool calls. That format is
// detected from the template itself (probe.go, reasoning.go, calls.go), so no model needs a parser of its own. A history that the
// template would refuse, or render only in part, is first rewritten to fit it (fit.go, repairs.go).
//
// [Service] serves an in-process engine, and [External] an external one. [Bounded] stands before either.
package chat

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

// maxTextBytes bounds the text of one Detokenize call, so that it fits into a gRPC message together with its pieces.
const maxTextBytes = 2 << 20

// Service is the TokenizerService of a worker with an in-process engine.
type Service struct {
	batonv1.UnimplementedTokenizerServiceServer
	vocabulary engine.Vocabulary
	// renderer is nil if the chat template does not compile, and templateErr then says why.
	renderer    *renderer
	templateErr error
	// toolRenderer, if set, takes renderer's place for a chat that has tools.
	// toolErr is set instead if the model has such a template, and it does not compile.
	toolRenderer *renderer
	toolErr      error
	// infillEscaper is nil if the model cannot fill in the middle.
	infillEscaper *escaper
	// Checkpoints is set for a model that has checkpoints, whose places the service then finds in each chat.
	Checkpoints bool
}

// New returns a service that uses the given chat template, or the model's own if template is empty.
// If the template is unusable, the service refuses chats but still tokenizes plain prompts.
func New(vocabulary engine.Vocabulary, template string) *Service {
	s := &Service{vocabulary: vocabulary}
	s.renderer, s.templateErr = newRenderer(vocabulary, cmp.Or(template, vocabulary.ChatFormat().Template))
	if source := vocabulary.ChatFormat().ToolTemplate; source != "" && template == "" && s.templateErr == nil {
		s.toolRenderer, s.toolErr = newRenderer(vocabulary, source)
	}
	if infill := vocabulary.ChatFormat().Infill; infill.Prefix != "" {
		s.infillEscaper = newEscaper(vocabulary.Specials(), infill.Prefix+infill.Suffix+infill.Middle)
	}
	return s
}

// Tokenize implements TokenizerService.
func (s *Service) Tokenize(_ context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, error) {
	chat := request.GetChat()
	if chat == nil {
		tokens, err := s.tokenizePrompt(request)
		return &batonv1.TokenizedPrompt{TokenIds: tokens}, err
	}
	if s.templateErr != nil {
		return nil, status.Errorf(codes.InvalidArgument,
			"the model's chat template is unusable (%v); send a plain prompt, or give its workers --chat-template", s.templateErr)
	}
	// Rendering modifies the chat, and locating breakpoints and checkpoints needs the original.
	var original, short *batonv1.ChatRequest
	if hasBreakpoints(chat) {
		original = proto.CloneOf(chat)
	}
	if s.Checkpoints {
		short = preamble(chat)
	}
	tokenize := func(chat *batonv1.ChatRequest) (*batonv1.TokenizedPrompt, error) {
		return s.tokenizeChat(chat, optionsOf(request), int(request.GetContextTokens()))
	}
	prompt, err := tokenize(chat)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the model's chat template refuses these messages: %.500v", err)
	}
	if prompt.GetTooLong() {
		return prompt, nil
	}
	if original != nil {
		prompt.Marks = locateBreakpoints(original, prompt.GetTokenIds(), s.Checkpoints, tokenize)
	}
	if short != nil {
		prompt.Checkpoints = locateCheckpoints(short, prompt.GetTokenIds(), tokenize)
	}
	return prompt, nil
}

func (s *Service) tokenizePrompt(request *batonv1.TokenizeRequest) (tokens []int32, err error) {
	format := s.vocabulary.ChatFormat()
	parts := []string{request.GetPrompt()}
	if request.GetSuffix() != "" {
		if s.infillEscaper == nil {
			return nil, errNoInfill
		}
		parts, err = s.infillEscaper.split(infillPrompt(format.Infill, request, s.infillEscaper.escape))
		if err != nil {
			return nil, status.Errorf(codes.InvalidArgument, "the prompt and the suffix are refused: %v", err)
		}
	}
	tokens = s.vocabulary.Tokenize(parts...)
	spellsBOS := format.BOS != "" && strings.HasPrefix(parts[0], format.BOS)
	if request.GetOmitSpecialTokens() && !spellsBOS {
		added := s.vocabulary.Tokenize("")
		tokens = tokens[len(added):]
	}
	return tokens, nil
}

// Detokenize implements TokenizerService.
func (s *Service) Detokenize(_ context.Context, request *batonv1.DetokenizeRequest) (*batonv1.DetokenizeResponse, error) {
	response := new(batonv1.DetokenizeResponse)
	var text strings.Builder
	for _, token := range request.GetTokenIds() {
		if token < 0 || int(token) >= s.vocabulary.Size() {
			return nil, status.Errorf(codes.InvalidArgument, "there is no token %d; the model's ids run from 0 to %d", token, s.vocabulary.Size()-1)
		}
		piece := s.piece(token)
		text.WriteString(piece)
		if text.Len() > maxTextBytes {
			return nil, status.Errorf(codes.InvalidArgument, "the tokens spell more than %d MiB; send fewer at a time", maxTextBytes>>20)
		}
		if request.GetPieces() {
			response.Pieces = append(response.Pieces, strings.ToValidUTF8(piece, "\ufffd"))
		}
	}
	response.Text = strings.ToValidUTF8(text.String(), "\ufffd")
	// Some tokenizers put a space before every text, which is no part of it.
	if slices.ContainsFunc(s.vocabulary.Tokenize("a"), func(token int32) bool { return strings.HasPrefix(s.piece(token), " ") }) {
		response.Text = strings.TrimPrefix(response.GetText(), " ")
	}
	return response, nil
}

// piece returns a token's text, also for a control token.
func (s *Service) piece(token int32) string {
	specials := s.vocabulary.Specials()
	i, isSpecial := slices.BinarySearchFunc(specials, token, func(s engine.Special, id int32) int { return cmp.Compare(s.ID, id) })
	if isSpecial && specials[i].Control {
		return specials[i].Text
	}
	return string(s.vocabulary.Piece(token))
}

// tokenizeChat returns a chat's tokens and output format. It modifies chat. contextTokens is as in TokenizeRequest.
func (s *Service) tokenizeChat(chat *batonv1.ChatRequest, options renderOptions, contextTokens int) (*batonv1.TokenizedPrompt, error) {
	r := s.renderer
	if s.toolRenderer != nil && len(chat.GetTools()) > 0 {
		r = s.toolRenderer
	}
	prompt, err := r.prompt(chat, options)
	if err != nil {
		return nil, err
	}
	// Counting cannot fail here.
	tooLong, _ := exceeds(prompt.parts, contextTokens, func(piece string) (int, error) { return len(s.vocabulary.Tokenize(piece)), nil })
	if tooLong {
		return &batonv1.TokenizedPrompt{TooLong: true}, nil
	}
	if s.toolErr != nil && len(chat.GetTools()) > 0 {
		warning := fmt.Sprintf("the model's tool_use template is unusable (%.200v), so its default one was used", s.toolErr)
		prompt.warnings = append(prompt.warnings, warning)
	}
	return &batonv1.TokenizedPrompt{
		TokenIds: s.vocabulary.Tokenize(prompt.parts...), Form: prompt.format, Warnings: prompt.warnings, RewritesReplies: r.rewritesReplies,
	}, nil
}
