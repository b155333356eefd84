package inprocess

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/responses"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

// showsReasoning is a chat template that renders earlier reasoning.
const showsReasoning = "{% for m in messages %}<|im_start|>{{ m.role }}\n" +
	"{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

// agentModel is a model with room for an agent's prompt.
func agentModel(t *testing.T) llamacpp.Config {
	return llamacpp.Config{Model: testkit.Tiny{Template: showsReasoning, Context: 4096}.Write(t), Batch: 256}
}

// textOf spells tokens of the tiny model, with | for a special one.
func textOf(tokens []int32) string {
	var text []byte
	for _, token := range tokens {
		switch token {
		case testkit.StartToken, testkit.EndToken:
			text = append(text, '|')
		case 256:
			text = append(text, "th"...)
		default:
			text = append(text, byte(token))
		}
	}
	return string(text)
}

// reply steers the model by the text that it has computed of each prompt.
func (s *spy) reply(to func(prompt string) string) {
	prompts, answers := map[int]string{}, map[int]string{}
	s.set(hooks{
		compute: func(_ context.Context, spans []engine.Span) error {
			for _, span := range spans {
				// A grammar can end an answer before its end token, and then only the next prompt shows that.
				if len(span.Tokens) > 1 {
					delete(answers, span.Slot)
				}
				if _, answering := answers[span.Slot]; !answering {
					prompts[span.Slot] += textOf(span.Tokens)
				}
			}
			return nil
		},
		logits: func(span engine.Span, logits []float32) {
			rest, answering := answers[span.Slot]
			if !answering {
				rest = to(prompts[span.Slot])
				delete(prompts, span.Slot)
			}
			if rest == "" {
				logits[testkit.EndToken] += 1000
				delete(answers, span.Slot)
				return
			}
			logits[rest[0]] += 1000
			answers[span.Slot] = rest[1:]
		},
	})
}

// recordPrompt makes the model end at once. The function returns the latest prompt.
func (s *spy) recordPrompt() func() string {
	var latest atomic.Pointer[string]
	s.reply(func(prompt string) string {
		latest.Store(&prompt)
		return ""
	})
	return func() string { return *latest.Load() }
}

func TestOpenAIsSDKFinishesAToolLoopOverResponses(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	w := c.add(workers.Config{Role: roles.Decode}, agentModel(t))
	request := decode[responses.ResponseNewParams](t, `{"instructions": "Be brief.", "reasoning": {"summary": "auto"},
		"include": ["reasoning.encrypted_content"], "tools": [{"type": "web_search"}, {"type": "custom", "name": "patch"},
		{"type": "namespace", "name": "math", "description": "", "tools": [{"type": "function", "name": "sum", "parameters": `+sum+`}]}]}`)
	request.Input.OfInputItemList = responses.ResponseInputParam{responses.ResponseInputItemParamOfMessage("hi", "user")}
	w.say("<think>why</think>So:" + calling(strings.Replace(sumCall, "sum", "math__sum", 1),
		`{"name": "patch", "arguments": {"input": "a\n\"é"}}`))

	stream := c.sdk().Responses.NewStreaming(t.Context(), request)
	var events []string
	var got responses.Response
	for stream.Next() {
		events = append(events, stream.Current().RawJSON())
		got = stream.Current().Response
	}
	check(t, stream.Err())
	joinResponse(t, events)
	if len(got.Output) != 4 || got.Status != "completed" || got.OutputText() != "So:" || got.Usage.OutputTokensDetails.ReasoningTokens == 0 {
		t.Fatalf("got %s", got.RawJSON())
	}
	sumItem, patch := got.Output[2].AsFunctionCall(), got.Output[3].AsCustomToolCall()
	if got.Output[0].AsReasoning().Summary[0].Text != "why" || sumItem.Namespace+"/"+sumItem.Name != "math/sum" || patch.Input != "a\n\"é" {
		t.Errorf("got %s", got.RawJSON())
	}
	testkit.WantText(t, got.RawJSON(), `the tool of type \"web_search\" is left out`)

	for _, item := range got.Output {
		request.Input.OfInputItemList = append(request.Input.OfInputItemList, decode[responses.ResponseInputItemUnionParam](t, item.RawJSON()))
	}
	request.Input.OfInputItemList = append(request.Input.OfInputItemList,
		decode[responses.ResponseInputItemUnionParam](t, `{"type": "function_call_output", "call_id": "`+sumItem.CallID+`", "output": "seven"}`),
		responses.ResponseInputItemParamOfCustomToolCallOutput(patch.CallID, "applied"))
	c.awaitIdle(w)
	prompt := w.recordPrompt()
	second := testkit.Must(c.sdk().Responses.New(t.Context(), request))
	testkit.WantText(t, prompt(), "Be brief.", "assistant\n<", "why", "So:", `"math__sum", "arguments": {"b": 1`, `{"input": "a\n\"é"}`,
		"seven", "applied")
	if strings.Count(prompt(), "|assistant") != 2 || second.Status != "completed" {
		t.Errorf("the reply did not become one message of %q", prompt())
	}

	request.PreviousResponseID = openai.String(got.ID)
	_, err := c.sdk().Responses.New(t.Context(), request)
	failure, ok := errors.AsType[*openai.Error](err)
	if !ok || failure.Param != "previous_response_id" {
		t.Fatalf("got %v", err)
	}
	testkit.WantText(t, failure.Message, "send the whole conversation in input")
}

