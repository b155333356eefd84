package chat

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/testkit"
)

// These differ from the arguments with which a worker checks a format itself.
const (
	editSchema = `{"type": "object", "required": ["path"], "$defs": {"Edit": {"type": "object", "properties": {
			"old": {"type": "string"}, "line": {"type": "integer"}, "all": {"type": "boolean"}}}},
		"properties": {"path": {"type": "string", "minLength": 1}, "code": {"type": "string"}, "empty": {"type": "string"},
			"word": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "mode": {"enum": ["true", "r w"]}, "limit": {"type": "number"},
			"edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}}, "tags": {"type": "array"}, "dry-run": {"type": "boolean"}}}`
	editArguments = `{"limit": 2.5, "code": "\n  if a < b && c > \"d\" {\n\tprint('字\\n')\n}</div>\n", "empty": "", "word": "nullable", ` +
		`"mode": "true", "edits": [{"line": 3, "old": "[1, {2}]"}, {"all": true}], "tags": [], "dry-run": false, "path": "<a b>.txt"}`
)

// splitIn feeds a text to a Splitter in chunks of size characters, and joins neighbouring parts of the same kind.
func splitIn(format *batonv1.AnswerForm, text string, size int) (joined []formats.Part) {
	s := formats.NewSplitter(format)
	var parts []formats.Part
	for chunk := range slices.Chunk([]rune(text), size) {
		parts = append(parts, s.Add(string(chunk), false)...)
	}
	for _, part := range append(parts, s.Add("", true)...) {
		if last := len(joined) - 1; last >= 0 && joined[last].Kind == part.Kind {
			joined[last].Text += part.Text
		} else {
			joined = append(joined, part)
		}
	}
	return joined
}

// checkOwnCalls has a template render single and parallel calls, and checks them against the format that a request gets.
func checkOwnCalls(r *renderer, endTokens []string) error {
	p := &prober{template: r.template, reasoning: r.reasoning, endTokens: endTokens}
	replies := []*batonv1.ChatMessage{probeCalls(editArguments)}
	if strings.Contains(p.generated(probeCalls("{}", "{}")), secondTool) {
		replies = append(replies, probeCalls(editArguments, "{}"), probeCalls(`{"path": "1"}`, `{"n": 1}`))
	}
	tools := []*batonv1.Tool{{Name: firstTool, Parameters: editSchema}, {Name: secondTool, Parameters: `{"properties": {"n": {}}}`}}
	for _, choice := range []string{formats.Auto, formats.Required} {
		request := &batonv1.ChatRequest{Messages: history{userMessage("Q")}, Tools: tools, ToolChoice: choice}
		if r.callFormatFor(request, formats.Version) == genericCalls {
			return errors.New("a request gets the generic format")
		}
		prompt, err := r.prompt(request, renderOptions{version: formats.Version})
		if err != nil {
			return err
		}
		grammar := testkit.Must(formats.Grammar(prompt.format, nil))
		for _, reply := range replies {
			text := trimTrailingSpace(p.generated(reply))
			if reasoning := prompt.format.GetReasoning(); reasoning.GetBegun() {
				text = reasoning.GetClose() + text
			}
			if !grammar.Matcher().Fits(text) {
				return fmt.Errorf("with %s, the grammar forbids %q", choice, text)
			}
			for _, size := range []int{1, 2, 5, 11, len(text)} {
				if parts := splitIn(prompt.format, text, size); !sameCalls(parts, reply.GetToolCalls()) {
					return fmt.Errorf("%q in pieces of %d gives %v", text, size, parts)
				}
			}
		}
	}
	return nil
}

const eachArgument = `{% for c in m.tool_calls %}<call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}`

const taggedCalls = eachArgument + `<p {{ k }}>{{ v if v is string else v | tojson }}</p>{% endfor %}</call>{% endfor %}`

func TestFormatsOtherThanPlainJSONAreDetected(t *testing.T) {
	for name, calls := range map[string]string{
		"tags": taggedCalls,
		"typed tags": eachArgument + `<p {{ k }} text="{{ "yes" if v is string else "no" }}">{{ v if v is string else v | tojson }}</p>` +
			`{% endfor %}</call>{% endfor %}`,
		"ids": `{% for c in m.tool_calls %}<call>{{ c.id }}/{{ c.function.name }}:{{ loop.index }} {{ c.function.arguments | tojson }}` +
			`{% endfor %}`,
		"a header": `{% for c in m.tool_calls %}for {{ c.function.name }}<call>{{ c.function | tojson }}{% endfor %}`,
	} {
		r := testkit.Must(newRenderer(specials{}, withCalls(calls)))
		if err := checkOwnCalls(r, []string{"<|im_end|>"}); err != nil {
			t.Errorf("%s: %v", name, err)
		}
		// A gateway of the last release cannot parse these.
		if r.callFormatFor(&batonv1.ChatRequest{Tools: probeTools}, 1) != genericCalls {
			t.Errorf("%s is used at version 1", name)
		}
	}
}

func TestAFormatThatLosesArgumentsIsNotUsed(t *testing.T) {
	for _, value := range []string{`v | trim`, `v | replace("<", "&lt;")`} {
		calls := strings.Replace(taggedCalls, "{{ v if", "{{ ("+value+") if", 1)
		if r := testkit.Must(newRenderer(specials{}, withCalls(calls))); r.calls != nil {
			t.Errorf("%s: got %v", value, r.calls)
		}
	}
}

func TestATemplateThatWritesOnlyCallsIsShownTheTools(t *testing.T) {
	source := strings.Replace(withCalls(strings.ReplaceAll(taggedCalls, "<call>", "<|user|>")), "{{ tools | tojson if tools }}", "", 1)
	got, format := render(t, source, toolChat)
	testkit.WantText(t, got, `"name": "add"`, "form:\n<|user|>function_name<p argument_name>value</p></call><|im_end|>")
	if format.GetCalls().GetTags() == nil {
		t.Errorf("got %v", format)
	}
}

func TestMarkersAroundContentAreDetected(t *testing.T) {
	const source = `{% for m in messages %}<|im_start|>{{ m.role }}:<|say|>{{ m.content }}<|said|><|im_end|>{% endfor %}` +
		`{{ "<|im_start|>assistant:" if add_generation_prompt }}`
	_, format := render(t, source, `{"messages": [{"role": "user", "content": "Q"}]}`)
	if !proto.Equal(format, &batonv1.AnswerForm{Markers: []string{"<|said|>", "<|say|>"}}) {
		t.Errorf("got %v", format)
	}
}
