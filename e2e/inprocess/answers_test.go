package inprocess

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
)

// With one slot every choice runs alone, so each must equal the reply to a request with n of 1.
func TestManyAnswersShareOnePrefill(t *testing.T) {
	const length, count, output = 300, 4, 10
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			p := newPair(t, llamacpp.Config{Model: testkit.Tiny{Kind: kind}.Write(t), Batch: 128, Slots: 1})
			request := greedy(seeded(length), output)
			request.Parameters.N = new(int32(count))
			got := p.generate(request)
			wantSplit(t, got)
			if p.prefill.counts().computed != length-1 || p.decode.counts().computed != 1+count*(output-1) {
				t.Errorf("prefill computed %d tokens, and decode %d", p.prefill.counts().computed, p.decode.counts().computed)
			}
			want := tokensOf(p.generate(greedy(seeded(length), output)))
			for i, choice := range got.GetChoices() {
				if int(choice.GetIndex()) != i || !slices.Equal(choice.GetTokenIds(), want) {
					t.Errorf("answer %d is %v, want %d", i, choice, want)
				}
			}
			p.awaitIdle(p.prefill, p.decode)
		})
	}
}

func TestSeededAnswersDifferFromEachOtherButNotBetweenRuns(t *testing.T) {
	c := newColocated(t, llamacpp.Config{Model: testkit.Tiny{}.Write(t), Slots: 1})
	request := &batonv1.GenerateRequest{
		Prompt: "a", Parameters: &batonv1.Parameters{Seed: new(int64(0)), MaxTokens: new(int32(20)), IgnoreEos: true},
	}
	alone := c.generate(request)
	request.Parameters.N = new(int32(2))
	both := c.generate(request)
	if !slices.Equal(tokensOf(both), tokensOf(alone)) || slices.Equal(both.GetChoices()[1].GetTokenIds(), tokensOf(alone)) {
		t.Errorf("one answer is %d, and two are %v", tokensOf(alone), both.GetChoices())
	}
}

func TestAStoppedAnswerGivesUpItsSlot(t *testing.T) {
	c := newCluster(t, testkit.Tiny{Context: 1 << 16}.Write(t), gateway.Config{})
	w := c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{Slots: 1, Context: 1 << 16})
	w.set(hooks{logits: func(_ engine.Span, logits []float32) { logits['a'] += 1000 }})
	got := c.generate(&batonv1.GenerateRequest{Prompt: "a", Parameters: &batonv1.Parameters{N: new(int32(2)), Stop: []string{"aaa"}}})
	if got.GetUsage().GetCompletionTokens() != 6 || w.counts().computed >= 1<<16 {
		t.Errorf("got %v after %d steps", got.GetUsage(), w.counts().computed)
	}
	c.awaitIdle(w)
}

func TestMoreAnswersThanTheKVSpaceHolds(t *testing.T) {
	c := newColocated(t, llamacpp.Config{Model: testkit.Tiny{}.Write(t), Context: 512})
	request := greedy(seeded(200), 20)
	request.Parameters.N = new(int32(128))
	if got := c.generate(request); got.GetUsage().GetCompletionTokens() != 128*20 || got.GetRecord().GetPromptTokensOnDecode() != 200 {
		t.Errorf("got %v, %v", got.GetUsage(), got.GetRecord())
	}
}

func TestARandomModelsOutputAlwaysValidates(t *testing.T) {
	const schema = `{"type": "object", "required": ["id", "tags", "at"], "additionalProperties": false, "properties": {
		"id": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"}, "note": {"type": ["string", "null"], "maxLength": 12},
		"tags": {"type": "array", "items": {"enum": ["é", "th", 3]}, "minItems": 1, "maxItems": 4},
		"at": {"anyOf": [{"type": "string", "format": "date"}, {"type": "number", "exclusiveMinimum": -1, "maximum": 2.5}]}}}`
	compiler := jsonschema.NewCompiler()
	compiler.AssertFormat()
	check(t, compiler.AddResource("memory:schema", decode[map[string]any](t, schema)))
	valid := compiler.MustCompile("memory:schema")
	got := newPair(t, tiny(t)).generate(&batonv1.GenerateRequest{Prompt: "a", Parameters: &batonv1.Parameters{
		Seed: new(int64(1)), N: new(int32(64)), Temperature: new(2.0),
		ResponseFormat: &batonv1.ResponseFormat{Type: "json_schema", Schema: schema},
	}})
	different := map[string]bool{}
	for _, choice := range got.GetChoices() {
		different[choice.GetText()] = true
		if !json.Valid([]byte(choice.GetText())) || valid.Validate(decode[any](t, choice.GetText())) != nil {
			t.Errorf("%q is not valid", choice.GetText())
		}
	}
	if len(different) < 60 {
		t.Errorf("only %d answers differ", len(different))
	}
}

