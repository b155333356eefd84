package inprocess

import (
	"encoding/json"
	"math"
	"strings"
	"testing"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/shared"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/llamacpp"
)

type (
	chatParams = openai.ChatCompletionNewParams
	turns      = []openai.ChatCompletionMessageParamUnion
)

// accumulate returns a stream joined by the SDK, and the calls that it reported as each one ended.
func accumulate(t *testing.T, client *openai.Client, request chatParams, options ...option.RequestOption) (*openai.ChatCompletion,
	[]string) {
	request.StreamOptions.IncludeUsage = openai.Bool(true)
	var joined openai.ChatCompletionAccumulator
	var ended []string
	stream := client.Chat.Completions.NewStreaming(t.Context(), request, options...)
	for stream.Next() {
		if !joined.AddChunk(stream.Current()) {
			t.Fatalf("the SDK refused %s", stream.Current().RawJSON())
		}
		if call, ok := joined.JustFinishedToolCall(); ok {
			ended = append(ended, call.Name+call.Arguments)
		}
	}
	check(t, stream.Err())
	return &joined.ChatCompletion, ended
}

func tool(t *testing.T, name, parameters string) openai.ChatCompletionToolUnionParam {
	return openai.ChatCompletionFunctionTool(shared.FunctionDefinitionParam{
		Name: name, Parameters: decode[shared.FunctionParameters](t, parameters),
	})
}

func TestSDKRebuildsParallelCalls(t *testing.T) {
	p := newPair(t, tiny(t))
	p.decode.say(calling(`{"name": "sum", "arguments": {"a": "é", "b": 1}}`, nopCall))
	got, ended := accumulate(t, p.sdk(), chatParams{
		Messages: turns{openai.UserMessage("hi")}, Tools: []openai.ChatCompletionToolUnionParam{tool(t, "sum", sum), tool(t, "nop", "{}")},
	})
	calls := got.Choices[0].Message.ToolCalls
	if strings.Join(ended, ";") != `sum{"a": "é", "b": 1};nop{}` || len(calls) != 2 || calls[0].ID == calls[1].ID ||
		got.Choices[0].FinishReason != "tool_calls" {
		t.Errorf("got %q and %+v", ended, got.Choices[0])
	}
}

