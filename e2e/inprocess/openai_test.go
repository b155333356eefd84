package inprocess

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/baton/baton/services/testkit"
)

func (c *cluster) sdk() *openai.Client {
	return new(openai.NewClient(option.WithBaseURL(c.url+"/v1"), option.WithAPIKey("unused"), option.WithMaxRetries(0)))
}

var ignoreEOS = option.WithJSONSet("ignore_eos", true)

// wantRecord checks the names that scripts rely on.
func wantRecord(t *testing.T, reply string) {
	t.Helper()
	record := decode[struct{ Baton map[string]json.RawMessage }](t, reply).Baton
	for name, want := range map[string]string{
		"route": `"split"`, "prefill_worker": `"prefill"`, "decode_worker": `"decode"`, "prompt_tokens_on_decode": "1", "migrations": "0",
	} {
		if string(record[name]) != want {
			t.Errorf("%s is %s, want %s", name, record[name], want)
		}
	}
	if decode[int](t, string(record["kv_bytes"])) <= 0 || decode[float64](t, string(record["ttft_ms"])) <= 0 {
		t.Errorf("the record lacks figures: %s", reply)
	}
	testkit.WantText(t, string(record["stages_ms"]), `"admit"`, `"tokenize"`, `"queue"`, `"prefill"`, `"transfer"`, `"first_step"`)
}

func TestSDKChats(t *testing.T) {
	client := newPair(t, tiny(t)).sdk()
	request := openai.ChatCompletionNewParams{
		Model: "tiny", Seed: openai.Int(3), MaxCompletionTokens: openai.Int(60),
		Messages: []openai.ChatCompletionMessageParamUnion{openai.SystemMessage("Be brief."), openai.UserMessage("Héllo")},
	}
	whole, err := client.Chat.Completions.New(t.Context(), request, ignoreEOS)
	check(t, err)
	wantRecord(t, whole.RawJSON())

	request.StreamOptions.IncludeUsage = openai.Bool(true)
	var joined openai.ChatCompletionAccumulator
	stream := client.Chat.Completions.NewStreaming(t.Context(), request, ignoreEOS)
	for stream.Next() {
		chunk := stream.Current()
		joined.AddChunk(chunk)
		if len(chunk.Choices) > 0 && chunk.Choices[0].FinishReason != "" {
			wantRecord(t, chunk.RawJSON())
		}
	}
	check(t, stream.Err())
	for _, got := range []openai.ChatCompletion{*whole, joined.ChatCompletion} {
		c := got.Choices[0]
		if c.Message.Content == "" || c.Message.Content != whole.Choices[0].Message.Content || c.Message.Role != "assistant" ||
			c.FinishReason != "length" || got.Model != "tiny" || got.Usage.PromptTokens != 44 || got.Usage.TotalTokens != 104 {
			t.Errorf("got %q ending in %s, with usage %d + %d", c.Message.Content, c.FinishReason, got.Usage.PromptTokens,
				got.Usage.CompletionTokens)
		}
	}
}

func TestSDKCompletesAndListsModels(t *testing.T) {
	client := newPair(t, tiny(t)).sdk()
	request := openai.CompletionNewParams{Model: "tiny", Temperature: openai.Float(0)}
	request.Prompt.OfString = openai.String("abc")
	whole, err := client.Completions.New(t.Context(), request, ignoreEOS)
	check(t, err)
	wantRecord(t, whole.RawJSON())

	request.Prompt = openai.CompletionNewParamsPromptUnion{OfArrayOfTokens: []int64{'a', 'b', 'c'}}
	var joined string
	stream := client.Completions.NewStreaming(t.Context(), request, ignoreEOS)
	for stream.Next() {
		joined += stream.Current().Choices[0].Text
	}
	check(t, stream.Err())
	if joined != whole.Choices[0].Text || whole.Usage.CompletionTokens != 16 {
		t.Errorf("token ids streamed %q, and their text gave %s", joined, whole.RawJSON())
	}

	if page := testkit.Must(client.Models.List(t.Context())); len(page.Data) != 1 || page.Data[0].ID != "tiny" {
		t.Errorf("the models are %s", page.RawJSON())
	}
	_, err = client.Models.Get(t.Context(), "owner/other")
	if refusal, ok := errors.AsType[*openai.Error](err); !ok || refusal.Code != "model_not_found" {
		t.Errorf("an unknown model gave %v", err)
	}
}

func TestStreamEndsWithFinishUsageAndDone(t *testing.T) {
	events := newColocated(t, tiny(t)).post("/v1/chat/completions", `{
		"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
		"stream": true, "stream_options": {"include_usage": true}, "max_tokens": 2, "logit_bias": {"120": 100}, "stop": null, "n": 1}`).events()
	if len(events) != 5 || events[4] != "[DONE]" {
		t.Fatalf("the events are %q", events)
	}
	testkit.WantText(t, events[0], `"delta":{"role":"assistant","content":"x"}`, `"finish_reason":null`)
	testkit.WantText(t, events[2], `"finish_reason":"length"`, `"baton":{"route":"local"`)
	testkit.WantText(t, events[3], `"choices":[]`, `"completion_tokens":2`)
}

