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

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// defaultMaxTokens is OpenAI's default max_tokens for /v1/completions.
const defaultMaxTokens = 16

// parse reads a body's JSON, and refuses the fields that Baton cannot honour.
func parse(data []byte) (b body, err error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		reason := ""
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			reason = fmt.Sprintf(": %v, at byte %d", syntax, syntax.Offset)
		}
		return b, &api.Error{Code: codes.InvalidArgument, Message: "the body is not a JSON object" + reason}
	}
	err = cmp.Or(Refusal(fields), checkLength(fields, "messages", api.MaxMessages), checkLength(fields, "tools", api.MaxTools))
	if err != nil {
		return b, err
	}
	err = json.Unmarshal(data, &b)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		// The path names the embedded Go structs, which the client's JSON does not have.
		field := strings.NewReplacer(".reasoningFields", "", ".Unreadable", "").Replace(wrong.Field)
		return b, api.Invalid(field, fmt.Sprintf("cannot be a JSON %.60s", wrong.Value))
	}
	return b, err
}

// checkLength counts a list's items before memory is spent on them. A value that is not a list is left to the full parse.
func checkLength(fields map[string]json.RawMessage, name string, limit int) error {
	var items []struct{}
	_ = json.Unmarshal(fields[name], &items)
	if len(items) > limit {
		return api.TooMany(name, limit)
	}
	return nil
}