func TestSDKOnTheDefaultModel(t *testing.T) {
	model := llamacpp.Config{Model: testkit.DefaultModel(t, "q8_0"), Context: 2048, Slots: 4}
	client := newPair(t, model).sdk()
	asking := func(question string) chatParams {
		return chatParams{Messages: turns{openai.UserMessage(question)}, Temperature: openai.Float(0), MaxCompletionTokens: openai.Int(60)}
	}
	// both returns the plain reply, once it has seen that a stream joins into the same.
	both := func(t *testing.T, client *openai.Client, request chatParams, options ...option.RequestOption) *openai.ChatCompletion {
		whole, err := client.Chat.Completions.New(t.Context(), request, options...)
		check(t, err)
		joined, _ := accumulate(t, client, request, options...)
		for i, want := range whole.Choices {
			got := joined.Choices[i]
			if got.Message.Content != want.Message.Content || got.FinishReason != want.FinishReason ||
				len(got.Logprobs.Content) != len(want.Logprobs.Content) ||
				len(got.Message.ToolCalls) != len(want.Message.ToolCalls) || joined.Usage.TotalTokens != whole.Usage.TotalTokens {
				t.Errorf("the stream gave %+v, and the plain reply %s", got, whole.RawJSON())
			}
		}
		return whole
	}

	t.Run("stop and logprobs", func(t *testing.T) {
		request := asking("What is the capital of Japan?")
		request.Stop.OfString = openai.String(".")
		request.Logprobs = openai.Bool(true)
		request.TopLogprobs = openai.Int(3)
		got := both(t, client, request).Choices[0]
		spelled := ""
		for _, token := range got.Logprobs.Content {
			spelled += token.Token
			if len(token.TopLogprobs) != 3 || token.TopLogprobs[0].Token != token.Token || math.Exp(token.Logprob) < 0.05 {
				t.Errorf("got %s", token.RawJSON())
			}
		}
		if !strings.HasSuffix(got.Message.Content, "Tokyo") || spelled != got.Message.Content {
			t.Errorf("got %q, with the tokens %q", got.Message.Content, spelled)
		}
	})
	t.Run("seeded answers", func(t *testing.T) {
		request := asking("Name an animal.")
		request.N = openai.Int(2)
		request.Seed = openai.Int(1)
		request.Temperature = openai.Float(1.5)
		request.MaxCompletionTokens = openai.Int(6)
		request.TopP = openai.Float(0.95)
		request.PresencePenalty = openai.Float(0.5)
		request.FrequencyPenalty = openai.Float(0.5)
		request.LogitBias = map[string]int64{"2": 100}
		got := both(t, client, request, option.WithJSONSet("min_tokens", 4), option.WithJSONSet("top_k", 50), option.WithJSONSet("min_p", 0.001),
			option.WithJSONSet("repetition_penalty", 1.1))
		if got.Usage.CompletionTokens != 10 || got.Choices[0].Message.Content == got.Choices[1].Message.Content {
			t.Errorf("got %s", got.RawJSON())
		}
	})
	t.Run("a list of prompts", func(t *testing.T) {
		request := openai.CompletionNewParams{Temperature: openai.Float(0), MaxTokens: openai.Int(1), Logprobs: openai.Int(0)}
		request.Prompt.OfArrayOfStrings = []string{"One, two, three,", "Monday, Tuesday,"}
		got := testkit.Must(client.Completions.New(t.Context(), request))
		if got.Choices[0].Text != " four" || got.Choices[1].Logprobs.Tokens[0] != " Wednesday" {
			t.Errorf("got %s", got.RawJSON())
		}
	})
	const place = `{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}`
	t.Run("structured output", func(t *testing.T) {
		request := asking("I live in Tokyo. Write my city as JSON.")
		request.ResponseFormat.OfJSONSchema = &shared.ResponseFormatJSONSchemaParam{
			JSONSchema: shared.ResponseFormatJSONSchemaJSONSchemaParam{Name: "place", Schema: json.RawMessage(place)},
		}
		if got := decode[struct{ City string }](t, both(t, client, request).Choices[0].Message.Content); got.City != "Tokyo" {
			t.Errorf("got %+v", got)
		}
	})
	t.Run("a call and its result", func(t *testing.T) {
		request := asking("What is the weather in Paris?")
		request.Tools = []openai.ChatCompletionToolUnionParam{tool(t, "get_weather", place)}
		request.ToolChoice.OfAuto = openai.String("required")
		whole := both(t, client, request)
		reply := whole.Choices[0].Message
		testkit.WantText(t, whole.RawJSON(), `"finish_reason":"tool_calls"`, `"content":null`, "get_weather", "Paris")
		request.Messages = append(request.Messages, reply.ToParam(), openai.ToolMessage("It is snowing in Paris.", reply.ToolCalls[0].ID))
		request.ToolChoice.OfAuto = openai.String("none")
		testkit.WantText(t, testkit.Must(client.Chat.Completions.New(t.Context(), request)).Choices[0].Message.Content, "snow")
	})
	// This model was not taught to think aloud, but it goes on with what its prompt has opened.
	t.Run("reasoning", func(t *testing.T) {
		c := newCluster(t, model.Model, gateway.Config{})
		c.add(workers.Config{Role: roles.Decode, ChatTemplate: thinker}, model)
		request := asking("Why is the sky blue?")
		request.MaxCompletionTokens = openai.Int(4)
		got := both(t, c.sdk(), request, option.WithJSONSet("chat_template_kwargs.think", true)).Choices[0].Message
		if got.Content != "" || len(got.JSON.ExtraFields["reasoning_content"].Raw()) < 4 {
			t.Errorf("got %s", got.RawJSON())
		}
	})
}
