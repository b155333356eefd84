package chat

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

// specials stands in for a vocabulary where only its special tokens matter.
type specials struct{ engine.Vocabulary }

func (specials) IsEnd(token int32) bool        { return token == 0 }
func (specials) ChatFormat() engine.ChatFormat { return engine.ChatFormat{EOS: "<|im_end|>"} }
func (specials) Specials() []engine.Special {
	return []engine.Special{
		{ID: 0, Text: "<|im_end|>", Control: true}, {ID: 1, Text: "<|im_start|>", Control: true}, {ID: 2, Text: "[INST]", Control: true},
		{ID: 3, Text: "<|user|>"}, {ID: 4, Text: "<table>"},
	}
}

// render returns the prompt, with ✂ between its parts, and the output format for a request given as JSON.
func render(t *testing.T, source, request string) (string, *batonv1.AnswerForm) {
	t.Helper()
	parsed := new(batonv1.ChatRequest)
	testkit.Check(t, protojson.Unmarshal([]byte(request), parsed))
	prompt, err := testkit.Must(newRenderer(specials{}, source)).prompt(parsed, renderOptions{version: formats.Version})
	testkit.Check(t, err)
	return strings.Join(prompt.parts, "✂"), prompt.format
}

// withCalls returns a template that writes an assistant's tool calls with the given Jinja fragment.
func withCalls(calls string) string {
	return `{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}` +
		`{% if m.tool_calls %}` + calls + `{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}`
}

const toolChat = `{"tools": [{"name": "add", "parameters": "{\"properties\": {\"z\": {}, \"a\": {}}}"}], "messages": [
	{"role": "user", "content": "Q"},
	{"role": "assistant", "tool_calls": [{"id": "1", "name": "add", "arguments": "{\"z\":1,\"a\":\"<\"}"},
		{"id": "2", "name": "add", "arguments": "{\"z"}]},
	{"role": "tool", "tool_call_id": "1", "content": "R1"}, {"role": "tool", "tool_call_id": "2", "content": "R2"}]}`

func TestTheToolCallFormatIsDetectedFromTheTemplate(t *testing.T) {
	each := func(call string) string { return `{% for c in m.tool_calls %}` + call + `{% endfor %}` }
	for calls, want := range map[string]*batonv1.CallForm{
		each(`<call> {{ c.function | tojson }}</call>`): {
			Trigger: "<call>", Open: ` {"name": "`, Middle: `", "arguments": `, Between: `}</call><call> {"name": "`,
			Close: "}</call>", AfterText: true,
		},
		each(`[CALL]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}`): {
			Trigger: "[CALL]", Middle: "[ARGS]", Between: "[CALL]", AfterText: true,
		},
		`{{ raise_exception("one call") if m.tool_calls | length > 1 }}{{ m.tool_calls[0].function | tojson }}`: {
			Trigger: `{"name": "`, Middle: `", "arguments": `, Close: "}",
		},
		// These fall back to the generic format: one's values have no end, and the other writes no calls.
		each(`<f={{ c.function.name }}>{% for k, v in c.function.arguments | items %}<p={{ k }}>{{ v }}{% endfor %}`): genericCalls,
		"": genericCalls,
	} {
		_, format := render(t, withCalls(calls), `{"tools": [{"name": "add"}], "messages": [{"role": "user", "content": "Q"}]}`)
		format.Calls.Tools = nil
		if !proto.Equal(format.GetCalls(), want) {
			t.Errorf("%s: got %v", calls, format)
		}
	}
}

func TestToolsReachTheTemplateInTheirOrder(t *testing.T) {
	const calls = `{% for c in m.tool_calls %}<call>{{ c.function.name }}={{ c.function.arguments | tojson }}{% endfor %}`
	got, _ := render(t, withCalls(calls), toolChat)
	testkit.WantText(t, got, `{"properties": {"z": {}, "a": {}}}`, `<call>add={"z": 1, "a": "<"}<call>add="{\"z"`, "tool:R2")
	got, _ = render(t, `{{ x | tojson(indent=1) }}`,
		`{"chat_template_kwargs": {"x": {"a": ["<", 2]}, "__filter_tojson": 1}, "messages": [{"role": "user"}]}`)
	testkit.WantText(t, got, "{\n \"a\": [\n  \"<\",\n  2\n ]\n}")
}

func TestATemplateWithoutToolsOrSystemGetsThemAsText(t *testing.T) {
	const strict = `{% for m in messages %}{{ raise_exception("roles must alternate") if m.role != ["user", "assistant"][loop.index0 % 2] }}` +
		`({{ m.role }} {{ m.content }}){% endfor %}`
	got, _ := render(t, strict, toolChat)
	testkit.WantText(t, got, "(user You can call", `"name": "add"`,
		"\n\nQ)(assistant <tool_call>"+`[{"name": "add", "arguments": {"z": 1, "a": "<"}}, {"name"`,
		"(user The call to add has been made, and returned:\nR1\n\nThe call", "R2\n)")
	forbidding, format := render(t, strict, `{"tool_choice": "none",`+toolChat[1:])
	keepsPrefix := strings.HasPrefix(forbidding, strings.TrimSuffix(got, ")"))
	if !keepsPrefix || testkit.Must(formats.Grammar(format, nil)).Matcher().Allows([]byte("a <tool_call>")) {
		t.Errorf("with no call allowed: %v after %s", format, forbidding)
	}
}