func absent(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

// rawText returns JSON as a string that protobuf accepts, which must be valid UTF-8.
func rawText(value json.RawMessage) string {
	if absent(value) {
		return ""
	}
	return strings.ToValidUTF8(string(value), "\ufffd")
}

// oneOrList reads a field that is one T, a list of T, or absent.
func oneOrList[T any](value json.RawMessage) (list []T, ok bool) {
	if absent(value) {
		return nil, true
	}
	var one T
	if err := json.Unmarshal(value, &one); err == nil {
		return []T{one}, true
	}
	err := json.Unmarshal(value, &list)
	return list, err == nil
}

func (b body) request(chat bool) (api.Request, error) {
	parameters, err := b.parameters(chat)
	if err != nil {
		return api.Request{}, err
	}
	hints := &batonv1.CacheHints{
		PromptCacheKey: b.PromptCacheKey, PromptCacheRetention: b.PromptCacheRetention,
		CacheControl: b.CacheControl.proto(), CacheSalt: b.CacheSalt,
	}
	if options := b.PromptCacheOptions; options != nil && options.Mode != "explicit" {
		hints.CacheControl = cmp.Or(hints.GetCacheControl(), options.proto(nil))
	}
	if chat {
		request := &batonv1.ChatRequest{
			Model: b.Model, Parameters: parameters, CacheHints: hints, ServiceTier: b.ServiceTier,
			ParallelToolCalls: b.ParallelToolCalls, ReasoningEffort: b.ReasoningEffort, ContinueFinalMessage: b.ContinueFinalMessage,
		}
		err := cmp.Or(b.readMessages(request), b.readTools(request), b.readToolChoice(request), b.readVariables(request))
		return api.FromChat(request), err
	}
	if len(b.Tools) > 0 {
		return api.Request{}, api.Unsupported("tools", "use /v1/chat/completions")
	}
	parameters.MaxTokens = cmp.Or(parameters.MaxTokens, new(max(defaultMaxTokens, b.MinTokens)))
	prompts, err := readPrompts(b.Prompt)
	return api.Request{Model: b.Model, Prompts: prompts, Parameters: parameters, CacheHints: hints, ServiceTier: b.ServiceTier}, err
}

func (b body) parameters(chat bool) (*batonv1.Parameters, error) {
	stop, ok := oneOrList[string](b.Stop)
	if !ok {
		return nil, api.Invalid("stop", "must be a string or a list of strings")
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
	if b.BestOf > max(1, p.GetN()) {
		return nil, api.Unsupported("best_of", "ask for n answers with logprobs, and choose among them")
	}
	return p, readLogprobs(b.Logprobs, chat, p)
}

// readLogprobs takes a boolean on either route, and in a text completion also the number of top tokens.
func readLogprobs(value json.RawMessage, chat bool, into *batonv1.Parameters) error {
	if absent(value) {
		return nil
	}
	if err := json.Unmarshal(value, &into.Logprobs); err == nil {
		return nil
	}
	if chat {
		return api.Invalid("logprobs", "must be true or false; top_logprobs takes a number")
	}
	if err := json.Unmarshal(value, &into.TopLogprobs); err != nil {
		return api.Invalid("logprobs", "must be a whole number")
	}
	into.Logprobs = true
	return nil
}

func readPrompts(value json.RawMessage) (prompts []*batonv1.Prompt, err error) {
	var texts []string
	var lists [][]int32
	isText := false
	// Trying to read ids as text would make an error of each, which takes longer than reading them.
	if !beginsWithDigit(bytes.TrimLeft(value, "[ \t\r\n")) {
		texts, isText = oneOrList[string](value)
	}
	if !isText {
		var isTokens bool
		// encoding/json would read a null among the ids as 0.
		lists, isTokens = oneOrList[[]int32](value)
		if !isTokens || bytes.Contains(value, []byte("null")) {
			return nil, api.Invalid("prompt", "must be a string, a list of token ids, or a list of either")
		}
		texts = nil
	}
	if len(texts)+len(lists) > api.MaxChoices {
		return nil, api.TooMany("prompt", api.MaxChoices)
	}
	for _, text := range texts {
		prompts = append(prompts, &batonv1.Prompt{Text: text})
	}
	for _, tokens := range lists {
		prompts = append(prompts, &batonv1.Prompt{TokenIds: tokens})
	}
	return prompts, nil
}

func beginsWithDigit(text []byte) bool { return len(text) > 0 && '0' <= text[0] && text[0] <= '9' }

func (b body) readMessages(request *batonv1.ChatRequest) error {
	for i, m := range b.Messages {
		field := fmt.Sprintf("messages[%d].", i)
		if err := m.Refusal(field); err != nil {
			return err
		}
		converted := &batonv1.ChatMessage{
			Role:         m.Role,
			Name:         m.Name,
			ToolCallId:   m.ToolCallID,
			Reasoning:    cmp.Or(m.ReasoningContent, m.Reasoning),
			CacheControl: m.CacheControl.proto(),
		}
		if err := b.readContent(m.Content, field+"content", converted); err != nil {
			return err
		}
		for _, call := range m.ToolCalls {
			if cmp.Or(call.Type, function) != function {
				return api.Unsupported(field+"tool_calls", `each must have the type "function"`)
			}
			f := call.Function
			converted.ToolCalls = append(converted.ToolCalls, &batonv1.ToolCall{Id: call.ID, Name: f.Name, Arguments: f.Arguments})
		}
		request.Messages = append(request.Messages, converted)
	}
	return nil
}

func (b body) readContent(content json.RawMessage, field string, into *batonv1.ChatMessage) error {
	if absent(content) {
		return nil
	}
	if err := json.Unmarshal(content, &into.Content); err == nil {
		return nil
	}
	var parts []part
	if err := json.Unmarshal(content, &parts); err != nil {
		return api.Invalid(field, `must be a string, null, or a list of parts of type "text"`)
	}
	texts := make([]string, len(parts))
	for i, p := range parts {
		if p.Type != "text" && p.Type != "refusal" {
			return api.Unsupported(field, fmt.Sprintf(`it has a part of type %.40q, and Baton reads only "text"`, p.Type))
		}
		texts[i] = p.Text + p.Refusal
		into.CacheControl = cmp.Or(p.CacheControl.proto(), p.Breakpoint.proto(b.PromptCacheOptions), into.GetCacheControl())
	}
	into.Content = strings.Join(texts, "\n")
	return nil
}

func (b body) readTools(request *batonv1.ChatRequest) error {
	for i, t := range b.Tools {
		if cmp.Or(t.Type, function) != function {
			return api.Unsupported(fmt.Sprintf("tools[%d].type", i), fmt.Sprintf(`it is %.40q, and must be "function"`, t.Type))
		}
		request.Tools = append(request.Tools, &batonv1.Tool{
			Name: t.Function.Name, Description: t.Function.Description, Parameters: rawText(t.Function.Parameters),
			Strict: t.Function.Strict, CacheControl: t.CacheControl.proto(),
		})
	}
	return nil
}

func (b body) readToolChoice(request *batonv1.ChatRequest) error {
	if absent(b.ToolChoice) {
		return nil
	}
	if err := json.Unmarshal(b.ToolChoice, &request.ToolChoice); err == nil {
		return nil
	}
	var choice toolChoice
	err := json.Unmarshal(b.ToolChoice, &choice)
	switch {
	case err == nil && choice.Type == function:
		// Naming a function asks for exactly one call of it.
		request.ToolChoice = formats.Required
		request.AllowedTools = []string{choice.Function.Name}
		request.ParallelToolCalls = new(false)
	case err == nil && choice.Type == "allowed_tools" && len(choice.AllowedTools.Tools) > 0:
		request.ToolChoice = choice.AllowedTools.Mode
		for _, t := range choice.AllowedTools.Tools {
			request.AllowedTools = append(request.AllowedTools, t.Function.Name)
		}
	default:
		return api.Invalid("tool_choice", `must be "auto", "none", "required", a function, or a list of allowed_tools`)
	}
	return nil
}

func (b body) readVariables(request *batonv1.ChatRequest) error {
	if absent(b.ChatTemplateKwargs) {
		return nil
	}
	request.ChatTemplateKwargs = new(structpb.Struct)
	if err := protojson.Unmarshal(b.ChatTemplateKwargs, request.ChatTemplateKwargs); err != nil {
		return api.Invalid("chat_template_kwargs", "must be a JSON object")
	}
	return nil
}

// renameField returns the error with the name that its field has in the client's body, where that differs from package api's.
func (b body) renameField(failure error, chat bool) *api.Error {
	err := api.AsError(failure)
	name := err.Field
	switch {
	case name == "max_tokens" && b.MaxCompletionTokens != nil:
		name = "max_completion_tokens"
	case name == "top_logprobs" && !chat && b.TopLogprobs == 0:
		name = "logprobs"
	case strings.HasPrefix(name, "tools[") && !strings.HasSuffix(name, ".type"):
		name = strings.Replace(name, "].", "].function.", 1)
	}
	err.Message = strings.Replace(err.Message, err.Field, name, 1)
	err.Field = name
	return err
}
