package openai

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// completionTokens is OpenAI's default max_tokens for /v1/completions.
const completionTokens = 16

// body is a request to either completion route. Fields that are not here are ignored.
type body struct {
	Model    string          `json:"model"`
	Prompt   json.RawMessage `json:"prompt"`
	Messages []message       `json:"messages"`

	Stream        bool `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`

	MaxTokens           *int32            `json:"max_tokens"`
	MaxCompletionTokens *int32            `json:"max_completion_tokens"`
	Temperature         *float64          `json:"temperature"`
	TopP                *float64          `json:"top_p"`
	TopK                *int32            `json:"top_k"`
	MinP                *float64          `json:"min_p"`
	Seed                *int64            `json:"seed"`
	Stop                json.RawMessage   `json:"stop"`
	IgnoreEOS           bool              `json:"ignore_eos"`
	LogitBias           map[int32]float64 `json:"logit_bias"`
	PresencePenalty     *float64          `json:"presence_penalty"`
	FrequencyPenalty    *float64          `json:"frequency_penalty"`
	RepetitionPenalty   *float64          `json:"repetition_penalty"`

	// These change the answer and cannot be honoured, so they are refused.
	N                  int                        `json:"n"`
	BestOf             int                        `json:"best_of"`
	MinTokens          int                        `json:"min_tokens"`
	Echo               bool                       `json:"echo"`
	Suffix             string                     `json:"suffix"`
	Logprobs           json.RawMessage            `json:"logprobs"`
	TopLogprobs        int                        `json:"top_logprobs"`
	Tools              []struct{}                 `json:"tools"`
	Functions          []struct{}                 `json:"functions"`
	Audio              *struct{}                  `json:"audio"`
	ResponseFormat     struct{ Type string }      `json:"response_format"`
	ChatTemplateKwargs map[string]json.RawMessage `json:"chat_template_kwargs"`
}

type message struct {
	Role      string          `json:"role"`
	Content   json.RawMessage `json:"content"`
	ToolCalls []struct{}      `json:"tool_calls"`
}

func parse(data []byte) (b body, err error) {
	err = json.Unmarshal(data, &b)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return b, relay.Invalid(wrong.Field, fmt.Sprintf("cannot be a JSON %.60s", wrong.Value))
	}
	if err != nil {
		return b, &relay.Error{Code: codes.InvalidArgument, Message: "the body is not a JSON object: " + err.Error()}
	}
	for _, field := range []struct {
		name string
		used bool
	}{
		{"n", b.N > 1 || b.N < 0}, {"best_of", b.BestOf > 1}, {"min_tokens", b.MinTokens > 0}, {"echo", b.Echo}, {"suffix", b.Suffix != ""},
		{"logprobs", !absent(b.Logprobs) && string(b.Logprobs) != "false"}, {"top_logprobs", b.TopLogprobs > 0},
		{"tools", len(b.Tools) > 0}, {"functions", len(b.Functions) > 0}, {"audio", b.Audio != nil},
		{"response_format", cmp.Or(b.ResponseFormat.Type, "text") != "text"}, {"chat_template_kwargs", len(b.ChatTemplateKwargs) > 0},
	} {
		if field.used {
			return b, unsupported(field.name)
		}
	}
	return b, nil
}

func unsupported(field string) error {
	err := relay.Invalid(field, "is not supported with this value; leave it out")
	err.Reason = "unsupported_parameter"
	return err
}

func absent(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

// oneOrList reads a T, a list of them, or nothing.
func oneOrList[T any](value json.RawMessage) (list []T, ok bool) {
	if absent(value) {
		return nil, true
	}
	var one T
	if json.Unmarshal(value, &one) == nil {
		return []T{one}, true
	}
	return list, json.Unmarshal(value, &list) == nil
}

func (b body) request(chat bool) (r relay.Request, err error) {
	stop, ok := oneOrList[string](b.Stop)
	if !ok {
		return r, relay.Invalid("stop", "must be a string or a list of strings")
	}
	r = relay.Request{Model: b.Model, Chat: chat, Parameters: &batonv1.Parameters{
		MaxTokens: cmp.Or(b.MaxCompletionTokens, b.MaxTokens), Stop: stop, IgnoreEos: b.IgnoreEOS,
		Temperature: b.Temperature, TopP: b.TopP, TopK: b.TopK, MinP: b.MinP, Seed: b.Seed, LogitBias: b.LogitBias,
		PresencePenalty: b.PresencePenalty, FrequencyPenalty: b.FrequencyPenalty, RepetitionPenalty: b.RepetitionPenalty,
	}}
	if chat {
		r.Messages, err = chatMessages(b.Messages)
		return r, err
	}
	r.Parameters.MaxTokens = cmp.Or(r.Parameters.MaxTokens, new(int32(completionTokens)))
	r.Prompt, r.Tokens, err = onePrompt(b.Prompt)
	return r, err
}

func onePrompt(value json.RawMessage) (text string, tokens []int32, err error) {
	texts, isText := oneOrList[string](value)
	var lists [][]int32
	if !isText {
		var isTokens bool
		// encoding/json would read a null among the ids as 0.
		if lists, isTokens = oneOrList[[]int32](value); !isTokens || bytes.Contains(value, []byte("null")) {
			return "", nil, relay.Invalid("prompt", "must be a string or a list of token ids")
		}
		texts = nil
	}
	switch {
	case len(texts)+len(lists) > 1:
		return "", nil, relay.Invalid("prompt", "takes one prompt; send a request for each")
	case len(lists) == 1:
		return "", lists[0], nil
	default:
		return strings.Join(texts, ""), nil, nil
	}
}

func chatMessages(messages []message) ([]*batonv1.ChatMessage, error) {
	converted := make([]*batonv1.ChatMessage, len(messages))
	for i, m := range messages {
		if len(m.ToolCalls) > 0 {
			return nil, unsupported(fmt.Sprintf("messages[%d].tool_calls", i))
		}
		content, ok := textOf(m.Content)
		if !ok {
			return nil, relay.Invalid(fmt.Sprintf("messages[%d].content", i), `must be a string or a list of parts of type "text"`)
		}
		converted[i] = &batonv1.ChatMessage{Role: m.Role, Content: content}
	}
	return converted, nil
}

func textOf(content json.RawMessage) (text string, ok bool) {
	if absent(content) || json.Unmarshal(content, &text) == nil {
		return text, true
	}
	var parts []struct{ Type, Text string }
	if json.Unmarshal(content, &parts) != nil {
		return "", false
	}
	texts := make([]string, len(parts))
	for i, part := range parts {
		if part.Type != "text" {
			return "", false
		}
		texts[i] = part.Text
	}
	return strings.Join(texts, "\n"), true
}
