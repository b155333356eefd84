package formats

import (
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

var (
	tools = []*batonv1.Tool{{Name: "get", Parameters: `{"properties": {"k": {"type": "string"}}, "required": ["k"]}`}, {Name: "get_all"}}
	forms = []*batonv1.CallForm{
		{Trigger: "<call>", Open: `{"name": "`, Middle: `", "arguments": `, Between: `}</call><call>{"name": "`, Close: "}</call>", AfterText: true, Tools: tools},
		{Trigger: "[CALL]", Middle: "[ARGS]", Between: "[CALL]", AfterText: true, Tools: tools},
		{Trigger: `{"name": "`, Middle: `", "parameters": `, Close: "}", Tools: tools},
	}
	thinking = &batonv1.ReasoningForm{Open: "<think>", Close: "</think>"}
)

// split joins the parts of a text that comes in pieces of so many characters.
func split(form *batonv1.AnswerForm, text string, size int) (joined []Part) {
	s := NewSplitter(form)
	for rest := []rune(text); len(rest) > 0; rest = rest[min(size, len(rest)):] {
		for _, part := range s.Add(string(rest[:min(size, len(rest))]), size >= len(rest)) {
			if last := len(joined) - 1; last >= 0 && joined[last].Kind == part.Kind {
				joined[last].Text += part.Text
			} else {
				joined = append(joined, part)
			}
		}
	}
	return joined
}

var examples = []struct {
	form *batonv1.AnswerForm
	text string
	want []Part
}{
	{nil, " <think>a ", []Part{{Content, " <think>a "}}},
	{&batonv1.AnswerForm{Reasoning: thinking}, "\n<think>\nwhy\n</think>\n\nso <think> ", []Part{{Reasoning, "why"}, {Content, "so <think> "}}},
	{&batonv1.AnswerForm{Reasoning: thinking}, " <thin", []Part{{Content, " <thin"}}},
	{&batonv1.AnswerForm{Reasoning: &batonv1.ReasoningForm{Open: "<think>", Close: "</think>", Begun: true}}, "cut </thi", []Part{{Reasoning, "cut </thi"}}},
	{
		&batonv1.AnswerForm{Reasoning: thinking, Calls: forms[0]},
		`<think><call></think>Let me <c. <call>{"name": "get", "arguments": {"k": "}\"</call>"}}</call><call>{"name": "get_all", "arguments": {}}</call>`,
		[]Part{{Reasoning, "<call>"}, {Content, "Let me <c."}, {Call, "get"}, {Arguments, `{"k": "}\"</call>"}`}, {Call, "get_all"}, {Arguments, "{}"}},
	},
	{&batonv1.AnswerForm{Calls: forms[1]}, `[CALL]get[ARGS]{"k": "é`, []Part{{Call, "get"}, {Arguments, `{"k": "é`}}},
	{&batonv1.AnswerForm{Calls: forms[2]}, `{"name": "get_all", "parameters": {}}`, []Part{{Call, "get_all"}, {Arguments, "{}"}}},
	{&batonv1.AnswerForm{Calls: forms[2]}, `Say {"name": "Ann"}`, []Part{{Content, `Say {"name": "Ann"}`}}},
}

func TestExamples(t *testing.T) {
	for _, e := range examples {
		for _, size := range []int{1, 3, 1000} {
			if got := split(e.form, e.text, size); !reflect.DeepEqual(got, e.want) {
				t.Errorf("%q in pieces of %d: got %v", e.text, size, got)
			}
		}
		if g := testkit.Must(Grammar(e.form, nil)); g != nil && !g.Matcher().Allows([]byte(e.text)) {
			t.Errorf("the grammar forbids %q", e.text)
		}
	}
}

func TestWhateverTheGrammarAllowsSplitsIntoValidCalls(t *testing.T) {
	calls := 0
	testkit.Property(t, func(t *rapid.T) {
		form := &batonv1.AnswerForm{Calls: proto.CloneOf(rapid.SampledFrom(forms).Draw(t, "form"))}
		form.Calls.Required = true
		text, whole := testkit.Scribble(testkit.Must(Grammar(form, nil)), rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)), `{}\<[`, 1000)
		if !whole {
			return
		}
		parts := split(form, text, rapid.IntRange(1, 9).Draw(t, "size"))
		if len(parts) == 0 || len(parts)%2 != 0 || len(parts)/2 < strings.Count(text, "get_all") {
			t.Fatalf("%q gave %v", text, parts)
		}
		for ; len(parts) > 0; parts = parts[2:] {
			var arguments struct{ K *string }
			calls++
			if json.Unmarshal([]byte(parts[1].Text), &arguments) != nil || parts[0] != (Part{Call, map[bool]string{true: "get_all", false: "get"}[arguments.K == nil]}) {
				t.Fatalf("%q gave %v", text, parts)
			}
		}
	})
	if calls < 1000 {
		t.Errorf("only %d calls were checked", calls)
	}
}

func TestTheGrammarHoldsToTheChoice(t *testing.T) {
	const call = `[CALL]get_all[ARGS]{}`
	object := &batonv1.ResponseFormat{Type: JSONObject}
	for _, c := range []struct {
		required, single bool
		format           *batonv1.ResponseFormat
		allowed, refused []string
	}{
		{allowed: []string{"", "hi", "hi" + call + call}, refused: []string{"hi[CALL]", "[CALL]put[ARGS]{}", "[CALL]get[ARGS]{}", call + "hi"}},
		{required: true, allowed: []string{call, "<think>a</think>\n" + call}, refused: []string{"", "hi" + call, "<think>" + call}},
		{single: true, allowed: []string{call}, refused: []string{call + call}},
		{format: object, allowed: []string{call, "{}", "<think>a</think>{}"}, refused: []string{"hi", "[]"}},
	} {
		calls := proto.CloneOf(forms[1])
		calls.Required = c.required
		if c.single {
			calls.Between = ""
		}
		g := testkit.Must(Grammar(&batonv1.AnswerForm{Reasoning: thinking, Calls: calls}, c.format))
		for i, text := range append(c.allowed, c.refused...) {
			if g.Matcher().Fits(text) != (i < len(c.allowed)) {
				t.Errorf("%+v is wrong about %q", c, text)
			}
		}
	}
}

func FuzzToolCalls(f *testing.F) {
	for i, e := range examples {
		f.Add(e.text, uint8(i), uint8(2))
	}
	f.Fuzz(func(t *testing.T, text string, example, size uint8) {
		form := examples[int(example)%len(examples)].form
		parts := split(form, text, 1+int(size))
		if whole := split(form, text, len(text)); !reflect.DeepEqual(parts, whole) {
			t.Fatalf("in pieces %v, and whole %v", parts, whole)
		}
		for i, part := range parts {
			if !utf8.ValidString(part.Text) || part.Kind == Arguments && (i == 0 || parts[i-1].Kind != Call) {
				t.Fatalf("got %v", parts)
			}
		}
	})
}
