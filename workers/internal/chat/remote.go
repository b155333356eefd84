package chat

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/workers/engine/remote"
)

// Remote is a TokenizerService that goes through a server, whose template and vocabulary it cannot see.
// So tools always take the generic form.
type Remote struct {
	batonv1.UnimplementedTokenizerServiceServer
	server *remote.Server
	chat   chat
	// framing are the tags that the template puts around turns.
	framing []string
	// These are the tokens of chat.reasoning.
	open, close int32
}

var tagLike = regexp.MustCompile(`<[^<>\s]{1,64}>|\[/?[A-Z_]{1,32}\]`)

// NewRemote learns what it can of the server's template. A model without one still takes plain prompts.
func NewRemote(ctx context.Context, server *remote.Server) (*Remote, error) {
	r := &Remote{server: server}
	system, answered := &batonv1.ChatMessage{Role: "system", Content: probeDescription}, &batonv1.ChatMessage{Role: "assistant", Content: probeAnswer}
	for _, probe := range [][]*batonv1.ChatMessage{{system, probeUser}, {probeUser, answered, probeUser}} {
		tokens, err := server.TokenizeChat(ctx, probe, nil)
		if status.Code(err) == codes.InvalidArgument {
			continue
		}
		var text string
		if err == nil {
			text, err = server.Detokenize(ctx, tokens)
		}
		if err != nil {
			return nil, err
		}
		r.chat.hasSystem = r.chat.hasSystem || strings.Contains(text, probeDescription)
		r.framing = append(r.framing, tagLike.FindAllString(text, -1)...)
	}
	return r, r.learnReasoning(ctx)
}

// learnReasoning takes a model to think aloud if both markers are tokens of their own.
func (r *Remote) learnReasoning(ctx context.Context) error {
	for _, form := range reasoningForms {
		tokens, err := r.server.Tokenize(ctx, form.GetOpen()+form.GetClose(), false)
		if err != nil {
			return err
		}
		if len(tokens) == 2 {
			r.chat.reasoning, r.open, r.close = form, tokens[0], tokens[1]
			r.framing = append(r.framing, form.GetOpen(), form.GetClose())
			break
		}
	}
	return nil
}

// fence puts an invisible word joiner into whatever a server would read as a token that frames a turn.
func (r *Remote) fence(text string) string {
	return tagLike.ReplaceAllStringFunc(text, func(tag string) string {
		if !strings.ContainsAny(tag, "|｜") && !slices.Contains(r.framing, tag) {
			return tag
		}
		return tag[:1] + "\u2060" + tag[1:]
	})
}

// Tokenize implements TokenizerService.
func (r *Remote) Tokenize(ctx context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, error) {
	chat := request.GetChat()
	if chat == nil {
		tokens, err := r.server.Tokenize(ctx, request.GetPrompt(), true)
		return &batonv1.TokenizedPrompt{TokenIds: tokens}, err
	}
	prompt := &batonv1.TokenizedPrompt{Form: new(batonv1.AnswerForm)}
	if hasMarks(chat) {
		// Only so that the gateway can say that they have no effect.
		prompt.Marks = []*batonv1.CacheMark{{}}
	}
	variables, err := variablesOf(chat)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "chat_template_kwargs cannot be read: %.500v", err)
	}
	input, isJSON := conversation{messages: r.chat.tidy(chat.GetMessages())}, formats.IsJSON(chat.GetParameters().GetResponseFormat())
	if len(chat.GetTools()) > 0 && chat.GetToolChoice() != formats.None {
		input.tools, prompt.Form.Calls = chat.GetTools(), narrow(genericCalls, chat)
		prompt.Form.Calls.AfterText = !isJSON
	}
	input.spellOutTools()
	if !r.chat.hasSystem {
		input.foldSystem()
	}
	for _, m := range input.messages {
		m.Content, m.Name, m.Reasoning = r.fence(m.GetContent()), r.fence(m.GetName()), r.fence(m.GetReasoning())
	}
	prompt.TokenIds, err = r.server.TokenizeChat(ctx, input.messages, json.RawMessage(r.fence(variables.String())))
	if err != nil {
		return nil, err
	}
	r.settleReasoning(prompt, isJSON || prompt.GetForm().GetCalls().GetRequired())
	return prompt, nil
}

// settleReasoning goes by the prompt's end. A server holds an answer to its grammar from the
// first token, which leaves no room to think, so reasoning that the template has opened is closed.
func (r *Remote) settleReasoning(prompt *batonv1.TokenizedPrompt, held bool) {
	// A marker, and white space after it.
	const near = 2
	end := prompt.GetTokenIds()[max(0, len(prompt.GetTokenIds())-near):]
	if r.chat.reasoning == nil || slices.Contains(end, r.close) {
		return
	}
	switch begun := slices.Contains(end, r.open); {
	case !held:
		prompt.Form.Reasoning = proto.CloneOf(r.chat.reasoning)
		prompt.Form.Reasoning.Begun = begun
	case begun:
		prompt.TokenIds = append(prompt.TokenIds, r.close)
	}
}