func TestAnAmbiguousSchemaCostsOnlyItsRequest(t *testing.T) {
	p := newPair(t, tiny(t))
	p.decode.say(strings.Repeat("[", 100))
	const option = `{"type": "array", "prefixItems": [{"$ref": "#"}], "items": {"const": %d}}`
	schema := fmt.Sprintf(`{"anyOf": [`+option+`, `+option+`]}`, 1, 2)
	overGRPC(t, p.cluster, withSchema(schema, ask{}), false).want(t, `400 : the schema cannot be enforced.*`)
	p.decode.set(hooks{})
	wantSplit(t, p.generate(greedy(seeded(5), 2)))
}

func TestAMarkerMayBeAControlToken(t *testing.T) {
	const template = `{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}` +
		`<|im_start|>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}` +
		`{{ "assistant:" if add_generation_prompt }}`
	c := newCluster(t, testkit.Tiny{}.Write(t), gateway.Config{})
	c.add(workers.Config{Role: roles.Decode, ChatTemplate: template}, tiny(t))
	a := withTools(ask{both: hello + `, "parallel_tool_calls": false`, parameters: `"logit_bias": {"257": 100, "110": 60}, "temperature": 0`})
	overOpenAI(t, c, a, true).want(t, `\d+\+7 nop\{\} \|tool_calls`)
}

// toolUse writes each argument of a call in tags of its own.
const toolUse = `{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}` +
	`<call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}<p {{ k }}>{{ v if v is string else v | tojson }}</p>` +
	`{% endfor %}</call>{% endfor %}<|im_end|>{% endfor %}{{ "assistant:" if add_generation_prompt }}`

func TestCallsInTheFormatOfTheModelsToolTemplateArriveAsJSON(t *testing.T) {
	c := newCluster(t, testkit.Tiny{ToolTemplate: toolUse}.Write(t), gateway.Config{})
	w := c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{})
	for _, stream := range []bool{false, true} {
		w.say("So:<call>sum<p a>é</p><p b>1</p></call><call>nop</call>")
		overOpenAI(t, c, withTools(ask{}), stream).want(t, `\d+\+\d+ So:sum\{"a": "é", "b": 1\};nop\{\} \|tool_calls`)
	}
	// A chat without tools has the default template.
	w.say("a")
	overOpenAI(t, c, ask{both: hello}, false).want(t, `21\+.*`)
}

func TestReasoningTokensAreCounted(t *testing.T) {
	c := newCluster(t, testkit.Tiny{Template: thinker}.Write(t), gateway.Config{})
	c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{}).say("abc</think>de")
	reply := c.post("/v1/chat/completions", `{`+hello+`, "chat_template_kwargs": {"think": true}, "service_tier": "fast"}`)
	testkit.WantText(t, reply.body, `"reasoning_tokens":11`, `"completion_tokens":14`, `"class":"realtime"`)
}

func TestTheModelsSamplingDefaultsHoldOnlyWhenAskedFor(t *testing.T) {
	model := testkit.Tiny{Temperature: new(0.0)}.Write(t)
	for _, asked := range []bool{false, true} {
		c := newCluster(t, model, gateway.Config{ModelSampling: asked})
		c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{})
		request := greedy(seeded(5), 30)
		greedyTokens := tokensOf(c.generate(request))
		request.Parameters.Temperature = nil
		if slices.Equal(tokensOf(c.generate(request)), greedyTokens) != asked {
			t.Errorf("whether a request without a temperature is greedy should be %t", asked)
		}
		request.Parameters.Temperature = new(2.0)
		if slices.Equal(tokensOf(c.generate(request)), greedyTokens) {
			t.Error("the request's own temperature does not hold")
		}
	}
}
