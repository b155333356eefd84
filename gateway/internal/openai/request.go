package openai

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// completionTokens is OpenAI's default max_tokens for /v1/completions.
const completionTokens = 16

func parse(data []byte) (b body, err error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		reason := ""
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			reason = fmt.Sprintf(": %v, at byte %d", syntax, syntax.Offset)
		}
		return b, &relay.Error{Code: codes.InvalidArgument, Message: "the body is not a JSON object" + reason}
	}
	err = cmp.Or(Refusal(fields), checkLength(fields, "messages", relay.MaxMessages), checkLength(fields, "tools", relay.MaxTools))
	if err != nil {
		return b, err
	}
	err = json.Unmarshal(data, &b)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return b, relay.Invalid(strings.NewReplacer(".thought", "", ".Unreadable", "").Replace(wrong.Field), fmt.Sprintf("cannot be a JSON %.60s", wrong.Value))
	}
	return b, err
}

// checkLength counts a list before memory is spent on its items.
func checkLength(fields map[string]json.RawMessage, name string, limit int) error {
	var items []struct{}
	_ = json.Unmarshal(fields[name], &items)
	if len(items) > limit {
		return relay.TooMany(name, limit)
	}
	return nil
}

func absent(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

func rawText(value json.RawMessage) string {
	if absent(value) {
		return ""
	}
	return strings.ToValidUTF8(string(value), "\ufffd")
}

// oneOrList reads a T, a list of them, or nothing.
func oneOrList[T any](value json.RawMessage) (list []T, ok bool) {
	if absent(value) {
		return nil, true
	}
	var one T
	if json.Unmarshal(value, &one) == nil {
		return []T{one}, true
	}
	err := json.Unmarshal(value, &list)
	return list, err == nil
}

func (b body) request(chat bool) (relay.Request, error) {
	parameters, err := b.parameters(chat)
	if err != nil {
		return relay.Request{}, err
	}
	hints := &batonv1.CacheHints{
		PromptCacheKey: b.PromptCacheKey, PromptCacheRetention: b.PromptCacheRetention, CacheControl: b.CacheControl.proto(), CacheSalt: b.CacheSalt,
	}
	if chat {
		request := &batonv1.ChatRequest{
			Model: b.Model, Parameters: parameters, CacheHints: hints, ServiceTier: b.ServiceTier,
			ParallelToolCalls: b.ParallelToolCalls, ReasoningEffort: b.ReasoningEffort,
		}
		err := cmp.Or(b.readMessages(request), b.readTools(request), b.readToolChoice(request), b.readVariables(request))
		return relay.ForChat(request), err
	}
	if len(b.Tools) > 0 {
		return relay.Request{}, relay.Unsupported("tools", "use /v1/chat/completions")
	}
	parameters.MaxTokens = cmp.Or(parameters.MaxTokens, new(max(completionTokens, b.MinTokens)))
	prompts, err := readPrompts(b.Prompt)
	return relay.ForGenerate(&batonv1.GenerateRequest{Model: b.Model, Prompts: prompts, Parameters: parameters, CacheHints: hints, ServiceTier: b.ServiceTier}), err
}

func (b body) parameters(chat bool) (*batonv1.Parameters, error) {
	stop, ok := oneOrList[string](b.Stop)
	if !ok {
		return nil, relay.Invalid("stop", "must be a string or a list of strings")
	}
	format := b.ResponseFormat
	p := &batonv1.Parameters{
		MaxTokens: cmp.Or(b.MaxCompletionTokens, b.MaxTokens), MinTokens: b.MinTokens, Stop: stop, IgnoreEos: b.IgnoreEOS, N: b.N,
		Temperature: b.Temperature, TopP: b.TopP, TopK: b.TopK, MinP: b.MinP, Seed: b.Seed, LogitBias: b.LogitBias,
		PresencePenalty: b.PresencePenalty, FrequencyPenalty: b.FrequencyPenalty, RepetitionPenalty: b.RepetitionPenalty,
		TopLogprobs: b.TopLogprobs,
		ResponseFormat: &batonv1.ResponseFormat{
			Type: format.Type, Schema: cmp.Or(rawText(format.JSONSchema.Schema), rawText(format.Schema)),
			Name: format.JSONSchema.Name, Description: format.JSONSchema.Description, Strict: format.JSONSchema.Strict,
		},
	}
	if format.Type == formats.JSONObject && !absent(format.Schema) {
		p.ResponseFormat.Type = formats.JSONSchema
	}
	switch {
	case b.BestOf > max(1, p.GetN()):
		return nil, relay.Unsupported("best_of", "ask for n answers with logprobs, and choose among them")
	case absent(b.Logprobs) || json.Unmarshal(b.Logprobs, &p.Logprobs) == nil:
	case chat:
		return nil, relay.Invalid("logprobs", "must be true or false; top_logprobs takes a number")
	case json.Unmarshal(b.Logprobs, &p.TopLogprobs) == nil:
		p.Logprobs = true
	default:
		return nil, relay.Invalid("logprobs", "must be a whole number")
	}
	return p, nil
}

func readPrompts(value json.RawMessage) (prompts []*batonv1.Prompt, err error) {
	texts, isText := oneOrList[string](value)
	var lists [][]int32
	if !isText {
		var isTokens bool
		// encoding/json would read a null among the ids as 0.
		lists, isTokens = oneOrList[[]int32](value)
		if !isTokens || bytes.Contains(value, []byte("null")) {
			return nil, relay.Invalid("prompt", "must be a string, a list of token ids, or a list of either")
		}
		texts = nil
	}
	if len(texts)+len(lists) > relay.MaxAnswers {
		return nil, relay.TooMany("prompt", relay.MaxAnswers)
	}
	for _, text := range texts {
		prompts = append(prompts, &batonv1.Prompt{Text: text})
	}
	for _, tokens := range lists {
		prompts = append(prompts, &batonv1.Prompt{TokenIds: tokens})
	}
	return prompts, nil
}

func (c *cacheControl) proto() *batonv1.CacheControl {
	if c == nil {
		return nil
	}
	return &batonv1.CacheControl{Ttl: c.TTL}
}

func (b body) readVariables(request *batonv1.ChatRequest) error {
	if absent(b.ChatTemplateKwargs) {
		return nil
	}
	request.ChatTemplateKwargs = new(structpb.Struct)
	if protojson.Unmarshal(b.ChatTemplateKwargs, request.ChatTemplateKwargs) != nil {
		return relay.Invalid("chat_template_kwargs", "must be a JSON object")
	}
	return nil
}

// ownName gives the field at fault the name that it has in this API.
func (b body) ownName(err *relay.Error, chat bool) *relay.Error {
	name := err.Field
	switch {
	case name == "max_tokens" && b.MaxCompletionTokens != nil:
		name = "max_completion_tokens"
	case name == "top_logprobs" && !chat && b.TopLogprobs == 0:
		name = "logprobs"
	case strings.HasPrefix(name, "tools[") && !strings.HasSuffix(name, ".type"):
		name = strings.Replace(name, "].", "].function.", 1)
	}
	err.Field, err.Message = name, strings.Replace(err.Message, err.Field, name, 1)
	return err
}
