package inprocess

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine/llamacpp"
)

const (
	hello = `"messages": [{"role": "user", "content": "hi"}]`
	sum   = `{"type": "object", "properties": {"b": {"type": "integer", "minimum": 1, "maximum": 9}, ` +
		`"a": {"enum": ["x", "é"]}}, "required": ["b", "a"]}`
	sumCall = `{"name": "sum", "arguments": {"b": 1, "a": "é"}}`
	nopCall = `{"name": "nop", "arguments": {}}`
	// aSum is any value of the schema, in a pattern for describe. A tool's arguments may also be in the other order.
	aSum        = `\{\s*"b": ?[1-9],\s*"a": ?"[xé]"\s*\}`
	anyOrderSum = `(` + aSum + `|\{\s*"a": ?"[xé]",\s*"b": ?[1-9]\s*\})`
)

func calling(calls ...string) string {
	return "<tool_call>[" + strings.Join(calls, ", ") + "]</tool_call>"
}

// thinker is a chat template that opens the model's reasoning if the variable think is true.
const thinker = testkit.ChatML + `{% if think %}<think>{% endif %}`

func (a ask) seeded() ask {
	a.parameters = strings.Trim(`"seed": 1,`+a.parameters, ",")
	return a
}

func withTools(a ask) ask {
	a.both = cmp.Or(a.both, hello)
	a.native = strings.Trim(`"tools": [{"name": "sum", "parameters": `+strconv.Quote(sum)+`}, {"name": "nop"}],`+a.native, ",")
	a.openai = strings.Trim(`"tools": [{"type": "function", "function": {"name": "sum", "parameters": `+sum+`}},
		{"type": "function", "function": {"name": "nop"}}],`+a.openai, ",")
	return a
}

func withSchema(schema string, a ask) ask {
	a.both = cmp.Or(a.both, hello)
	a.nativeParameters = `"response_format": {"type": "json_schema", "schema": ` + strconv.Quote(schema) + "}"
	a.openai = `"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": ` + schema + "}}"
	return a
}

// describe puts an outcome on one line, such as `12+3 (why) text |stop`.
func (o outcome) describe() string {
	if o.Status != http.StatusOK {
		return fmt.Sprintf("%d %s: %s", o.Status, o.field, o.Error)
	}
	line := fmt.Sprintf("%d+%d", o.Prompt, o.Output)
	for _, s := range o.Answers {
		if s.Reasoning != "" {
			line += " (" + s.Reasoning + ")"
		}
		line += " " + s.Text + strings.Join(s.Calls, ";") + " |" + s.Finish
		if s.Pieces != nil {
			line += fmt.Sprintf(" %q %d", s.Pieces, s.Tops)
		}
	}
	return line + o.Error
}

func list(item string, count int) string { return "[" + strings.Repeat(item+",", count-1) + item + "]" }

