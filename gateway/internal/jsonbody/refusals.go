package jsonbody

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/baton/baton/gateway/internal/api"
)

// refusals are the fields of OpenAI and of other servers that would change the answer, and
// that Baton cannot honour. Every other unknown field is harmless.
var refusals = []struct {
	fields []string
	// harmless is a value that is accepted because it asks for nothing, as empty values are.
	harmless, advice string
}{
	{[]string{"functions", "function_call"}, `"none"`, "use tools and tool_choice"},
	{[]string{
		"guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "grammar", "json_schema",
	}, "", "use response_format"},
	{[]string{"modalities"}, `["text"]`, "Baton writes only text"},
	{[]string{"audio"}, "", "Baton writes only text"},
	{[]string{"chat_template"}, "", "give the workers --chat-template"},
	{[]string{"stop_token_ids"}, "", "use stop"},
	{[]string{"bad_words", "allowed_token_ids"}, "", "use logit_bias"},
	{[]string{
		"echo", "prompt_logprobs", "use_beam_search", "truncate_prompt_tokens",
		"include_stop_str_in_output", "documents",
	}, "", "leave it out"},
}

// Refusal returns an error for the first field that Baton cannot honour, or nil.
func (fields Fields) Refusal() error {
	for _, refusal := range refusals {
		for _, field := range refusal.fields {
			if !slices.Contains([]string{"", "null", "false", "0", `""`, "[]", "{}", refusal.harmless}, compact(fields[field])) {
				return api.Unsupported(field, refusal.advice)
			}
		}
	}
	isChat := !Absent(fields["messages"]) || !Absent(fields["input"])
	if isChat && !Absent(fields["suffix"]) && compact(fields["suffix"]) != `""` {
		return api.Unsupported("suffix", "it goes with a prompt, on /v1/completions")
	}
	// These two fields ask for something even with an empty value.
	if !Absent(fields["web_search_options"]) {
		return api.Unsupported("web_search_options", "leave it out")
	}
	if compact(fields["add_generation_prompt"]) == "false" && compact(fields["continue_final_message"]) != "true" {
		return api.Unsupported("add_generation_prompt", "leave it out, or use continue_final_message")
	}
	return refuseBlocking(fields["moderation"])
}

// refuseBlocking refuses a moderation that would block the input or the output. One that only scores them changes no answer.
func refuseBlocking(value json.RawMessage) error {
	var moderation struct {
		Policy struct{ Input, Output struct{ Mode string } }
	}
	// A value of another shape asks for no blocking.
	_ = json.Unmarshal(value, &moderation)
	if moderation.Policy.Input.Mode == "block" || moderation.Policy.Output.Mode == "block" {
		return api.Unsupported("moderation", "Baton moderates nothing, so leave out the mode \"block\"")
	}
	return nil
}

func compact(value json.RawMessage) string {
	var text bytes.Buffer
	// The value was parsed before, so only an absent one fails, and gives the empty string.
	_ = json.Compact(&text, value)
	return text.String()
}

// Unreadable is what a message may hold that Baton cannot read.
type Unreadable struct {
	FunctionCall *struct{}         `json:"function_call,omitzero"`
	Audio        *struct{}         `json:"audio,omitzero"`
	Images       []json.RawMessage `json:"images,omitzero"`
}

// Refusal returns an error for the first field that is set, or nil. The prefix is the message's path.
func (u Unreadable) Refusal(prefix string) error {
	switch {
	case u.FunctionCall != nil:
		return api.Unsupported(prefix+"function_call", "use tool_calls")
	case u.Audio != nil:
		return api.Unsupported(prefix+"audio", "Baton reads only text")
	case len(u.Images) > 0:
		return api.Unsupported(prefix+"images", "Baton reads only text")
	}
	return nil
}