func TestReferencesToStoredItemsAreLeftOutOnlyWhereNoAnswerIsLost(t *testing.T) {
	c := newColocated(t, tiny(t))
	const call = `{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}, {"type": "function_call_output", "call_id": "1",
		"output": [{"type": "input_image", "image_url": "data:"}]}`
	for items, want := range map[string]string{
		`{"type": "item_reference", "id": "rs_1"}, {"type": "item_reference", "id": "msg_1"}, ` + call: "references to earlier reasoning",
		call: `a tool's output of type \"input_image\" is left out`,
		`{"type": "item_reference", "id": "msg_1"}, {"role": "user", "content": "and?"}`: "store to false",
		`{"role": "user", "content": [{"type": "input_image"}]}`:                         `"param":"input[1].content"`,
	} {
		testkit.WantText(t, c.post("/v1/responses", `{"max_output_tokens": 1, "input": [{"role": "user", "content": "hi"}, `+items+"]}").body,
			want)
	}
}

func (c *cluster) anthropicSDK(key string) *anthropic.Client {
	return new(anthropic.NewClient(anthropicoption.WithoutEnvironmentDefaults(), anthropicoption.WithBaseURL(c.url),
		anthropicoption.WithAPIKey(key), anthropicoption.WithMaxRetries(0)))
}

func TestAnthropicsSDKFinishesAToolLoop(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Keys: []gateway.Key{{Secret: "sesame"}}})
	w := c.add(workers.Config{Role: roles.Decode}, agentModel(t))
	client := c.anthropicSDK("sesame")
	request := decode[anthropic.MessageNewParams](t, `{"model": "tiny", "max_tokens": 200, "system": [{"type": "text", "text": "Be brief."}],
		"stop_sequences": ["END", "STOP"], "tools": [{"name": "sum", "input_schema": `+sum+`}]}`)
	request.Messages = []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("hi"))}
	w.say("<think>why</think>So:" + calling(sumCall))

	var got anthropic.Message
	stream := client.Messages.NewStreaming(t.Context(), request)
	for stream.Next() {
		check(t, got.Accumulate(stream.Current()))
	}
	check(t, stream.Err())
	if len(got.Content) != 3 || got.StopReason != "tool_use" || got.Content[0].Thinking != "why" || got.Content[0].Signature == "" {
		t.Fatalf("got %+v", got)
	}

	request.Messages = append(request.Messages, got.ToParam(),
		anthropic.NewUserMessage(anthropic.NewToolResultBlock(got.Content[2].ID, "no", true)))
	c.awaitIdle(w)
	prompt := w.recordPrompt()
	second := testkit.Must(client.Messages.New(t.Context(), request))
	testkit.WantText(t, prompt(), "Be brief.", "why", "So:", `"sum", "arguments": {`, "Error: no")
	count := testkit.Must(client.Messages.CountTokens(t.Context(), decode[anthropic.MessageCountTokensParams](t, string(jsonOf(request)))))
	if second.StopReason != "end_turn" || count.InputTokens != second.Usage.InputTokens {
		t.Errorf("%d tokens were counted for %s", count.InputTokens, second.RawJSON())
	}

	c.awaitIdle(w)
	w.say("a STOP")
	if third := testkit.Must(client.Messages.New(t.Context(), request)); third.StopReason != "stop_sequence" || third.StopSequence != "STOP" {
		t.Errorf("got %s", third.RawJSON())
	}
	if models := testkit.Must(client.Models.List(t.Context(), anthropic.ModelListParams{})); models.Data[0].DisplayName != "tiny" {
		t.Errorf("got %s", models.RawJSON())
	}
	_, err := c.anthropicSDK("wrong").Messages.New(t.Context(), request)
	if failure, ok := errors.AsType[*anthropic.Error](err); !ok || failure.Type() != "authentication_error" || failure.RequestID == "" {
		t.Errorf("got %v", err)
	}
}

