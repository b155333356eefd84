package chat

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/xgrammar"
	"github.com/baton/baton/workers/engine"
)

// External is the TokenizerService of a worker with an external engine. The engine's server renders and tokenizes.
// Its template's features are detected by the same probes as those of a template in this process.
type External struct {
	batonv1.UnimplementedTokenizerServiceServer
	server server
	// renderer is copied for each request, with a serverTemplate of its own.
	renderer       renderer
	structuralTags []string
	// closeReasoning has the tokens of the marker that closes reasoning.
	closeReasoning []int32
	infill         engine.Infill
}

// knownEnds are the tokens that end generation in the families of models that Baton knows. A server does not say which its model has.
var knownEnds = strings.Fields(`</s> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <|calls|> <|flush|> <end_of_turn>
	<turn|> <|tool_response> <｜end▁of▁sentence｜> <|end_of_text|> <|endoftext|> <|ifm|im_end|> <|END_OF_TURN_TOKEN|> <seed:eos> [e~[
	<end_of_sentence> <SPECIAL_12> <|end_of_msg|> <|role_end|> </assistant> <｜hy_eos:opensource｜> <|content_model_end_sampling|> <sep>
	<|assistant_end|> <|message_sep|> <|observation|>`)

// NewExternal probes the server's chat template. If the model has none, the service still tokenizes plain prompts.
func NewExternal(ctx context.Context, s server) (*External, error) {
	e := &External{server: s}
	// framesTurns has each tag that the template writes, and whether it does so in a chat without tools.
	framesTurns := map[string]bool{}
	// written has the tokens of all that the template writes.
	written := map[int32]bool{}
	t := &serverTemplate{ctx: ctx, server: s, onRender: func(c conversation, text string, tokens []int32) {
		for _, token := range tokens {
			written[token] = true
		}
		for _, tag := range tagPattern.FindAllString(text, -1) {
			framesTurns[tag] = framesTurns[tag] || len(c.tools) == 0 && !usesTools(c.messages)
		}
	}}
	markers, err := e.reasoningTokens(ctx)
	if err != nil {
		return nil, err
	}
	e.renderer = *probeRenderer(t, strings.Join(markers, ""), endTokens(t))
	if t.outage != nil {
		return nil, t.outage
	}

	e.infill, err = findInfill(ctx, s)
	if err != nil {
		return nil, err
	}

	brackets, err := e.bracketedTokens(ctx, slices.Sorted(maps.Keys(written)))
	if err != nil {
		return nil, err
	}
	e.structuralTags = slices.Concat(markers, brackets)
	for _, tag := range slices.Sorted(maps.Keys(framesTurns)) {
		tokens, err := s.Tokenize(ctx, tag, false)
		if err != nil {
			return nil, err
		}
		// A tag of a tool call that is ordinary text, such as <name>, also occurs in clients' code, which must stay as it is.
		if framesTurns[tag] || len(tokens) == 1 {
			e.structuralTags = append(e.structuralTags, tag)
		}
	}
	if reasoning := e.renderer.reasoning; reasoning != nil {
		e.closeReasoning, err = s.Tokenize(ctx, reasoning.GetClose(), false)
	}
	return e, err
}

// reasoningTokens returns the markers of the first known format of reasoning of which both are single tokens, or nil.
// A template need not write them, so without its source only the vocabulary may show that the model reasons.
func (e *External) reasoningTokens(ctx context.Context) ([]string, error) {
	for _, format := range pairedReasoning {
		tokens, err := e.server.Tokenize(ctx, format.GetOpen()+format.GetClose(), false)
		if err != nil || len(tokens) == 2 {
			return []string{format.GetOpen(), format.GetClose()}, err
		}
	}
	return nil, nil
}

// bracketedPattern matches the text of a special token that need not look like a tag, such as MiniMax's [e~[ and ]~b].
var bracketedPattern = regexp.MustCompile(`^[<\[\]]\S{2,64}[>\[\]]$`)

// bracketedTokens returns the texts of those tokens that begin and end with a bracket.
func (e *External) bracketedTokens(ctx context.Context, tokens []int32) (texts []string, err error) {
	for _, token := range tokens {
		text, err := e.server.Detokenize(ctx, []int32{token})
		if err != nil {
			return nil, err
		}
		if bracketedPattern.MatchString(text) {
			texts = append(texts, text)
		}
	}
	return texts, nil
}

// endTokens returns the tokens that may end generation. If no known one ends the assistant's turn, its last tag is taken to.
func endTokens(t chatTemplate) []string {
	p := &prober{template: t}
	_, afterAnswer, _ := strings.Cut(p.render(probeAssistant), probeAnswer)
	tags := tagPattern.FindAllString(afterAnswer, -1)
	if len(tags) == 0 || slices.ContainsFunc(knownEnds, func(end string) bool { return strings.Contains(afterAnswer, end) }) {
		return knownEnds
	}
	last := tags[len(tags)-1]
	// Where reasoning is a message of its own, the end of a message is not the end of generation.
	reasoning := p.detectReasoning("")
	if reasoning != nil && reasoning.GetClose() == last {
		return knownEnds
	}
	return append(slices.Clip(knownEnds), last)
}