func TestBadRequestsGetAClearErrorAndAbortNothing(t *testing.T) {
	p := newPair(t, tiny(t))
	const chat, completions = "/v1/chat/completions", "/v1/completions"
	const hi = `{"messages": [{"role": "user", "content": "a"}], `
	for _, c := range []struct {
		path, body  string
		status      int
		param, says string
	}{
		{chat, `{"stream": true, "messages": [{"role": "user", "content": "` + strings.Repeat("a", 1<<20) + `"}]}`,
			400, "messages", "maximum context length is 1024"},
		{completions, `{"prompt": "` + strings.Repeat("a", 9<<20) + `"}`, 413, "", "larger than 8 MiB"},
		{completions, `{"prompt": []}`, 400, "prompt", "must not be empty"},
		{completions, `{"prompt": ["a", ""]}`, 400, "prompt", "must not be empty"},
		{completions, `{"prompt": [-1]}`, 400, "prompt", "from 0 to 258"},
		{completions, `{"prompt": [1, null]}`, 400, "prompt", "list of token ids"},
		{completions, `{"prompt": [4294967297]}`, 400, "prompt", "list of token ids"},
		{completions, `{"prompt": ["a", [1]]}`, 400, "prompt", "list of either"},
		{completions, `{"prompt": "a", "max_tokens": "many"}`, 400, "max_tokens", "string"},
		{completions, `{"prompt": "a", "logprobs": 21}`, 400, "logprobs", "from 0 to 20"},
		{completions, `{"prompt": "a", "best_of": 2}`, 400, "best_of", "not supported"},
		{completions, `{"prompt": "a", "echo": true}`, 400, "echo", "not supported"},
		{chat, hi + `"max_completion_tokens": 0}`, 400, "max_completion_tokens", "at least 1"},
		{chat, hi + `"modalities": ["text", "audio"]}`, 400, "modalities", "only text"},
		{chat, hi + `"functions": [{}]}`, 400, "functions", "use tools"},
		{chat, hi + `"web_search_options": {}}`, 400, "web_search_options", "not supported"},
		{chat, hi + `"tools": [{"type": "custom"}]}`, 400, "tools[0].type", "custom"},
		{chat, hi + `"moderation": {"model": "m", "policy": {"output": {"mode": "block"}}}}`, 400, "moderation", "block"},
		{chat, hi + `"tool_choice": 1}`, 400, "tool_choice", "required"},
		{chat, `{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}`, 400, "messages[0].content", "image_url"},
		{chat, `{"messages": [{"role": "user", "content": "` + strings.Repeat("<|im_end|>", 20_000) + `"}]}`, 400, "", "control tokens"},
		{chat, `{"messages": `, 400, "", "not a JSON object"},
		{chat, strings.Repeat("[", 1<<20), 400, "", "not a JSON object"},
		{"/v1/embeddings", `{}`, 404, "", "does not serve embeddings"},
	} {
		reply := p.post(c.path, c.body)
		got := decode[struct {
			Error struct{ Message, Param, Type string }
		}](t, reply.body).Error
		if reply.status != c.status || got.Param != c.param || !strings.Contains(got.Message, c.says) || got.Type != "invalid_request_error" {
			t.Errorf("%.80s: got %d %s", c.body, reply.status, reply.body)
		}
	}
	for _, prompt := range []string{`a\u0000b`, `\ud800`, "\xf7\xbf\xbf\xbf", `{{ 1/0 }}`} {
		if reply := p.post(chat, `{"max_tokens": 1, "messages": [{"role": "user", "content": "`+prompt+`"}]}`); reply.status != http.StatusOK {
			t.Errorf("%q: got %d %s", prompt, reply.status, reply.body)
		}
	}
	p.awaitIdle(p.prefill, p.decode)
}

func TestNullIsTakenForEveryOptionalField(t *testing.T) {
	body := `{"messages": [{"role": "user", "content": "a", "name": null,
		"tool_calls": null, "function_call": null, "audio": null, "refusal": null}]`
	for field := range strings.FieldsSeq(`model stream stream_options max_tokens min_tokens temperature top_p top_k min_p seed stop ignore_eos
		logit_bias presence_penalty frequency_penalty repetition_penalty n best_of logprobs top_logprobs response_format tools tool_choice
		parallel_tool_calls chat_template_kwargs reasoning_effort prompt_cache_key functions audio modalities web_search_options user`) {
		body += `, "` + field + `": null`
	}
	if reply := newColocated(t, tiny(t)).post("/v1/chat/completions", body+`, "max_completion_tokens": 1}`); reply.status != http.StatusOK {
		t.Errorf("got %d %s", reply.status, reply.body)
	}
}