// features has, for each request, the text that the model is steered to say, if that matters, and a pattern for the outcome's description.
var features = []struct {
	name string
	ask
	says, want string
}{
	{"text", ask{both: hello}, "Héllo 字", `21\+11 Héllo 字 \|stop`},
	{"text parts", ask{native: hello, openai: `"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]`},
		"a", `21\+2 a \|stop`},
	{"null content", ask{both: `"messages": [{"role": "system", "content": null}, {"role": "developer", "content": "a"}]`},
		"a", `32\+2 a \|stop`},
	{"a character cut by max_tokens", ask{native: `"messages": [{"role": "user"}]`, nativeParameters: `"max_tokens": 3`,
		openai: `"messages": [{"role": "user"}], "max_completion_tokens": 3`}, "a字", `19\+3 a�� \|length`},
	{"stop", ask{both: hello, nativeParameters: `"stop": ["END"]`, openai: `"stop": "END"`}, "EN ENDING", `21\+6 EN  \|stop`},
	{"a stop string's start is not eaten", ask{both: hello, parameters: `"stop": ["x", "END"]`}, "an EN", `21\+6 an EN \|stop`},
	{"min_tokens outlasts an end token and a stop", ask{both: hello, parameters: `"min_tokens": 4, "stop": ["b"], "logit_bias": {"122": 100}`},
		"ab", `21\+5 abzz \|stop`},
	{"ignore_eos", ask{both: hello, parameters: `"ignore_eos": true, "max_tokens": 5`}, "a", `21\+5 a \|length`},
	{"sampling", ask{both: `"prompt": "abc"`, parameters: `"temperature": 1.5, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "presence_penalty": 1,
		"frequency_penalty": -1, "repetition_penalty": 1.2, "max_tokens": 12, "ignore_eos": true`}, "", `3\+12 .* \|length`},
	{"zero is not absent", ask{both: `"prompt": "abc"`,
		parameters: `"temperature": 0, "n": 2, "max_tokens": 1, "logit_bias": {"97": 100, "98": 80}`}, "", `3\+2 a \|length a \|length`},
	{"n", ask{both: hello, parameters: `"n": 3, "stop": ["c"]`}, "abcd", `21\+9 ab \|stop ab \|stop ab \|stop`},
	{"token ids", ask{native: `"prompt_token_ids": [1, 2]`, openai: `"prompt": [1, 2]`}, "a", `2\+2 a \|stop`},
	{"lists of prompts", ask{native: `"prompts": [{"token_ids": [1]}, {"token_ids": [2, 3]}]`, openai: `"prompt": [[1], [2, 3]]`,
		parameters: `"n": 2, "max_tokens": 2, "logit_bias": {"97": 100}`}, "", `3\+8( aa \|length){4}`},
	{"logprobs", ask{both: hello, parameters: `"logprobs": true, "top_logprobs": 2, "stop": ["bc"]`},
		"abébc", `21\+6 abé \|stop \["a" "b" "\\xc3" "\\xa9"\] 8`},
	{"logprobs of a completion", ask{both: `"prompt": "a"`, nativeParameters: `"logprobs": true, "top_logprobs": 1`, openai: `"logprobs": 1`},
		"xy", `1\+3 xy \|stop \["x" "y"\] 2`},
	{"unknown fields", ask{both: hello + `, "user": "ann", "store": true, "kv_transfer_params": {"a": 1}`}, "a", `21\+2 a \|stop`},

	{"reasoning", ask{both: hello, parameters: `"stop": ["."]`}, "<think>\na.b\n</think>\n\nc.d", `21\+\d+ \(a\.b\) c \|stop`},
	{"template variables", ask{both: hello + `, "chat_template_kwargs": {"think": true}`}, "a</think>b", `27\+\d+ \(a\) b \|stop`},
	{"json_object", ask{both: hello, parameters: `"response_format": {"type": "json_object"}`},
		`{"a": [1]} and more`, `21\+10 \{"a": \[1\]\} \|stop`},
	{"json_schema", withSchema(sum, ask{}), "Sure!", `21\+\d+ ` + aSum + ` \|stop`},
	{"json_schema for a prompt", withSchema(`{"type": "boolean"}`, ask{both: `"prompt": "a"`, parameters: `"n": 2`}),
		"", `1\+\d+( (true|false) \|stop){2}`},
	{"json_schema after reasoning", withSchema(`{"const": 7}`, ask{}), "<think>{</think>no", `21\+\d+ \(\{\) 7 \|stop`},
	{"tools unused", withTools(ask{}), "Hi <tool", `\d+\+9 Hi <tool \|stop`},
	{"parallel calls", withTools(ask{}),
		"<think>a</think>So: " + calling(sumCall, nopCall), `\d+\+\d+ \(a\) So:sum\{"b": 1, "a": "é"\};nop\{\} \|tool_calls`},
	{"one call only", withTools(ask{both: hello + `, "parallel_tool_calls": false`}),
		calling(nopCall, sumCall), `\d+\+\d+ nop\{\} \|tool_calls`},
	{"a required call", withTools(ask{both: hello + `, "tool_choice": "required"`}),
		"<toNo.", `\d+\+\d+ ((nop\{\}|sum` + anyOrderSum + `);?)+ \|tool_calls`},
	{"a named call", withTools(ask{native: `"tool_choice": "required", "allowed_tools": ["sum"], "parallel_tool_calls": false`,
		openai: `"tool_choice": {"type": "function", "function": {"name": "sum"}}`}),
		calling(nopCall)[:30], `\d+\+\d+ sum` + anyOrderSum + ` \|tool_calls`},
	{"no call", withTools(ask{both: hello + `, "tool_choice": "none"`}), calling(nopCall), `\d{3}\+\d+ <tool_call[^>].* \|(stop|length)`},
	{"a continued message", ask{both: `"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "1,"}],
		"continue_final_message": true`}, " 2", `23\+3  2 \|stop`},
	{"nothing to continue", ask{both: hello + `, "continue_final_message": true`}, "", `400 continue_final_message: .*last message.*`},
	{"a call cut by max_tokens", withTools(ask{parameters: `"max_tokens": 45`}), calling(sumCall), `\d+\+45 sum\{"b" \|length`},
	{"a tool's result", withTools(ask{
		native: `"messages": [{"role": "assistant", "tool_calls": [{"id": "1", "name": "nop", "arguments": "{}"}]},
			{"role": "tool", "tool_call_id": "1", "content": "r"}]`,
		openai: `"messages": [{"role": "assistant", "content": null,
			"tool_calls": [{"id": "1", "type": "function", "function": {"name": "nop", "arguments": "{}"}}]},
			{"role": "tool", "tool_call_id": "1", "content": "r"}]`, both: `"model": "tiny"`}), "ok", `\d+\+3 ok \|stop`},

	{"too long", ask{both: `"prompt": "` + strings.Repeat("a", 1025) + `"`}, "",
		`400 prompt: .*prompt is too long.*1025 tokens.*maximum context length is 1024.*`},
	{"too long, among others", ask{native: `"prompts": [{"text": "a"}, {"token_ids": ` + list("1", 1025) + `}]`,
		openai: `"prompt": [[1], ` + list("1", 1025) + "]"}, "", `400 prompt: .*1025.*`},
	{"a suffix without tokens for it", ask{both: `"prompt": "a", "suffix": "b"`}, "", `400 : suffix needs .*fill-in-the-middle.*`},
	{"no prompt", ask{both: `"prompt": ""`}, "", `400 prompt: .*not be empty`},
	{"no messages", ask{both: `"messages": []`}, "", `400 messages: .*not be empty`},
	{"unknown model", ask{both: hello + `, "model": "gpt"`}, "", `404 model: .*"gpt" is not served here; use one of: tiny`},
	{"unknown role", ask{both: `"messages": [{"role": "king"}]`}, "", `400 messages\[0\]\.role: .*king.*`},
	{"unknown token", ask{both: hello, parameters: `"logit_bias": {"259": 1}`}, "", `400 logit_bias: .*0 to 258`},
	{"zero max_tokens", ask{both: hello, parameters: `"max_tokens": 0`}, "", `400 max_tokens: .*at least 1.*`},
	{"zero n", ask{both: hello, parameters: `"n": 0`}, "", `400 n: .*1 to 128.*`},
	{"too hot", ask{both: hello, parameters: `"temperature": 3`}, "", `400 temperature: .*0 to 2.*`},
	{"min_tokens above max_tokens", ask{both: hello, parameters: `"min_tokens": 3, "max_tokens": 2`}, "", `400 min_tokens: .*`},
	{"too many answers", ask{both: hello, parameters: `"n": 129`}, "", `400 n: .*1 to 128.*`},
	{"too many stops", ask{both: hello, parameters: `"stop": ` + list(`"a"`, 65)}, "", `400 stop: .*64.*`},
	{"too many messages", ask{both: `"messages": ` + list(`{"role": "user"}`, 8193)}, "", `400 messages: .*8192.*`},
	{"too many calls", ask{both: `"messages": [{"role": "assistant", "tool_calls": ` + list("{}", 8193) + "}]"}, "",
		`400 messages\S*: .*8192.*`},
	{"too deep a schema", withSchema(strings.Repeat(`{"items":`, 64)+"{}"+strings.Repeat("}", 64), ask{}),
		"", `400 response_format: .*64 levels`},
	{"too large a schema", withSchema(`{"enum": `+list("1", 140_000)+"}", ask{}), "", `400 response_format: .*262144`},
	{"an unsupported keyword", withSchema(`{"type": "array", "uniqueItems": true}`, ask{}), "", `400 response_format: .*"uniqueItems".*`},
	{"an unsupported keyword in a strict tool", ask{both: hello,
		native: `"tools": [{"name": "a", "strict": true, "parameters": "{\"not\": {}}"}]`,
		openai: `"tools": [{"function": {"name": "a", "strict": true, "parameters": {"not": {}}}}]`},
		"", `400 tools\[0\](\.function)?\.parameters: .*"not".*`},
	{"a choice without tools", ask{both: hello + `, "tool_choice": "required"`}, "", `400 tool_choice: .*no tools`},
	{"a variable of Baton's own", ask{both: hello + `, "chat_template_kwargs": {"messages": []}`}, "", `400 chat_template_kwargs: .*messages`},
}