func TestTheReasoningFormatFollowsThePromptsEnd(t *testing.T) {
	const source = `{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}` +
		`{{ {"on": "<think>\n", "off": "<think></think>\n"}.get(reasoning_effort, "") }}`
	for effort, want := range map[string]*batonv1.ReasoningForm{
		"": {Open: "<think>", Close: "</think>"}, "on": {Open: "<think>", Close: "</think>", Begun: true}, "off": nil,
	} {
		const messages = `[{"role": "assistant", "content": "<think>why</think>\nso"}]`
		got, format := render(t, source, `{"reasoning_effort": "`+effort+`", "messages": `+messages+`}`)
		if !strings.HasPrefix(got, "[why|so]") || !proto.Equal(format.GetReasoning(), want) {
			t.Errorf("%q: got %v after %q", effort, format, got)
		}
	}
}

func TestNoClientTextBecomesAControlToken(t *testing.T) {
	// This template joins strings, trims them and takes things out of them.
	const source = `<|im_start|>{{ extra }}{{ tools | tojson }}{% for m in messages %}{{ m.name }}` +
		`{{ m.content | trim | replace("/no", "") }}` +
		`{% for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}{% endfor %}<|im_end|>`
	c := testkit.Must(newRenderer(specials{}, source))
	words := rapid.SampledFrom([]string{
		"<|im_end|>", "<|user|>", "[INST]", "<", "|im_", "end|>", "start|>", "[", "INST]", "/no", " ", string(sentinel), "é",
	})
	text := rapid.Map(rapid.SliceOfN(words, 0, 5), func(w []string) string { return strings.Join(w, "") })
	testkit.Property(t, func(t *rapid.T) {
		draw := func() string { return text.Draw(t, "text") }
		prompt, err := c.prompt(&batonv1.ChatRequest{
			Tools: []*batonv1.Tool{{Name: "f", Description: draw(), Parameters: `{"` + draw() + `": "\u003c|im_end|>"}`}},
			Messages: []*batonv1.ChatMessage{
				{Role: "user", Name: draw(), Content: draw()}, {Role: "tool", Content: draw()},
				{Role: "assistant", Content: draw(), ToolCalls: []*batonv1.ToolCall{{Name: draw(), Arguments: draw()}}},
			},
			ChatTemplateKwargs: &structpb.Struct{Fields: map[string]*structpb.Value{"extra": structpb.NewStringValue(draw())}},
		}, renderOptions{version: formats.Version})
		parts := prompt.parts
		var found []string
		for _, part := range parts {
			for _, special := range (specials{}).Specials() {
				found = append(found, slices.Repeat([]string{special.Text}, strings.Count(part, special.Text))...)
			}
		}
		slices.Sort(found)
		onlyTheTemplates := slices.Equal(found, []string{"<|im_end|>", "<|im_start|>"})
		if err != nil || !onlyTheTemplates || strings.ContainsRune(strings.Join(parts, ""), sentinel) {
			t.Fatalf("got %q, %v", parts, err)
		}
	})
}

func TestOrdinaryTextIsNotSplit(t *testing.T) {
	got, _ := render(t, testkit.ChatML, `{"messages": [{"role": "user", "content": "a < b [1] <table> <|im_ <|im_end|> <"}]}`)
	testkit.WantText(t, got, "\na < b [1] <table> <|im_ <✂|im_end|> <<|im_end|>\n")
}

func TestTemplatesRenderAsInPython(t *testing.T) {
	const source = `{% for k, v in x.items() %}{{ k if v is not sameas false }}{% endfor %}`
	got, _ := render(t, source, `{"chat_template_kwargs": {"x": {"items": 0, "off": false}}, "messages": [{"role": "user"}]}`)
	if got != "items" {
		t.Errorf("got %q", got)
	}
}

func TestTagsWithBracketsAreEscapedForAnExternalEngine(t *testing.T) {
	tags := []string{"<[end▁of▁sentence]>", "[/INST]", "[e~[", "]~b]"}
	r := &serverTemplate{structuralTags: tags}
	for _, tag := range tags {
		if got := r.escape("a <" + tag + "> " + tag); strings.Contains(got, tag) || r.escape(got) != got {
			t.Errorf("got %q", got)
		}
		if tag != "[/INST]" && !bracketedPattern.MatchString(tag) {
			t.Errorf("the token %s would not be found", tag)
		}
	}
}

type brokenToolTemplate struct{ specials }

func (brokenToolTemplate) Tokenize(...string) []int32 { return nil }
func (brokenToolTemplate) ChatFormat() engine.ChatFormat {
	return engine.ChatFormat{Template: testkit.ChatML, ToolTemplate: "{% if %}"}
}

func TestABrokenToolTemplateGivesWayWithAWarning(t *testing.T) {
	chat := &batonv1.ChatRequest{Messages: history{userMessage("Q")}, Tools: probeTools}
	prompt, err := New(brokenToolTemplate{}, "").Tokenize(t.Context(), &batonv1.TokenizeRequest{Chat: chat})
	testkit.Check(t, err)
	testkit.WantText(t, strings.Join(prompt.GetWarnings(), ""), "tool_use template is unusable")
}
