package openai

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// defaultMaxTokens is OpenAI's default max_tokens for /v1/completions.
const defaultMaxTokens = 16

// checkFields refuses the fields that Baton cannot honour, and lists that are too long.
func checkFields(fields jsonbody.Fields) error {
	return cmp.Or(fields.Refusal(), fields.CheckChatLengths())
}

// oneOrList reads a field that is one T, a list of T, or absent.
func oneOrList[T any](value json.RawMessage) (list []T, ok bool) {
	if jsonbody.Absent(value) {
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
	hints := b.Hints()
	if chat {
		request := &batonv1.ChatRequest{
			Model: b.Model, Parameters: parameters, CacheHints: hints, ServiceTier: b.ServiceTier,
			ParallelToolCalls: b.ParallelToolCalls, ReasoningEffort: b.ReasoningEffort, ContinueFinalMessage: b.ContinueFinalMessage,
		}
		err := cmp.Or(b.readMessages(request), b.readTools(request), b.readToolChoice(request), b.ReadVariables(request))
		return api.FromChat(request), err
	}
	if len(b.Tools) > 0 {
		return api.Request{}, api.Unsupported("tools", "use /v1/chat/completions")
	}
	parameters.MaxTokens = cmp.Or(parameters.MaxTokens, new(max(defaultMaxTokens, b.MinTokens)))
	prompts, err := readPrompts(b.Prompt)
	if len(prompts) == 0 && b.Suffix != "" {
		prompts = []*batonv1.Prompt{{}}
	}
	return api.Request{
		Model: b.Model, Prompts: prompts, Suffix: b.Suffix, Parameters: parameters, CacheHints: hints, ServiceTier: b.ServiceTier,
	}, err
}

func (b body) parameters(chat bool) (*batonv1.Parameters, error) {
	stop, ok := oneOrList[string](b.Stop)
	if !ok {
		return nil, api.Invalid("stop", "must be a string or a list of strings")
	}
	format := b.ResponseFormat
	p := b.Parameters()
	p.MaxTokens = cmp.Or(b.MaxCompletionTokens, b.MaxTokens)
	p.Stop = stop
	p.N = b.N
	p.TopLogprobs = b.TopLogprobs
	p.ResponseFormat = &batonv1.ResponseFormat{
		Type: format.Type, Schema: cmp.Or(jsonbody.Text(format.JSONSchema.Schema), jsonbody.Text(format.Schema)),
		Name: format.JSONSchema.Name, Description: format.JSONSchema.Description, Strict: format.JSONSchema.Strict,
	}
	if format.Type == formats.JSONObject && !jsonbody.Absent(format.Schema) {
		p.ResponseFormat.Type = formats.JSONSchema
	}
	if b.BestOf > max(1, p.GetN()) {
		return nil, api.Unsupported("best_of", "ask for n answers with logprobs, and choose among them")
	}
	return p, readLogprobs(b.Logprobs, chat, p)
}

// readLogprobs takes a boolean on either route, and in a text completion also the number of top tokens.
func readLogprobs(value json.RawMessage, chat bool, into *batonv1.Parameters) error {
	if jsonbody.Absent(value) {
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
			CacheControl: m.CacheControl.Proto(),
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
	if jsonbody.Absent(content) {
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
		into.CacheControl = cmp.Or(p.CacheControl.Proto(), p.Breakpoint.Proto(b.PromptCacheOptions), into.GetCacheControl())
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
			Name: t.Function.Name, Description: t.Function.Description, Parameters: jsonbody.Text(t.Function.Parameters),
			Strict: t.Function.Strict, CacheControl: t.CacheControl.Proto(),
		})
	}
	return nil
}

func (b body) readToolChoice(request *batonv1.ChatRequest) error {
	if jsonbody.Absent(b.ToolChoice) {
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
	err.Rename(name)
	return err
}