func (o outcome) want(t *testing.T, pattern string) {
	t.Helper()
	if o.unnamedField {
		pattern = regexp.MustCompile(`^(\d+ )\w*:`).ReplaceAllString(pattern, "$1:")
	}
	if got := o.describe(); !regexp.MustCompile(`(?s)^` + pattern + `$`).MatchString(got) {
		t.Errorf("got  %s\nwant %s", got, pattern)
	}
}

func TestEveryFeatureOnEveryFront(t *testing.T) {
	p := newPair(t, llamacpp.Config{Model: testkit.Tiny{Template: thinker}.Write(t), Batch: 128})
	for _, feature := range features {
		t.Run(feature.name, func(t *testing.T) {
			var first *outcome
			var parsed outcome
			steer := func() {
				p.awaitIdle(p.decode)
				p.decode.set(hooks{})
				if feature.says != "" {
					p.decode.say(feature.says)
				}
			}
			onEveryFront(t, p.cluster, feature.seeded(), steer, func(t *testing.T, got outcome) {
				if got.parsedArguments {
					parsed = got
					return
				}
				got.want(t, feature.want)
				if got.Status == http.StatusOK && (got.record.GetAnsweredBy() != "tiny" || got.Model != "tiny") {
					t.Errorf("%s answered with the record %v", got.Model, got.record)
				}
				first = cmp.Or(first, &got)
				if !reflect.DeepEqual(got.Answers, first.Answers) || got.Prompt != first.Prompt || got.Output != first.Output {
					t.Errorf("got %s\nand on another front %s", testkit.Must(json.Marshal(got)), testkit.Must(json.Marshal(first)))
				}
			})
			if parsed.parsedArguments {
				// A call that is cut off has no arguments there.
				want := strings.Replace(strings.Join(strings.Fields(first.describe()), ""), `{"b"|length`, "{}|length", 1)
				testkit.WantText(t, strings.Join(strings.Fields(parsed.describe()), ""), want)
			}
		})
	}
}
