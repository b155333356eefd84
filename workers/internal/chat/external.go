package chat

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

// External is the TokenizerService of a worker with an external engine. The engine's server renders and tokenizes, and does
// not reveal its chat template or its vocabulary, so tool calls always use the generic format.
type External struct {
	batonv1.UnimplementedTokenizerServiceServer
	server *engineclient.Server
	fitter fitter
	// structuralTags are the tags that the server's template puts around turns and reasoning.
	structuralTags []string
	// reasoning is nil if the model does not reason. Otherwise openToken and closeToken are the ids of its two markers.
	reasoning             *batonv1.ReasoningForm
	openToken, closeToken int32
}

// tagPattern matches text that looks like a special token, such as <|im_end|> or [INST].
var tagPattern = regexp.MustCompile(`<[^<>\s]{1,64}>|\[/?[A-Z_]{1,32}\]`)

// NewExternal probes the server's chat template. If the model has none, the service still tokenizes plain prompts.
func NewExternal(ctx context.Context, server *engineclient.Server) (*External, error) {
	r := &External{server: server}
	if err := r.probeTemplate(ctx); err != nil {
		return nil, err
	}
	return r, r.detectReasoning(ctx)
}

// probeTemplate has the server render probe conversations, and finds the template's tags and the repairs that it needs.
func (r *External) probeTemplate(ctx context.Context) (failure error) {
	r.fitter = newFitter(false, func(h history, texts []string) bool {
		if failure != nil {
			return false
		}
		tokens, err := r.server.TokenizeChat(ctx, h, nil)
		if status.Code(err) == codes.InvalidArgument {
			return false // The template refuses this conversation, or there is no template.
		}
		var text string
		if err == nil {
			text, err = r.server.Detokenize(ctx, tokens)
		}
		failure = err
		r.structuralTags = append(r.structuralTags, tagPattern.FindAllString(text, -1)...)
		return containsAll(text, texts)
	})
	slices.Sort(r.structuralTags)
	r.structuralTags = slices.Compact(r.structuralTags)
	return failure
}

// detectReasoning assumes that the model reasons if both markers of a known format are single tokens in its vocabulary.
func (r *External) detectReasoning(ctx context.Context) error {
	for _, format := range pairedReasoning {
		tokens, err := r.server.Tokenize(ctx, format.GetOpen()+format.GetClose(), false)
		if err != nil {
			return err
		}
		if len(tokens) == 2 {
			r.reasoning = format
			r.openToken, r.closeToken = tokens[0], tokens[1]
			r.structuralTags = append(r.structuralTags, format.GetOpen(), format.GetClose())
			break
		}
	}
	return nil
}

// Tokenize implements TokenizerService.
func (r *External) Tokenize(ctx context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, error) {
	chat := request.GetChat()
	if chat == nil {
		tokens, err := r.server.Tokenize(ctx, request.GetPrompt(), true)
		return &batonv1.TokenizedPrompt{TokenIds: tokens}, err
	}
	prompt := &batonv1.TokenizedPrompt{Form: new(batonv1.AnswerForm)}
	if hasBreakpoints(chat) {
		// Breakpoints have no effect on an external engine. This empty one only lets the gateway warn the client of that.
		prompt.Marks = []*batonv1.CacheMark{{}}
	}
	variables, err := templateVariables(chat, reasoningSwitches[0], true)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "chat_template_kwargs cannot be read: %.500v", err)
	}
	input := newConversation(chat, r.reasoning)
	// The server is not asked to forbid calls, so the model must not see the tools.
	if chat.GetToolChoice() == formats.None {
		input.tools = nil
	}
	if len(input.tools) > 0 {
		prompt.Form.Calls = allowedCalls(genericCalls, chat)
	}
	input.inlineTools(false)
	input.messages = r.fitter.fit(input.messages)
	for _, m := range input.messages {
		m.Content = r.escape(m.GetContent())
		m.Name = r.escape(m.GetName())
		m.Reasoning = r.escape(m.GetReasoning())
	}
	prompt.TokenIds, err = r.server.TokenizeChat(ctx, input.messages, json.RawMessage(r.escape(variables.String())))
	if err != nil {
		return nil, err
	}
	constrained := wantsJSON(chat) || prompt.GetForm().GetCalls().GetRequired()
	r.setReasoning(prompt, constrained)
	return prompt, nil
}

// escape keeps a client's text from being tokenized as the special tokens that structure a chat. The server tokenizes the
// prompt in one piece, so an escaper cannot be used. Instead an invisible word joiner goes inside each such tag.
func (r *External) escape(text string) string {
	const wordJoiner = "\u2060"
	return tagPattern.ReplaceAllStringFunc(text, func(tag string) string {
		if hasBar(tag) || slices.Contains(r.structuralTags, tag) {
			return tag[:1] + wordJoiner + tag[1:]
		}
		return tag
	})
}

// setReasoning sets a prompt's reasoning format according to the marker with which the prompt ends.
//
// If the output is constrained, the server enforces its grammar from the first token, which leaves no room for reasoning.
// Reasoning that the template has opened is then closed in the prompt.
func (r *External) setReasoning(prompt *batonv1.TokenizedPrompt, constrained bool) {
	// A marker may be followed by one token of white space.
	const tailTokens = 2
	tokens := prompt.GetTokenIds()
	tail := tokens[max(0, len(tokens)-tailTokens):]
	if r.reasoning == nil || slices.Contains(tail, r.closeToken) {
		return
	}
	opened := slices.Contains(tail, r.openToken)
	switch {
	case !constrained:
		prompt.Form.Reasoning = proto.CloneOf(r.reasoning)
		prompt.Form.Reasoning.Begun = opened
	case opened:
		prompt.TokenIds = append(prompt.TokenIds, r.closeToken)
	}
}
