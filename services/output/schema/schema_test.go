package schema

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"pgregory.net/rapid"

	"github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/testkit"
)

func compile(text string, options Options) (*grammar.Grammar, error) {
	rule, err := new(Compiler).Compile(text, options)
	if err != nil {
		return nil, err
	}
	return grammar.New(rule)
}

// validator compiles the schema with an independent JSON Schema library, with formats asserted.
func validator(text string) (*jsonschema.Schema, error) {
	document, err := jsonschema.UnmarshalJSON(strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	c := jsonschema.NewCompiler()
	c.UseLoader(jsonschema.SchemeURLLoader{})
	c.AssertFormat()
	c.UseRegexpEngine(func(source string) (jsonschema.Regexp, error) { return regexp.Compile(fromECMAScript(source)) })
	if err := c.AddResource("memory:schema", document); err != nil {
		return nil, err
	}
	return c.Compile("memory:schema")
}

// validateRandomTexts generates texts of a grammar. It returns how many were complete, and an error for the first invalid one.
func validateRandomTexts(g *grammar.Grammar, valid *jsonschema.Schema, seed uint64, tries int) (completed int, err error) {
	random := rand.New(rand.NewPCG(seed, 0))
	for range tries {
		text, whole := testkit.RandomText(g, random, `ab09.-,\`, 400)
		if !whole {
			continue
		}
		completed++
		value, err := jsonschema.UnmarshalJSON(strings.NewReader(text))
		if err == nil && valid != nil {
			err = valid.Validate(value)
		}
		if err != nil || !utf8.ValidString(text) {
			return completed, fmt.Errorf("%q: %w", text, err)
		}
	}
	return completed, nil
}

// Each example is a schema, then texts that it must allow, then "|", and then texts that it must forbid.
var examples = [][]string{
	{`true`, `{"a": [1, -2.5, "\u00e9\n", null, {}]}`, "{\n  \"a\": 1\n}", "|", `01`, `[1,]`, `"\ud800"`, "\"\n\"", `-`},
	{`{"type": "object", "required": ["a"],
		"properties": {"b": {"type": "integer"}, "a": {"type": ["string", "null"]}, "c": {"type": "boolean"}}}`,
		`{"a":null}`, `{"b": 1, "a": "", "c": true}`, "|", `{}`, `{"b": 1}`, `{"b": 1.5, "a": ""}`, `{,"a": ""}`},
	{`{"properties": {"a": {}, "b": false}}`, `{}`, `{"a": 1}`, "|", `{"b": 1}`},
	{`{"additionalProperties": {"type": "number"}}`, `{"x": 1, "y": 0.25}`, "|", `{"x": "1"}`},
	{`{"type": "array", "prefixItems": [{"const": "a"}, {"type": "null"}], "items": {"enum": [1, [2]]}, "minItems": 1, "maxItems": 4}`,
		`["a"]`, `["a", null, [2], 1]`, "|", `[]`, `["a", 1]`, `["a", null, 1, 1, 1]`},
	{`{"type": "string", "minLength": 2, "maxLength": 3}`, `"é字"`, `"a\"😀"`, "|", `"😀"`, `"abcd"`},
	{`{"type": "string", "pattern": "^[a-z\\u00e9]+$", "maxLength": 3}`, `"aé"`, "|", `"abcd"`, `""`},
	{`{"type": "string", "pattern": "^a\"\\d{2}$|x"}`, `"a\"12"`, `"1x1"`, "|", `"a\"123"`},
	{`{"type": "number", "exclusiveMinimum": -0.5, "maximum": 1e2}`, `-0.49`, `0`, `100.0`, `99.999`, "|", `-0.5`, `100.01`},
	{`{"type": "string", "enum": ["a", "bcd", 1], "minLength": 2}`, `"bcd"`, "|", `"a"`, `1`},
	{`{"$defs": {"a/b": {"type": "integer", "minimum": 3}}, "allOf": [{"$ref": "#/$defs/a~1b"}, {"maximum": 5}]}`, `3`, `5`, "|", `2`, `6`},
	{`{"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}`,
		`{"next": {"next": null}}`, "|", `{"next": {}}`},
	{`{"type": "object", "required": ["is"],
		"oneOf": [{"properties": {"is": {"const": "cat"}}}, {"properties": {"is": {"const": "dog"}, "age": {}}}]}`,
		`{"is": "dog", "age": 2}`, "|", `{"is": "cow"}`},
	{`{"format": "uri", "minLength": 1, "maxLength": 2083}`, `"https://a.io/b?c"`, "|", `"a"`},
	{`{"format": "email", "maxLength": 254}`, `"a.b@c.org"`, "|", `"a"`},
	{`{"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}}`, `{"a": "b"}`, "|", `{"a": 1}`},
	{`{"propertyNames": {"pattern": "^x"}}`, `{"xy": 1}`, "|", `{"y": 1}`},
	{`{"propertyNames": {"enum": ["a"]}, "properties": {"a": {}, "b": {}}}`, `{"a": 1}`, "|", `{"b": 1}`},
	{`{"type": "string", "multipleOf": 2, "maxProperties": 1, "if": {}, "not": false}`, `"a"`, "|", `2`},
	{`{"type": ["integer", "array"], "additionalItems": false, "minProperties": 1}`, `[1]`, "|", `{}`},
	{`{"format": "date-time", "title": "x", "x-own": {"not": 1}, "uniqueItems": false}`,
		`"2024-02-29T23:59:59.5+01:00"`, "|", `"2023-02-29T00:00:00Z"`},
}

func TestExamples(t *testing.T) {
	for _, example := range examples {
		g, err := compile(example[0], Options{})
		testkit.Check(t, err)
		allowed := true
		for _, text := range example[1:] {
			allowed = allowed && text != "|"
			if g.Matcher().Fits(text) != allowed {
				t.Errorf("%s: whether %s fits should be %t", example[0], text, allowed)
			}
		}
		if completed, err := validateRandomTexts(g, testkit.Must(validator(example[0])), 1, 50); err != nil || completed == 0 {
			t.Errorf("%s: after %d texts: %v", example[0], completed, err)
		}
	}
}

func TestEveryFormatIsValid(t *testing.T) {
	for format := range formats {
		text := fmt.Sprintf(`{"type": "string", "format": %q}`, format)
		g := testkit.Must(compile(text, Options{}))
		if completed, err := validateRandomTexts(g, testkit.Must(validator(text)), 1, 200); err != nil || completed == 0 {
			t.Errorf("%s: after %d texts: %v", format, completed, err)
		}
	}
}

func TestAFormatStandsForAPatternWithALookahead(t *testing.T) {
	for _, lenient := range []bool{false, true} {
		m := testkit.Must(compile(`{"type": "string", "format": "email", "pattern": "^(?!\\.).+@.+$"}`, Options{Lenient: lenient})).Matcher()
		if !m.Fits(`"a@b.org"`) || m.Fits(`"a"`) {
			t.Errorf("with Lenient %t, the format does not hold", lenient)
		}
	}
}

// randomSchema mixes keywords freely, to reach combinations that the examples miss.
func randomSchema(t *rapid.T, depth int) string {
	of := func(options ...string) func() string {
		return func() string { return rapid.SampledFrom(options).Draw(t, "value") }
	}
	child := func() string { return randomSchema(t, depth-1) }
	children := func() string { return "[" + child() + ", " + child() + "]" }
	count := of("0", "1", "2", "3")
	number := of("-10", "-1.5", "0", "0.001", "1", "2.50", "99", "1e3")
	type keyword struct {
		name  string
		value func() string
	}
	keywords := []keyword{
		{"type", of(`"object"`, `"array"`, `"string"`, `"number"`, `"integer"`, `["null", "boolean"]`, `["integer", "string", "object"]`)},
		{"enum", of(`["a", "ab", 1, 2.5, null]`, `[1.0, "\"", [], {"a": 1}]`)}, {"const", of(`"a"`, `1`, `true`)},
		{"minimum", number}, {"maximum", number}, {"exclusiveMinimum", number}, {"exclusiveMaximum", number},
		{"minLength", count}, {"maxLength", count}, {"minItems", count}, {"maxItems", count},
		{"pattern", of(`"^a"`, `"b$"`, `"^(a|b\\n){1,2}$"`, `"^[^a]*$"`, `"(?i)^ab?$|^.$"`, `"^\\d+$"`)},
		{"required", of(`["a"]`, `["b", "c"]`)},
	}
	if depth > 0 {
		keywords = append(keywords, keyword{"items", child}, keyword{"prefixItems", children}, keyword{"additionalProperties", child},
			keyword{"anyOf", children}, keyword{"allOf", children}, keyword{"oneOf", children}, keyword{"propertyNames", child},
			keyword{"properties", func() string { return `{"a": ` + child() + `, "b": ` + of(child(), `{"$ref": "#"}`, "false")() + "}" }})
	}
	var members []string
	for _, k := range rapid.Permutation(keywords).Draw(t, "keywords")[:rapid.IntRange(0, 4).Draw(t, "count")] {
		members = append(members, fmt.Sprintf("%q: %s", k.name, k.value()))
	}
	// rapid favours the start of a list, where the plain keywords are, so add one of the nesting keywords from its end.
	k := keywords[len(keywords)-1-rapid.IntRange(0, 6).Draw(t, "last")]
	if depth > 0 && !strings.Contains(strings.Join(members, ""), k.name) {
		members = append(members, fmt.Sprintf("%q: %s", k.name, k.value()))
	}
	return "{" + strings.Join(members, ", ") + "}"
}

func TestWhateverAGrammarAllowsIsValid(t *testing.T) {
	checked := 0
	testkit.Property(t, func(t *rapid.T) {
		text := randomSchema(t, rapid.IntRange(0, 2).Draw(t, "depth"))
		g, err := compile(text, Options{})
		if _, refused := errors.AsType[UnsupportedError](err); refused || errors.Is(err, errNoValueFits) {
			return
		}
		if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		completed, err := validateRandomTexts(g, testkit.Must(validator(text)), rapid.Uint64().Draw(t, "seed"), 5)
		checked += completed
		if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
	})
	if checked < 2000 {
		t.Errorf("only %d texts were checked", checked)
	}
}

func TestEveryNumberInRangeIsAllowed(t *testing.T) {
	number := rapid.StringMatching(`(-[1-9]|-0\.[1-9]|[0-9]\.[0-9]{1,3}|0|-?[1-9][0-9]{0,2}(\.[0-9]{1,3})?)`)
	exact := func(text string) *big.Rat {
		r, _ := new(big.Rat).SetString(text)
		return r
	}
	testkit.Property(t, func(t *rapid.T) {
		low, high := number.Draw(t, "low"), number.Draw(t, "high")
		g, err := compile(fmt.Sprintf(`{"type": "number", "minimum": %s, "exclusiveMaximum": %s}`, low, high), Options{})
		for _, value := range []string{low, high, number.Draw(t, "value")} {
			within := exact(low).Cmp(exact(value)) <= 0 && exact(value).Cmp(exact(high)) < 0
			if within != (err == nil && g.Matcher().Fits(value)) {
				t.Fatalf("wrong about %s", value)
			}
		}
	})
}

// doubling returns a schema whose branches double with each level.
func doubling(levels int) string {
	options := `{"anyOf": [{"minimum": 1}, {"maximum": 9}]}`
	return `{"allOf": [` + strings.Repeat(options+",", levels) + "{}]}"
}

func TestRefusalsSayWhy(t *testing.T) {
	for text, want := range map[string]string{
		`{"properties": {"a": {"not": {}}}}`:                   `in the property "a", the keyword "not" cannot`,
		`{"type": "array", "uniqueItems": true}`:               `"uniqueItems"`,
		`{"type": "integer", "multipleOf": 2}`:                 `"multipleOf"`,
		`{"oneOf": [{"type": "number"}, {"type": "integer"}]}`: `"oneOf"`,
		`{"format": "colour"}`:                                 `"format" cannot be enforced as "colour"`,
		`{"pattern": "^(?!a)"}`:                                `"pattern"`,
		`{"pattern": "a\\b"}`:                                  `"pattern"`,
		`{"pattern": "^a+b$", "maxLength": 4}`:                 `"maxLength"`,
		`{"$ref": "other.json"}`:                               `"$ref"`,
		`{"items": {"$id": "other", "$ref": "#"}}`:             `"$id"`,
		`{"pattern": "(?i)[B-\\uffff]"}`:                       "beyond ASCII",
		`{"items": [{}]}`:                                      `"prefixItems"`,
		`{"type": "text"}`:                                     `"type" must be`,
		`{"maxLength": "3"}`:                                   `"maxLength" must be`,
		`{"minimum": 1e999999999}`:                             `"minimum" must be`,
	} {
		_, err := compile(text, Options{})
		testkit.WantError(t, err, want)
		if _, err := compile(text, Options{Lenient: true}); err != nil {
			t.Errorf("%s is refused even leniently: %v", text, err)
		}
	}
	for text, want := range map[string]string{
		`{"type": "integer", "minimum": 0.1, "maximum": 0.9}`:                       "no JSON value fits",
		`{"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}`: "no JSON value fits",
		`{"type": `: "ends too early",
		strings.Repeat(`{"items":`, 65) + "{}" + strings.Repeat("}", 65): "deeper than 64",
		`{"title": "` + strings.Repeat("a", MaxBytes) + `"}`:             "may have 262144",
		doubling(40): "too many rules",
	} {
		_, err := compile(text, Options{Lenient: true})
		testkit.WantError(t, err, want)
	}
}

// Each of these schemas is small, but would take long to compile if one of its parts were not charged for at each use.
func TestCostlySchemasRunOutOfBudget(t *testing.T) {
	long := strings.Repeat("/", 100_000)
	options := `"anyOf": [` + strings.Repeat("{},", 5000) + "{}]"
	var numbers []string
	for i := range 200 {
		numbers = append(numbers, fmt.Sprintf(`{"maximum": 12345678.%d1}`, i))
	}
	for name, text := range map[string]string{
		"enum":      `{"pattern": "^` + strings.Repeat("(a?){1000}", 100) + `$", "enum": [` + strings.Repeat(`"",`, 1000) + `""]}`,
		"property":  `{"properties": {"` + long + `": {}}, ` + options + "}",
		"required":  `{"required": ["` + long + `"], ` + options + "}",
		"reference": `{"$ref": "#` + long + `", ` + options + "}",
		"type":      `{"type": "` + long + `", ` + options + "}",
		"length":    `{"maxLength": 1.` + strings.Repeat("0", 100_000) + `, ` + options + "}",
		"pattern":   `{"pattern": "` + strings.Repeat(`\\pL`, 1000) + `"}`,
		"numbers":   `{"anyOf": [` + strings.Join(numbers, ",") + "]}",
	} {
		var c Compiler
		var err error
		// One request may have several schemas.
		for i := 0; i < 50 && err == nil; i++ {
			_, err = c.Compile(text, Options{Lenient: true})
		}
		if !errors.Is(err, errTooManyRules) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestLargeOrdinarySchemasStayWithinTheirWork(t *testing.T) {
	var names []string
	for i := range 10_000 {
		names = append(names, fmt.Sprintf(`"category_%d"`, i))
	}
	words := `"` + strings.Repeat("word ", 29) + `word"`
	var properties, members []string
	for _, name := range names[:300] {
		properties = append(properties, name+`: {"type": "null"}`)
		members = append(members, name+": null")
	}
	m := testkit.Must(compile(`{"properties": {`+strings.Join(properties, ",")+"}}", Options{})).Matcher()
	for token := range slices.Chunk([]byte("{\n  "+strings.Join(members, ",\n  ")+"}"), 4) {
		for indent := range longestIndent {
			m.Allows([]byte(strings.Repeat(" ", indent) + `"`))
		}
		testkit.Check(t, m.Accept(token))
	}
	for schema, text := range map[string]string{
		`{"enum": [` + strings.Join(names, ",") + "]}": `"category_9999"`,
		`{"pattern": ".{1,50}"}`:                       words,
		`{"pattern": "^(\\S+\\s*){1,30}$"}`:            words,
		`{"maxLength": 5000}`:                          words,
	} {
		m := testkit.Must(compile(schema, Options{})).Matcher()
		for _, b := range []byte(text) {
			// This is as much work as masking a vocabulary at every step.
			for first := range 256 {
				m.Allows([]byte{byte(first), 0xa0, 0xa0})
				m.Allows(append([]byte{byte(first)}, " words and words"...))
			}
			if err := m.Accept([]byte{b}); err != nil {
				t.Fatalf("%.40s: %v", schema, err)
			}
		}
	}
	const tool = `{"type": "object", "properties": {
		"path": {"type": "string", "format": "uri"}, "mode": {"enum": ["read", "write"]}, "any": {},
		"count": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
		"tags": {"type": "array", "items": {"type": "string"}}}}`
	var c Compiler
	for range 512 {
		testkit.Must(c.Compile(tool, Options{Object: true}))
	}
}

func FuzzSchema(f *testing.F) {
	for _, example := range examples {
		f.Add(example[0], false)
	}
	f.Add(doubling(3), true)
	f.Add(`{"anyOf": [{"$ref": "#"}, {"pattern": "(a*)*"}]}`, true)
	f.Fuzz(func(t *testing.T, text string, lenient bool) {
		g, err := compile(text, Options{Lenient: lenient})
		if err != nil {
			return
		}
		if !json.Valid([]byte(text)) {
			t.Fatal("it is no JSON")
		}
		// The "$" keywords and "format" can select another draft, or behaviour that the specification leaves open,
		// so the validator may rightly disagree about them.
		var valid *jsonschema.Schema
		if !lenient && !strings.Contains(text, "$") && !strings.Contains(text, "format") {
			valid, _ = validator(text)
		}
		if _, err := validateRandomTexts(g, valid, 1, 3); err != nil {
			t.Fatal(err)
		}
	})
}
