package openai

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// EncodeRequest returns the route and the body that ask an endpoint for a stream. The request must have passed validation.
// The body is built from the request and not copied from the client's, so it has no field that Baton does not understand.
func EncodeRequest(r api.Request) (route string, data []byte, err error) {
	p := cmp.Or(r.Parameters, &batonv1.Parameters{})
	b := body{Model: r.Model, Stream: true, Suffix: r.Suffix, N: p.N, ResponseFormat: responseFormatOf(p.GetResponseFormat())}
	b.Sampling = jsonbody.Sampling{
		MinTokens: p.GetMinTokens(), IgnoreEOS: p.GetIgnoreEos(),
		Temperature: p.Temperature, TopP: p.TopP, TopK: p.TopK, MinP: p.MinP, Seed: p.Seed, LogitBias: p.GetLogitBias(),
		PresencePenalty: p.PresencePenalty, FrequencyPenalty: p.FrequencyPenalty, RepetitionPenalty: p.RepetitionPenalty,
	}
	b.Caching = jsonbody.Caching{
		PromptCacheKey: r.CacheHints.GetPromptCacheKey(), PromptCacheRetention: r.CacheHints.GetPromptCacheRetention(),
		CacheControl:       cacheControlOf(r.CacheHints.GetCacheControl()),
		PromptCacheOptions: breakpointOf(r.CacheHints.GetCacheControl(), "implicit"),
	}
	b.StreamOptions.IncludeUsage = true
	if len(p.GetStop()) > 0 {
		b.Stop = raw(p.GetStop())
	}
	if r.Chat != nil {
		route = "chat/completions"
		err = encodeChat(&b, r.Chat, p)
	} else {
		route = "completions"
		err = encodePrompts(&b, r.Prompts, p)
	}
	if err != nil {
		return "", nil, err
	}
	data, err = json.Marshal(b)
	return route, data, err
}

// raw marshals a value of a type that always marshals.
func raw[T string | bool | int32 | []string | [][]int32 | []part](value T) json.RawMessage {
	data, _ := json.Marshal(value)
	return data
}

func cacheControlOf(c *batonv1.CacheControl) *jsonbody.CacheControl {
	if c == nil || c.GetOpenaiForm() {
		return nil
	}
	return &jsonbody.CacheControl{Type: "ephemeral", TTL: c.GetTtl()}
}

func breakpointOf(c *batonv1.CacheControl, mode string) *jsonbody.Breakpoint {
	if !c.GetOpenaiForm() {
		return nil
	}
	return &jsonbody.Breakpoint{Mode: mode, TTL: c.GetTtl()}
}

func responseFormatOf(format *batonv1.ResponseFormat) (converted responseFormat) {
	if !formats.IsJSON(format) {
		return converted
	}
	converted.Type = format.GetType()
	if format.GetSchema() != "" {
		converted.JSONSchema = jsonSchema{
			Name:        cmp.Or(format.GetName(), "response"),
			Description: format.GetDescription(),
			Schema:      json.RawMessage(format.GetSchema()),
			Strict:      format.GetStrict(),
		}
	}
	return converted
}

func encodePrompts(b *body, prompts []*batonv1.Prompt, p *batonv1.Parameters) error {
	b.MaxTokens = p.MaxTokens
	if p.GetLogprobs() {
		b.Logprobs = raw(p.GetTopLogprobs())
	}
	var texts []string
	var lists [][]int32
	for _, prompt := range prompts {
		if len(prompt.GetTokenIds()) == 0 {
			texts = append(texts, prompt.GetText())
		} else {
			lists = append(lists, prompt.GetTokenIds())
		}
	}
	switch {
	case texts != nil && lists != nil:
		return api.Invalid("prompts", "mixes text and token ids, which OpenAI's API cannot")
	case len(texts) == 1:
		b.Prompt = raw(texts[0])
	case texts != nil:
		b.Prompt = raw(texts)
	default:
		b.Prompt = raw(lists)
	}
	return nil
}

func encodeChat(b *body, chat *batonv1.ChatRequest, p *batonv1.Parameters) (err error) {
	b.MaxCompletionTokens = p.MaxTokens
	if p.GetLogprobs() {
		b.Logprobs = raw(true)
		b.TopLogprobs = p.GetTopLogprobs()
	}
	for _, m := range chat.GetMessages() {
		converted := message{Role: m.GetRole(), Content: raw(m.GetContent()), Name: m.GetName(), ToolCallID: m.GetToolCallId()}
		converted.ReasoningContent = m.GetReasoning()
		if control := m.GetCacheControl(); control != nil {
			text := part{Type: "text", Text: m.GetContent(), CacheControl: cacheControlOf(control), Breakpoint: breakpointOf(control, "explicit")}
			converted.Content = raw([]part{text})
		}
		for _, call := range m.GetToolCalls() {
			converted.ToolCalls = append(converted.ToolCalls, newToolCall(call.GetId(), call.GetName(), call.GetArguments()))
		}
		b.Messages = append(b.Messages, converted)
	}
	for _, t := range chat.GetTools() {
		// Leaving out the tools that are not allowed also works at endpoints that do not know allowed_tools.
		if allowed := chat.GetAllowedTools(); len(allowed) > 0 && !slices.Contains(allowed, t.GetName()) {
			continue
		}
		f := toolFunction{Name: t.GetName(), Description: t.GetDescription(), Strict: t.GetStrict()}
		if t.GetParameters() != "" {
			f.Parameters = json.RawMessage(t.GetParameters())
		}
		b.Tools = append(b.Tools, tool{Type: function, Function: f, CacheControl: cacheControlOf(t.GetCacheControl())})
	}
	if len(b.Tools) > 0 {
		b.ParallelToolCalls = chat.ParallelToolCalls
		b.ToolChoice = raw(cmp.Or(chat.GetToolChoice(), formats.Auto))
	}
	b.ReasoningEffort = chat.GetReasoningEffort()
	if chat.GetContinueFinalMessage() {
		b.ContinueFinalMessage = true
		b.AddGenerationPrompt = new(false)
	}
	if len(chat.GetChatTemplateKwargs().GetFields()) > 0 {
		b.ChatTemplateKwargs, err = protojson.Marshal(chat.GetChatTemplateKwargs())
	}
	return err
}

