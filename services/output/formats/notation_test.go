package formats

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/testkit"
)

const manyTypes = `{"type": "object", "required": ["s"], "additionalProperties": false, "properties": {
	"s": {"type": "string", "maxLength": 12}, "e": {"enum": ["1", "a<b"]}, "i": {"type": "integer", "minimum": 0},
	"u": {"type": ["string", "null"]}, "a:b": {"type": "boolean"}, "l": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
	"m": {"type": ["string", "array"], "items": {"type": "string"}},
	"r": {"type": "object", "properties": {}, "additionalProperties": {"type": "string"}},
	"o": {"type": "object", "additionalProperties": {"type": "number"}}}}`

// Their markers are short, so that random text runs into them.
var (
	tagged = &batonv1.CallForm{Trigger: "<c>", Between: "<e><c>", Close: "<e>", AfterText: true, Tags: &batonv1.ArgumentTags{
		First: "<k>", Next: "<k>", StringOpen: ">", OtherOpens: []string{">"}, Close: "</>",
	}}
	typedTags = &batonv1.CallForm{Trigger: "<c>", Between: "<e>" + AnyWord + "<c>", Close: "<e>", AfterText: true, Tags: &batonv1.ArgumentTags{
		First: " (<k>", Empty: " (", Next: ",<k>", StringOpen: "=s>", OtherOpens: []string{"=n>", "=o>"}, Close: "</>",
	}}
	nestedTags = &batonv1.CallForm{Trigger: "<c>", Between: "~</c><c>", Close: "~</c>", AfterText: true, Tags: &batonv1.ArgumentTags{
		First: "~<", Next: "~<", StringOpen: ">", OtherOpens: []string{">"}, Close: "~</" + AnyWord + ">", ItemKey: "item",
	}}
	quoted = &batonv1.CallForm{Trigger: "<c>", Between: "<c>", AfterText: true, StringQuote: "<>"}
)

func withTool(calls *batonv1.CallForm, parameters string) *batonv1.AnswerForm {
	calls = proto.CloneOf(calls)
	calls.Tools = []*batonv1.Tool{{Name: "f", Parameters: parameters, Strict: true}}
	calls.Required = true
	return &batonv1.AnswerForm{Calls: calls}
}

func TestWhateverANotationAllowsIsValidJSONForTheTool(t *testing.T) {
	compiler := jsonschema.NewCompiler()
	testkit.Check(t, compiler.AddResource("memory:schema", testkit.Must(jsonschema.UnmarshalJSON(strings.NewReader(manyTypes)))))
	validator := testkit.Must(compiler.Compile("memory:schema"))
	for name, calls := range map[string]*batonv1.CallForm{"tags": tagged, "typed": typedTags, "nested": nestedTags, "quoted": quoted} {
		t.Run(name, func(t *testing.T) {
			format := withTool(calls, manyTypes)
			compiled := testkit.Must(Grammar(format, nil))
			checked := 0
			random := rand.New(rand.NewPCG(1, 1))
			for range 1000 {
				text, whole := randomCalls(compiled.Matcher(), random)
				if !whole {
					continue
				}
				parts := split(format, text, 1+random.IntN(9))
				if len(parts) == 0 || len(parts)%2 != 0 || !reflect.DeepEqual(parts, split(format, text, len(text))) {
					t.Fatalf("%q gave %v", text, parts)
				}
				for ; len(parts) > 0; parts = parts[2:] {
					checked++
					value, err := jsonschema.UnmarshalJSON(strings.NewReader(parts[1].Text))
					if err == nil {
						err = validator.Validate(value)
					}
					if err != nil {
						t.Fatalf("%q gave %v: %v", text, parts, err)
					}
				}
			}
			if checked < 200 {
				t.Errorf("only %d calls were checked", checked)
			}
		})
	}
}

// pieces are the tokens of randomCalls: whole markers, and enough characters to finish any that has begun.
var pieces = slices.Concat(
	strings.Fields(`</> ~</a> ~</c> ~< <> <e> <c> <k> =s> item null None true True false a:b`),
	strings.Split("<>/~()[]{}:,=.-'\"\\ \n10abcefiklmnorstuéFNT", ""))

// randomCalls draws pieces that a grammar allows. It reports whether the text became complete.
func randomCalls(m *grammar.Matcher, random *rand.Rand) (text string, whole bool) {
	for range 150 {
		allowed := slices.DeleteFunc(slices.Clone(pieces), func(piece string) bool { return !m.Allows([]byte(piece)) })
		if len(allowed) == 0 || m.Complete() && random.IntN(3) > 0 {
			break
		}
		// The markers come first, and are drawn more often.
		piece := allowed[random.IntN(1+random.IntN(len(allowed)))]
		if m.Accept([]byte(piece)) != nil {
			return text, false
		}
		text += piece
	}
	return text, m.Complete()
}