// Tokenize implements TokenizerService.
func (e *External) Tokenize(ctx context.Context, request *batonv1.TokenizeRequest) (*batonv1.TokenizedPrompt, error) {
	chat := request.GetChat()
	if chat == nil {
		tokens, err := e.tokenizePrompt(ctx, request)
		return &batonv1.TokenizedPrompt{TokenIds: tokens}, err
	}
	prompt := &batonv1.TokenizedPrompt{RewritesReplies: e.renderer.rewritesReplies}
	if hasBreakpoints(chat) {
		// Breakpoints have no effect on an external engine. This empty one only lets the gateway warn the client of that.
		prompt.Marks = []*batonv1.CacheMark{{}}
	}
	t := &serverTemplate{ctx: ctx, server: e.server, structuralTags: e.structuralTags}
	r := e.renderer
	r.template = t
	options := optionsOf(request)
	if options.version == 1 {
		// A worker of that version knows only the generic format. It cannot forbid calls, so the model must then not see the tools.
		r.calls = nil
		if chat.GetToolChoice() == formats.None {
			chat.Tools = nil
		}
	}
	if err := canEnforce(r.calls, chat); err != nil {
		r.calls = nil
		prompt.Warnings = []string{fmt.Sprintf("the model is asked for tool calls in the generic format, because %v", err)}
	}
	if r.callFormatFor(chat, options.version) == genericCalls && len(chat.GetTools()) > 0 {
		// The model must see the generic format's tags as it is to write them, and they reach the template as a message's text.
		t.structuralTags = slices.DeleteFunc(slices.Clone(t.structuralTags), func(tag string) bool { return slices.Contains(genericTags, tag) })
	}
	rendered, err := r.prompt(chat, options)
	if _, fromServer := status.FromError(err); !fromServer && t.outage == nil {
		return nil, status.Errorf(codes.InvalidArgument, "the model's chat template refuses these messages: %.500v", err)
	}
	if err != nil {
		return nil, err
	}
	prompt.Form = rendered.format
	prompt.Warnings = append(prompt.Warnings, rendered.warnings...)
	prompt.TokenIds, err = t.tokensOf(rendered.parts[0])
	if err != nil {
		return nil, err
	}
	if wantsJSON(chat) || prompt.GetForm().GetCalls().GetRequired() {
		e.skipReasoning(prompt)
	}
	return prompt, nil
}

func (e *External) tokenizePrompt(ctx context.Context, request *batonv1.TokenizeRequest) ([]int32, error) {
	text := request.GetPrompt()
	if request.GetSuffix() != "" {
		if e.infill.Prefix == "" {
			return nil, errNoInfill
		}
		t := &serverTemplate{structuralTags: []string{e.infill.Prefix, e.infill.Suffix, e.infill.Middle}}
		text = infillPrompt(e.infill, request, t.escape)
	}
	return e.server.Tokenize(ctx, text, !request.GetOmitSpecialTokens())
}

// Detokenize implements TokenizerService. For pieces, it asks the server once for each distinct token.
func (e *External) Detokenize(ctx context.Context, request *batonv1.DetokenizeRequest) (*batonv1.DetokenizeResponse, error) {
	text, err := e.server.Detokenize(ctx, request.GetTokenIds())
	response := &batonv1.DetokenizeResponse{Text: text}
	if err != nil || !request.GetPieces() {
		return response, err
	}
	pieces := map[int32]string{}
	for _, token := range request.GetTokenIds() {
		if _, known := pieces[token]; !known {
			pieces[token], err = e.server.Detokenize(ctx, []int32{token})
		}
		if err != nil {
			return nil, err
		}
		response.Pieces = append(response.Pieces, pieces[token])
	}
	return response, nil
}

// canEnforce returns an error if the server could not hold a chat's calls to their schemas in a template's format, which may be nil.
func canEnforce(calls *batonv1.CallForm, chat *batonv1.ChatRequest) error {
	if calls == nil {
		return nil
	}
	_, err := xgrammar.Rule(&batonv1.AnswerForm{Calls: allowedCalls(calls, &batonv1.ChatRequest{Tools: chat.GetTools()})}, nil)
	return err
}

// skipReasoning is for an output whose grammar the server enforces from the first token, which leaves no room for reasoning.
// Reasoning that the template has opened is closed in the prompt.
func (e *External) skipReasoning(prompt *batonv1.TokenizedPrompt) {
	if prompt.GetForm().GetReasoning().GetBegun() {
		prompt.TokenIds = append(prompt.TokenIds, e.closeReasoning...)
	}
	prompt.Form.Reasoning = nil
}