// Chunk is one event of an endpoint's stream, without the fields whose types differ between servers.
type Chunk struct {
	Model   string
	Choices []choice
	Usage   *usage
}

// ChunkReader turns an endpoint's chunks into events. It checks their indexes, so the events are safe to use whatever the endpoint sends.
type ChunkReader struct {
	emit    func(*api.Event) error
	choices []remoteChoice
	model   string
	usage   *batonv1.Usage
}

// NewChunkReader returns a reader for the reply to a request with that many choices.
func NewChunkReader(choices int, emit func(*api.Event) error) *ChunkReader {
	return &ChunkReader{emit: emit, choices: make([]remoteChoice, choices)}
}

// Add emits a chunk's deltas that are not empty.
func (r *ChunkReader) Add(chunk *Chunk) error {
	r.model = cmp.Or(r.model, chunk.Model)
	if u := chunk.Usage; u != nil {
		r.usage = &batonv1.Usage{
			PromptTokens: u.PromptTokens, CompletionTokens: u.CompletionTokens,
			CachedTokens: u.Details.CachedTokens, ReasoningTokens: u.CompletionDetails.ReasoningTokens,
		}
	}
	for _, c := range chunk.Choices {
		if c.Index < 0 || int(c.Index) >= len(r.choices) {
			return fmt.Errorf("it sent answer %d of %d", c.Index, len(r.choices))
		}
		delta, err := r.choices[c.Index].add(c)
		if err != nil {
			return err
		}
		if len(delta.GetText())+len(delta.GetReasoning())+len(delta.GetToolCalls())+len(delta.GetLogprobs()) == 0 {
			continue
		}
		if err := r.emit(&api.Event{Model: r.model, Kind: &batonv1.Event_Delta{Delta: delta}}); err != nil {
			return err
		}
	}
	return nil
}

// Complete reports whether every choice has had a finish reason.
func (r *ChunkReader) Complete() bool {
	return !slices.ContainsFunc(r.choices, func(c remoteChoice) bool { return c.reason == batonv1.FinishReason_FINISH_REASON_UNSPECIFIED })
}

// Finish emits each choice's finish. It is for the end of a Complete stream, because the usage comes after the finish reasons.
func (r *ChunkReader) Finish() error {
	for i, c := range r.choices {
		finish := &batonv1.Finish{Index: int32(i), Reason: c.reason, Usage: r.usage}
		if err := r.emit(&api.Event{Model: r.model, Kind: &batonv1.Event_Finish{Finish: finish}}); err != nil {
			return err
		}
	}
	return nil
}

// remoteChoice is what an endpoint has sent of one choice.
type remoteChoice struct {
	toolCalls int32
	reason    batonv1.FinishReason
}

func (r *remoteChoice) add(c choice) (*batonv1.Delta, error) {
	sent := cmp.Or(c.Delta, &messageDelta{})
	delta := &batonv1.Delta{
		Index:     c.Index,
		Text:      *cmp.Or(sent.Content, c.Text, new("")),
		Reasoning: cmp.Or(sent.ReasoningContent, sent.Reasoning),
		Logprobs:  c.Logprobs.proto(),
	}
	for _, call := range sent.ToolCalls {
		// Some servers send no index. A piece with a name then starts a call, and any other continues the latest call.
		index := r.toolCalls
		if call.Index != nil {
			index = *call.Index
		} else if call.Function.Name == "" {
			index--
		}
		if index < 0 || index > r.toolCalls {
			return nil, fmt.Errorf("it sent call %d after %d calls", index, r.toolCalls)
		}
		piece := &batonv1.ToolCallDelta{Index: index, Arguments: call.Function.Arguments}
		if index == r.toolCalls {
			piece.Id = call.ID
			piece.Name = call.Function.Name
			r.toolCalls++
		}
		delta.ToolCalls = append(delta.ToolCalls, piece)
	}
	if c.FinishReason != nil && *c.FinishReason != "" {
		// A reason that OpenAI does not have, such as "eos", counts as a stop.
		r.reason = batonv1.FinishReason_FINISH_REASON_STOP
		for reason, name := range finishReasons {
			if name == *c.FinishReason {
				r.reason = reason
			}
		}
	}
	return delta, nil
}