func TestAnUnmarkedValueIsTypedByTheSchema(t *testing.T) {
	for _, c := range [][3]string{
		{`{"type": "string"}`, `12`, `"12"`},
		{`{"type": "integer"}`, `12`, `12`},
		{`{"type": ["string", "integer"]}`, `1.5`, `"1.5"`},
		{`{"anyOf": [{"type": "string"}, {"type": "null"}]}`, `None`, `null`},
		{`{"anyOf": [{"type": "string"}, {"type": "null"}]}`, `true`, `"true"`},
		{`{"$ref": "#/$defs/flag"}`, `True`, `true`},
		{`{}`, `['it\'s "x"', None]`, `["it's \"x\"", null]`},
		{`{}`, `[a] b`, `"[a] b"`},
		{`{"enum": ["1", 2]}`, `1`, `"1"`},
		{`{"type": ["string", "array"], "items": {"type": "string"}}`, `[1, 2]`, `"[1, 2]"`},
		{`{"type": "string", "anyOf": [` + strings.Repeat(`{"const": "a"}, `, 300) + `{"const": "12"}]}`, `12`, `"12"`},
	} {
		format := withTool(tagged, `{"$defs": {"flag": {"type": "boolean"}}, "properties": {"k": `+c[0]+"}}")
		text := "<c>f<k>k>" + c[1] + "</><e>"
		want := []Part{{Call, "f"}, {Arguments, `{"k": ` + c[2] + "}"}}
		if got := split(format, text, 1); !reflect.DeepEqual(got, want) || !testkit.Must(Grammar(format, nil)).Matcher().Fits(text) {
			t.Errorf("%s as %s: got %v", c[1], c[0], got)
		}
	}
}

func TestArgumentsStreamBeforeTheirEnd(t *testing.T) {
	for text, want := range map[string]string{
		`<c>f<k>s>a "b`: `{"s": "a \"b`, `<c>f<k>u>no way`: `{"u": "no way`, `<c>f<k>l>["a", "b`: `{"l": ["a", "b`,
	} {
		if got := NewSplitter(withTool(tagged, manyTypes)).Add(text, false); !reflect.DeepEqual(got, []Part{{Call, "f"}, {Arguments, want}}) {
			t.Errorf("%q: got %v", text, got)
		}
	}
}

func TestKeysComeInAnyOrderButOnlyOnce(t *testing.T) {
	const parameters = `{"properties": {"path": {}, "offset": {}, "limit": {}}, "required": ["path"]}`
	m := testkit.Must(Grammar(withTool(callFormats[1], parameters), nil)).Matcher()
	for arguments, fits := range map[string]bool{
		`{"path": 1, "limit": 2, "offset": 3}`: true, `{"limit": 2, "path": 1}`: true,
		`{"limit": 2}`: false, `{"path": 1, "limit": 2, "limit": 3}`: false,
	} {
		if m.Fits("[CALL]f[ARGS]"+arguments) != fits {
			t.Errorf("whether %s fits should be %t", arguments, fits)
		}
	}
	// A response_format keeps its order where that can lose nothing.
	for required, fits := range map[string]bool{`["a", "b"]`: false, `["b"]`: true} {
		response := &batonv1.ResponseFormat{Type: JSONSchema, Schema: `{"properties": {"a": {}, "b": {}}, "required": ` + required + "}"}
		if testkit.Must(Grammar(nil, response)).Matcher().Fits(`{"b": 1, "a": 2}`) != fits {
			t.Errorf("with %s required, whether another order fits should be %t", required, fits)
		}
	}
}

func TestANamedKeyMayHaveACharacterOfTheTags(t *testing.T) {
	for text, calls := range map[string]*batonv1.CallForm{"<c>f (<k>a/bc=n>1</><e>": typedTags, "<c>f~<a/bc>1~</a>~</c>": nestedTags} {
		format := withTool(calls, `{"properties": {"a/bc": {"type": "integer"}}, "required": ["a/bc"]}`)
		want := []Part{{Call, "f"}, {Arguments, `{"a/bc": 1}`}}
		if got := split(format, text, 1); !reflect.DeepEqual(got, want) || !testkit.Must(Grammar(format, nil)).Matcher().Fits(text) {
			t.Errorf("%s: got %v", text, got)
		}
	}
}

func TestMarkersInsideJSONOutputStay(t *testing.T) {
	format := &batonv1.AnswerForm{Reasoning: thinking, Markers: []string{"<m>"}, JsonContent: true}
	if got := split(format, `<m> ["<m> <think>"]`, 1); !reflect.DeepEqual(got, []Part{{Content, `["<m> <think>"]`}}) {
		t.Errorf("got %v", got)
	}
}

func TestWhiteSpaceThatXGrammarAllowsChangesNoArgument(t *testing.T) {
	const parameters = `{"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}`
	for _, c := range []struct {
		calls      *batonv1.CallForm
		text, want string
	}{
		{quoted, "<c>f{ a :1,\n b:2}", `{"a":1,"b":2}`},
		{quoted, "<c>f{ }", `{}`},
		{nestedTags, "<c>f~<a>1 ~</a>\n~<b>2~</b>\n~</c>", `{"a":1,"b":2}`},
	} {
		parts := split(withTool(c.calls, parameters), c.text, 1)
		if len(parts) != 2 || strings.Join(strings.Fields(parts[1].Text), "") != c.want {
			t.Errorf("%q: got %v", c.text, parts)
		}
	}
}

func TestACallIsEmittedAsSoonAsItsNameIsKnown(t *testing.T) {
	for _, c := range []struct{ tools, text, want string }{
		{"get_time", "<c>", "get_time"},
		{"get_time get_weather", "<c>get_", ""},
		{"get_time get_weather", "<c>get_w", "get_weather"},
		{"get get_weather", "<c>get_w", ""},
		{"get get_weather", "<c>get<k>", "get"},
	} {
		calls := proto.CloneOf(tagged)
		for name := range strings.FieldsSeq(c.tools) {
			calls.Tools = append(calls.Tools, &batonv1.Tool{Name: name})
		}
		got := ""
		if parts := NewSplitter(&batonv1.AnswerForm{Calls: calls}).Add(c.text, false); len(parts) > 0 {
			got = parts[0].Text
		}
		if got != c.want {
			t.Errorf("%q among %s: got %q", c.text, c.tools, got)
		}
	}
}
