package openai

import (
	"cmp"
	"encoding/json"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// raw marshals the values that cannot fail to.
func raw[T string | bool | int32 | []string | [][]int32 | []part](value T) json.RawMessage {
	data, _ := json.Marshal(value)
	return data
}

func cacheControlOf(c *batonv1.CacheControl) *cacheControl {
	if c == nil {
		return nil
	}
	return &cacheControl{Type: "ephemeral", TTL: c.GetTtl()}
}

// bodyOf writes a checked request for an endpoint. Nothing that Baton did not understand goes along.
func bodyOf(r relay.Request) (body, error) {
	p := cmp.Or(r.Parameters, &batonv1.Parameters{})
	b := body{
		Model: r.Model, Stream: true, MinTokens: p.GetMinTokens(), IgnoreEOS: p.GetIgnoreEos(), N: p.N,
		Temperature: p.Temperature, TopP: p.TopP, TopK: p.TopK, MinP: p.MinP, Seed: p.Seed, LogitBias: p.GetLogitBias(),
		PresencePenalty: p.PresencePenalty, FrequencyPenalty: p.FrequencyPenalty, RepetitionPenalty: p.RepetitionPenalty,
		PromptCacheKey: r.CacheHints.GetPromptCacheKey(), PromptCacheRetention: r.CacheHints.GetPromptCacheRetention(),
		CacheControl: cacheControlOf(r.CacheHints.GetCacheControl()),
	}
	b.StreamOptions.IncludeUsage = true
	if len(p.GetStop()) > 0 {
		b.Stop = raw(p.GetStop())
	}
	if format := p.GetResponseFormat(); formats.IsJSON(format) {
		b.ResponseFormat.Type = format.GetType()
		if format.GetSchema() != "" {
			s := &b.ResponseFormat.JSONSchema
			s.Name, s.Description, s.Schema, s.Strict = cmp.Or(format.GetName(), "response"), format.GetDescription(), json.RawMessage(format.GetSchema()), format.GetStrict()
		}
	}
	if r.Chat != nil {
		b.MaxCompletionTokens = p.MaxTokens
		if p.GetLogprobs() {
			b.Logprobs, b.TopLogprobs = raw(true), p.GetTopLogprobs()
		}
		err := b.writeChat(r.Chat)
		return b, err
	}
	b.MaxTokens = p.MaxTokens
	if p.GetLogprobs() {
		b.Logprobs = raw(p.GetTopLogprobs())
	}
	err := b.writePrompts(r.Prompts)
	return b, err
}

func (b *body) writePrompts(prompts []*batonv1.Prompt) error {
	var texts []string
	var lists [][]int32
	for _, prompt := range prompts {
		if prompt.GetText() != "" {
			texts = append(texts, prompt.GetText())
		} else {
			lists = append(lists, prompt.GetTokenIds())
		}
	}
	switch {
	case texts != nil && lists != nil:
		return relay.Invalid("prompts", "mixes text and token ids, which OpenAI's API cannot")
	case len(texts) == 1:
		b.Prompt = raw(texts[0])
	case texts != nil:
		b.Prompt = raw(texts)
	default:
		b.Prompt = raw(lists)
	}
	return nil
}

func (b *body) writeChat(chat *batonv1.ChatRequest) (err error) {
	for _, m := range chat.GetMessages() {
		converted := message{Role: m.GetRole(), Content: raw(m.GetContent()), Name: m.GetName(), ToolCallID: m.GetToolCallId()}
		converted.ReasoningContent = m.GetReasoning()
		if m.GetCacheControl() != nil {
			converted.Content = raw([]part{{Type: "text", Text: m.GetContent(), CacheControl: cacheControlOf(m.GetCacheControl())}})
		}
		for _, call := range m.GetToolCalls() {
			converted.ToolCalls = append(converted.ToolCalls, newToolCall(call.GetId(), call.GetName(), call.GetArguments()))
		}
		b.Messages = append(b.Messages, converted)
	}
	for _, t := range chat.GetTools() {
		// Leaving the others out works at endpoints that do not know allowed_tools.
		if allowed := chat.GetAllowedTools(); len(allowed) > 0 && !slices.Contains(allowed, t.GetName()) {
			continue
		}
		converted := tool{Type: function, CacheControl: cacheControlOf(t.GetCacheControl())}
		f := &converted.Function
		f.Name, f.Description, f.Strict = t.GetName(), t.GetDescription(), t.GetStrict()
		if t.GetParameters() != "" {
			f.Parameters = json.RawMessage(t.GetParameters())
		}
		b.Tools, b.ParallelToolCalls = append(b.Tools, converted), chat.ParallelToolCalls
		b.ToolChoice = raw(cmp.Or(chat.GetToolChoice(), formats.Auto))
	}
	b.ReasoningEffort = chat.GetReasoningEffort()
	if len(chat.GetChatTemplateKwargs().GetFields()) > 0 {
		b.ChatTemplateKwargs, err = protojson.Marshal(chat.GetChatTemplateKwargs())
	}
	return err
}
