package responses

import (
	"cmp"
	"io"
	"slices"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// translation is a request in the terms of both APIs.
type translation struct {
	body    body
	request api.Request
	tools   toolbox
}

func translate(from io.Reader) (*translation, error) {
	t := new(translation)
	b := &t.body
	if err := jsonbody.Read(from, b, checkFields); err != nil {
		return nil, err
	}
	parameters, err := b.parameters()
	if err != nil {
		return nil, err
	}
	chat := &batonv1.ChatRequest{
		Model: b.Model, Parameters: parameters, CacheHints: b.Hints(), ServiceTier: b.ServiceTier,
		ParallelToolCalls: b.ParallelToolCalls, ReasoningEffort: b.Reasoning.Effort,
	}
	t.request = api.FromChat(chat)
	t.tools = toolbox{request: &t.request, byName: map[string]clientTool{}}
	if b.Instructions != nil && *b.Instructions != "" {
		chat.Messages = []*batonv1.ChatMessage{{Role: "system", Content: *b.Instructions}}
	}
	input := inputReader{request: &t.request, tools: &t.tools, cacheOptions: b.PromptCacheOptions}
	err = cmp.Or(t.tools.add(b.Tools, "tools", nil), input.read(b.Input), readToolChoice(b.ToolChoice, chat), b.ReadVariables(chat))
	return t, err
}

// checkFields refuses the fields that Baton cannot honour, above all those that refer to something stored.
func checkFields(fields jsonbody.Fields) error {
	const sendEverything = "Baton stores no responses, so send the whole conversation in input: the earlier input and output items, " +
		"and then the new ones"
	for _, stored := range []struct{ field, advice string }{
		{"previous_response_id", sendEverything},
		{"conversation", sendEverything},
		{"prompt", "Baton stores no prompts, so send their text as instructions or input"},
		{"background", "Baton stores no responses, so ask for a stream"},
	} {
		if !slices.Contains([]string{"", "null", "false", `""`}, string(fields[stored.field])) {
			return api.Unsupported(stored.field, stored.advice)
		}
	}
	return fields.Refusal()
}

func (b *body) parameters() (p *batonv1.Parameters, err error) {
	p = b.Parameters()
	p.MaxTokens = b.MaxOutputTokens
	p.TopLogprobs = b.TopLogprobs
	p.Logprobs = b.TopLogprobs > 0 || slices.Contains(b.Include, "message.output_text.logprobs")
	format := b.Text.Format
	p.ResponseFormat = &batonv1.ResponseFormat{
		Type: format.Type, Schema: jsonbody.Text(format.Schema), Name: format.Name, Description: format.Description, Strict: format.Strict,
	}
	p.Stop, err = jsonbody.TextOrList(b.Stop, "stop", api.MaxMessages, func(text string) string { return text })
	return p, err
}

var fieldNames = map[string]string{"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}

// renameField returns the error with the name that its field has in the client's body.
func (t *translation) renameField(failure error) *api.Error {
	err := api.AsError(failure)
	err.Rename(cmp.Or(fieldNames[err.Field], err.Field))
	err.RenameTool(t.tools.paths)
	return err
}