func TestClaudeCodesBillingLineDoesNotDefeatTheCache(t *testing.T) {
	c := newCaching(t, gateway.Config{})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	long := strings.Repeat("s", 300)
	for i, system := range []string{
		`[{"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=00000;"}, {"type": "text", "text": "` + long + `"}]`,
		`[{"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=11111;"}, {"type": "text", "text": "` + long + `"}]`,
		`"x-anthropic-billing-header: cch=22222;\n` + long + `"`,
	} {
		usage := decode[message](t, c.post("/v1/messages?beta=true", `{"max_tokens": 2, "system": `+system+", "+hello+"}").body).Usage
		if i > 0 && (usage.Input != 1 || usage.Cached < 300) {
			t.Errorf("request %d has %+v", i, usage)
		}
	}
}

// sendWith returns the body of the reply to a request with one more header.
func (c *cluster) sendWith(header, value, path, body string) string {
	c.header = http.Header{header: {value}}
	return c.post(path, body).body
}

func TestAnAgentsSessionHeaderKeepsItOnOneWorker(t *testing.T) {
	c := newCaching(t, gateway.Config{})
	var all []*worker
	for i := range 4 {
		all = append(all, c.addSim(workers.Config{Role: roles.Decode, ID: fmt.Sprint("d", i)}, sim.Config{}))
	}
	prompts := 0
	workerOf := func(header, session, path, fields string) string {
		prompts++
		c.awaitIdle(all...)
		body := c.sendWith(header, session, path, fmt.Sprintf(`{"prompt": "%d", %s}`, prompts, fields))
		_, after, _ := strings.Cut(body, `"decode_worker":`)
		return strings.TrimSpace(after)[:4]
	}
	for session := range 3 {
		key := fmt.Sprint("session-", session)
		want := workerOf("Accept", "*/*", "/v1/completions", `"max_tokens": 1, "prompt_cache_key": "`+key+`"`)
		for _, header := range []string{"x-claude-code-session-id", "session-id", "thread-id", "x-session-id"} {
			got := []string{
				workerOf(header, key, "/v1/completions", `"max_tokens": 1`), workerOf(header, key, "/baton/v1/generate",
					`"parameters": {"max_tokens": 1}`),
			}
			if !slices.Equal(got, []string{want, want}) {
				t.Errorf("%s: %s went to %s, and not to %s", header, key, got, want)
			}
		}
	}
}

func TestAnthropicsKeyHeaderOpensEveryRoute(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Keys: []gateway.Key{{Secret: "sesame"}}})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	for _, path := range []string{"/tokenize", "/baton/v1/tokenize"} {
		testkit.WantText(t, c.sendWith("x-api-key", "sesame", path, `{"prompt": "a"}`), "[97]")
		testkit.WantText(t, c.sendWith("x-api-key", "wrong", path, `{"prompt": "a"}`), "the API key is missing or wrong")
	}
}

