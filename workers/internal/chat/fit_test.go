package chat

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/testkit"
)

// awkwardHistories are in the letters of probeHistory.
var awkwardHistories = []string{"ssu", "suasu", "uu", "suctu", "au", "sau", "sult", "suCtpttauCt", "s", "ut", "ucu", "uxtu", "ueu", "uaa"}

func randomLetters(random *rand.Rand) (letters string) {
	turns := []string{"s", "u", "u", "u", "a", "a", "e", "E", "ct", "Ct", "ptt", "lt", "xt", "pt", "c", "t"}
	for range 1 + random.IntN(7) {
		letters += turns[random.IntN(len(turns))]
	}
	return letters
}

// checkHistory renders a history with and without tools, and fails if the prompt lacks any of its texts.
func checkHistory(r *renderer, letters string) error {
	for _, tools := range [][]*batonv1.Tool{nil, probeTools} {
		h, texts := probeHistory(letters)
		prompt, err := r.prompt(&batonv1.ChatRequest{Messages: h, Tools: tools}, renderOptions{version: formats.Version})
		if err != nil {
			return fmt.Errorf("%s with %d tools: %w", letters, len(tools), err)
		}
		text := strings.Join(prompt.parts, "")
		missing := slices.DeleteFunc(texts, func(want string) bool { return strings.Contains(text, want) })
		if len(missing) > 0 || prompt.warnings != nil {
			return fmt.Errorf("%s with %d tools: %s are missing; %s", letters, len(tools), missing, prompt.warnings)
		}
	}
	return nil
}

// picky has every restriction that some real template has.
const picky = `{{ tools | tojson if tools }}{% set ns = namespace(next="user", open=false) %}{% for m in messages %}
	{%- if m.role == "system" %}{{ m.content if loop.first }}
	{%- elif m.role == "tool" %}{{ raise_exception("stray") if not ns.open or m.tool_call_id | length != 9 }}
		{%- set ns.open = false %}({{ m.content }})
	{%- elif ns.open or ns.next != m.role %}{{ raise_exception("roles must alternate") }}
	{%- elif m.tool_calls %}{% set ns.open = true %}{% set f = m.tool_calls[0].function %}
		{{- raise_exception("no object") if f.arguments is string }}<call>{{ f.name }} {{ f.arguments | tojson }}<|im_end|>
	{%- else %}{{ m.content or raise_exception("empty") }}<|im_end|>{% set ns.next = "assistant" if m.role == "user" else "user" %}
	{%- endif %}{% endfor %}{{ raise_exception("no turn to take") if add_generation_prompt and (ns.open or ns.next == "user") }}`

func TestEveryHistoryFitsAPickyTemplate(t *testing.T) {
	r := testkit.Must(newRenderer(specials{}, picky))
	if r.calls == nil {
		t.Fatal("the template's calls were not detected")
	}
	random := rand.New(rand.NewPCG(1, 1))
	histories := slices.Clone(awkwardHistories)
	for range 500 {
		histories = append(histories, randomLetters(random))
	}
	for _, letters := range histories {
		testkit.Check(t, checkHistory(r, letters))
	}
}

func TestAHistoryThatFitsIsLeftAlone(t *testing.T) {
	source := withCalls(`{{ m.tool_calls | map(attribute="function") | list | tojson }}`)
	if r := testkit.Must(newRenderer(specials{}, source)); r.fitter != nil {
		t.Errorf("it needs the repairs %v", r.fitter)
	}
}

func TestALaterSystemMessageLeavesThePrefixAsItWas(t *testing.T) {
	const turns = `{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}`
	got, _ := render(t, picky, `{"messages": [`+turns+`, {"role": "developer", "content": "T"}, {"role": "user", "content": "R"}]}`)
	if want := "SQ<|im_end|>A<|im_end|>T\n\nR<|im_end|>"; got != want {
		t.Errorf("got %q", got)
	}
}

func TestAMessageThatIsLeftOutGivesAWarning(t *testing.T) {
	r := testkit.Must(newRenderer(specials{}, `{% for m in messages[-9:] %}{{ m.content }}{% endfor %}`))
	h, _ := probeHistory("uauauauauau")
	prompt := testkit.Must(r.prompt(&batonv1.ChatRequest{Messages: h}, renderOptions{version: formats.Version}))
	testkit.WantText(t, strings.Join(prompt.warnings, ""), "leaves messages[0] out")
}

func TestTheFinalMessageCanBeContinued(t *testing.T) {
	const request = `{"continue_final_message": true, "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "1, "}]}`
	for _, source := range []string{picky, `{% for m in messages %}{{ m.content | trim }}<|im_end|>{% endfor %}<think>`} {
		if got, format := render(t, source, request); got != "Q<|im_end|>1, " || format.GetReasoning() != nil {
			t.Errorf("got %v after %q", format, got)
		}
	}
}

func TestAContinuedMessageIsReasoningIfTheTemplateOpensThat(t *testing.T) {
	const source = `{% for m in messages %}{{ "<think>\n" if m.role == "assistant" }}{{ m.content }}<|im_end|>{% endfor %}`
	_, format := render(t, source, `{"continue_final_message": true, "messages": [{"role": "assistant", "content": "So "}]}`)
	if !format.GetReasoning().GetBegun() {
		t.Errorf("got %v", format)
	}
}

func TestTheReasoningEffortSetsTheTemplatesSwitch(t *testing.T) {
	const source = `{{ raise_exception("unknown") if reasoning_effort == "minimal" }}{{ "on" if thinking else "off" }}`
	for fields, want := range map[string]string{
		`"reasoning_effort": "high"`: "on", `"reasoning_effort": "none"`: "off", `"reasoning_effort": "minimal"`: "on", `"model": ""`: "off",
		`"reasoning_effort": "high", "chat_template_kwargs": {"thinking": false}`: "off",
	} {
		if got, _ := render(t, source, `{"messages": [{"role": "user"}], `+fields+"}"); got != want {
			t.Errorf("%s: got %q", fields, got)
		}
	}
}
