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
	tools = []*batonv1.Tool{
		{Name: "get", Parameters: `{"properties": {"k": {"type": "string"}}, "required": ["k"]}`},
		{Name: "get_all"},
	}
	callFormats = []*batonv1.CallForm{
		{
			Trigger: "<call>", Open: `{"name": "`, Middle: `", "arguments": `, Between: `}</call><call>{"name": "`, Close: "}</call>",
			AfterText: true, Tools: tools,
		},
		{Trigger: "[CALL]", Middle: "[ARGS]", Between: "[CALL]", AfterText: true, Tools: tools},
		{Trigger: `{"name": "`, Middle: `", "parameters": `, Close: "}", Tools: tools},
	}
	thinking = &batonv1.ReasoningForm{Open: "<think>", Close: "</think>"}
)

// split feeds a text to a Splitter in chunks of size characters, and joins neighbouring parts of the same kind.
func split(format *batonv1.AnswerForm, text string, size int) (joined []Part) {
	s := NewSplitter(format)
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
	format *batonv1.AnswerForm
	text   string
	want   []Part
}{
	{nil, " <think>a ", []Part{{Content, " <think>a "}}},
	{
		&batonv1.AnswerForm{Reasoning: thinking},
		"\n<think>\nwhy\n</think>\n\nso <think> ",
		[]Part{{Reasoning, "why"}, {Content, "so <think> "}},
	},
	{&batonv1.AnswerForm{Reasoning: thinking}, " <thin", []Part{{Content, " <thin"}}},
	{
		&batonv1.AnswerForm{Reasoning: &batonv1.ReasoningForm{Open: "<think>", Close: "</think>", Begun: true}},
		"cut </thi",
		[]Part{{Reasoning, "cut </thi"}},
	},
	{
		&batonv1.AnswerForm{Reasoning: thinking, Calls: callFormats[0]},
		`<think><call></think>Let me <c. <call>{"name": "get", "arguments": {"k": "}\"</call>"}}</call>` +
			`<call>{"name": "get_all", "arguments": {}}</call>`,
		[]Part{
			{Reasoning, "<call>"}, {Content, "Let me <c."},
			{Call, "get"}, {Arguments, `{"k": "}\"</call>"}`}, {Call, "get_all"}, {Arguments, "{}"},
		},
	},
	{&batonv1.AnswerForm{Calls: callFormats[1]}, `[CALL]get[ARGS]{"k": "é`, []Part{{Call, "get"}, {Arguments, `{"k": "é`}}},
	{&batonv1.AnswerForm{Calls: callFormats[2]}, `{"name": "get_all", "parameters": {}}`, []Part{{Call, "get_all"}, {Arguments, "{}"}}},
	{&batonv1.AnswerForm{Calls: callFormats[2]}, `Say {"name": "Ann"}`, []Part{{Content, `Say {"name": "Ann"}`}}},
}

func TestExamples(t *testing.T) {
	for _, e := range examples {
		for _, size := range []int{1, 3, 1000} {
			if got := split(e.format, e.text, size); !reflect.DeepEqual(got, e.want) {
				t.Errorf("%q in pieces of %d: got %v", e.text, size, got)
			}
		}
		if g := testkit.Must(Grammar(e.format, nil)); g != nil && !g.Matcher().Allows([]byte(e.text)) {
			t.Errorf("the grammar forbids %q", e.text)
		}
	}
}

func TestWhateverTheGrammarAllowsSplitsIntoValidCalls(t *testing.T) {
	calls := 0
	testkit.Property(t, func(t *rapid.T) {
		format := &batonv1.AnswerForm{Calls: proto.CloneOf(rapid.SampledFrom(callFormats).Draw(t, "form"))}
		format.Calls.Required = true
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		text, whole := testkit.RandomText(testkit.Must(Grammar(format, nil)), random, `{}\<[`, 1000)
		if !whole {
			return
		}
		parts := split(format, text, rapid.IntRange(1, 9).Draw(t, "size"))
		if len(parts) == 0 || len(parts)%2 != 0 || len(parts)/2 < strings.Count(text, "get_all") {
			t.Fatalf("%q gave %v", text, parts)
		}
		for ; len(parts) > 0; parts = parts[2:] {
			var arguments struct{ K *string }
			calls++
			err := json.Unmarshal([]byte(parts[1].Text), &arguments)
			wantName := "get"
			if arguments.K == nil {
				wantName = "get_all"
			}
			if err != nil || parts[0] != (Part{Call, wantName}) {
				t.Fatalf("%q gave %v", text, parts)
			}
		}
	})
	if calls < 1000 {
		t.Errorf("only %d calls were checked", calls)
	}
}

func TestTheGrammarEnforcesToolChoiceAndResponseFormat(t *testing.T) {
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
		calls := proto.CloneOf(callFormats[1])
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
		format := examples[int(example)%len(examples)].format
		parts := split(format, text, 1+int(size))
		if whole := split(format, text, len(text)); !reflect.DeepEqual(parts, whole) {
			t.Fatalf("in pieces %v, and whole %v", parts, whole)
		}
		for i, part := range parts {
			if !utf8.ValidString(part.Text) || part.Kind == Arguments && (i == 0 || parts[i-1].Kind != Call) {
				t.Fatalf("got %v", parts)
			}
		}
	})
}