func TestTheRecordTellsWhenTheFirstDeltaCame(t *testing.T) {
	p := newPair(t, tiny(t))
	p.decode.say(calling(sumCall))
	record := overGRPC(t, p.cluster, withTools(ask{}), true).record
	if record.GetFirstDeltaMs() <= record.GetTtftMs() || record.GetFirstDeltaMs() >= record.GetTotalMs() {
		t.Errorf("a call has %v", record)
	}
	p.awaitIdle(p.decode)
	p.decode.say("ab")
	if record := overOpenAI(t, p.cluster, ask{both: hello}, true).record; record.GetFirstDeltaMs() != record.GetTtftMs() {
		t.Errorf("plain text has %v", record)
	}
}

func TestASuffixIsFilledInThroughTheModelsOwnTokens(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	w := c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{Model: testkit.Tiny{Infill: true}.Write(t)})
	for fields, want := range map[string]string{
		`"prompt": "a", "suffix": "b"`:              "\x01a\x02b\x03",
		`"prompt": "", "suffix": "b"`:               "\x01\x02b\x03",
		`"prompt": "<|fim_middle|>", "suffix": "b"`: "\x01<|fim_middle|>\x02b\x03",
	} {
		var prompt func() string
		record := func() {
			c.awaitIdle(w)
			prompt = w.recordPrompt()
		}
		onEveryFront(t, c, ask{both: fields}, record, func(t *testing.T, got outcome) {
			if got.Status != http.StatusOK || prompt() != want {
				t.Errorf("%s gave %s for the prompt %q", fields, got.describe(), prompt())
			}
		})
	}
	for _, path := range []string{"/v1/chat/completions", "/baton/v1/chat", "/v1/messages"} {
		testkit.WantText(t, c.post(path, `{"suffix": "b", `+hello+"}").body, "suffix is not supported")
	}
}

func TestTokenizeAndDetokenizeAreAsInVLLM(t *testing.T) {
	c := newColocated(t, llamacpp.Config{Model: testkit.Tiny{AddsStart: true}.Write(t)})
	const user = `"messages": [{"role": "user", "content": ""}]`
	for _, row := range [][3]string{
		{"/tokenize", `"prompt": "a"`, `{"count":2,"max_model_len":1024,"tokens":[257,97],"token_strs":null}`},
		{"/tokenize", `"prompt": "ath", "add_special_tokens": false, "return_token_strs": true`, `"tokens":[97,256],"token_strs":["a","th"]`},
		{"/tokenize", `"prompt": ""`, `"count":0`},
		{"/tokenize", user, `"count":19`},
		{"/tokenize", user + `, "add_generation_prompt": false`, `"count":8`},
		{"/tokenize", `"prompt": ["a", "b"]`, "must be one string"},
		{"/detokenize", `"tokens": [257, 195, 169, 195]`, `{"prompt":"\u003c|im_start|\u003eé` + "\ufffd" + `"}`},
		{"/detokenize", `"tokens": []`, `{"prompt":""}`},
		{"/detokenize", `"tokens": [259]`, "0 to 258"},
		{"/detokenize", `"tokens": [1], "model": "gpt"`, "is not served here"},
	} {
		testkit.WantText(t, c.post(row[0], "{"+row[1]+"}").body, row[2])
	}
}

func TestEveryUnknownRouteNamesTheRightOnes(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	const notServed = "does not serve embeddings, rerank, images"
	for path, want := range map[string]string{
		"/chat/completions": "no such route", "/v1/v1/messages": "no such route", "/baton/v1/nothing": "no such route",
		"/v1/embeddings": notServed, "/rerank": notServed, "/v2/rerank": notServed, "/v1/images/generations": notServed,
		"/v1/responses/resp_1/cancel": "stores no responses",
	} {
		reply := c.post(path, "{}")
		testkit.WantText(t, reply.body, want, "/v1/chat/completions", "/v1/responses", "/v1/messages", "/baton/v1/chat")
		if reply.status != http.StatusNotFound {
			t.Errorf("%s has the status %d", path, reply.status)
		}
	}
	// Each route that the error names exists.
	for _, path := range regexp.MustCompile(` (/[\w/]+\w)[, ;]`).FindAllStringSubmatch(c.get("/nothing").body, -1) {
		if strings.Contains(c.post(path[1], "[").body, "no such route") && c.get(path[1]).status != http.StatusOK {
			t.Errorf("%s does not exist", path[1])
		}
	}
}
