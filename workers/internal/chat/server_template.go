package chat

import (
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/services/output/jsontree"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

// server is the part of an *engineclient.Server that has the model's template and vocabulary.
type server interface {
	Tokenize(ctx context.Context, text string, addBOS bool) ([]int32, error)
	TokenizeChat(ctx context.Context, chat engineclient.Chat) ([]int32, error)
	Detokenize(ctx context.Context, tokens []int32) (string, error)
}

// tagPattern matches text that looks like a special token, such as <|im_end|> or [INST].
var tagPattern = regexp.MustCompile(`<[^<>\s]{1,64}>|\[/?[A-Z_]{1,32}\]`)

// serverTemplate is the chat template of an external engine, for the time of one request or of the probes.
// The server does not reveal its template, so this has it tokenize a conversation and then turn the tokens into text.
type serverTemplate struct {
	ctx    context.Context
	server server
	// structuralTags are the tags that the template puts around turns, reasoning and tool calls.
	structuralTags []string
	// onRender, if set, is called with each conversation that the template takes, and with its text and tokens.
	onRender func(conversation, string, []int32)

	// text and tokens are the latest rendering.
	text   string
	tokens []int32
	// outage is the first error that says nothing about a conversation. After that, the server is not asked again.
	outage error
}

// render implements chatTemplate.
func (t *serverTemplate) render(c conversation) (text string, err error) {
	if t.outage != nil {
		return "", t.outage
	}
	tokens, err := t.server.TokenizeChat(t.ctx, t.chat(c))
	if err == nil {
		text, err = t.server.Detokenize(t.ctx, tokens)
	}
	if err != nil {
		// A template that fails in Python can give any status.
		failure, fromServer := errors.AsType[*engineclient.Error](err)
		if !fromServer || failure.Status == 0 || failure.Code == codes.Unavailable {
			t.outage = err
		}
		return "", err
	}
	t.text = text
	t.tokens = tokens
	if t.onRender != nil {
		t.onRender(c, text, tokens)
	}
	return text, nil
}

// tokensOf returns the tokens of a prompt, which is the latest rendering or was made from it.
func (t *serverTemplate) tokensOf(prompt string) ([]int32, error) {
	if prompt == t.text {
		return t.tokens, nil
	}
	return t.server.Tokenize(t.ctx, prompt, false)
}

func (t *serverTemplate) chat(c conversation) engineclient.Chat {
	chat := engineclient.Chat{NoGenerationPrompt: c.noGenerationPrompt}
	if c.variables != nil {
		chat.Variables = json.RawMessage(t.escape(c.variables.String()))
	}
	for _, tool := range c.tools {
		chat.Tools = append(chat.Tools, json.RawMessage(t.escape(toolJSON(tool))))
	}
	for _, m := range c.messages {
		message := engineclient.Message{
			Role: m.GetRole(), Content: t.escape(m.GetContent()), Name: t.escape(m.GetName()),
			Reasoning: t.escape(m.GetReasoning()), ToolCallID: t.escape(m.GetToolCallId()),
		}
		for _, call := range m.GetToolCalls() {
			// The server parses the arguments, so they are escaped in the spelling that has no JSON escapes for tags.
			arguments := jsontree.Quote(t.escape(argumentsJSON(call)))
			message.ToolCalls = append(message.ToolCalls, json.RawMessage(t.escape(callJSON(call, arguments))))
		}
		chat.Messages = append(chat.Messages, message)
	}
	return chat
}

// escape keeps a client's text from being tokenized as the special tokens that structure a chat. The server tokenizes the
// prompt in one piece, so an escaper cannot be used. Instead an invisible word joiner goes inside each such tag.
func (t *serverTemplate) escape(text string) string {
	const wordJoiner = "\u2060"
	for _, tag := range t.structuralTags {
		text = strings.ReplaceAll(text, tag, tag[:1]+wordJoiner+tag[1:])
	}
	return tagPattern.ReplaceAllStringFunc(text, func(tag string) string {
		if hasBar(tag) && !strings.HasPrefix(tag[1:], wordJoiner) {
			return tag[:1] + wordJoiner + tag[1:]
		}
		return tag
	})
}
