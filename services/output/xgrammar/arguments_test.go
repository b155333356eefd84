package xgrammar

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func taggedRule(parameters string) (string, error) {
	rule, err := Rule(&batonv1.AnswerForm{Calls: &batonv1.CallForm{
		Trigger: "<c>", Close: "<e>", AfterText: true, Tools: []*batonv1.Tool{{Name: "f", Parameters: parameters}},
		Tags: &batonv1.ArgumentTags{First: "<k>", Next: "<k>", StringOpen: ">", OtherOpens: []string{">"}, Close: "</>"},
	}}, nil)
	return rule.GetStructuralTag(), err
}

func TestAnArgumentGetsOnlyTheDefinitionsThatItNeeds(t *testing.T) {
	tag, err := taggedRule(`{"properties": {"a": {"$ref": "#/$defs/list"}}, "required": ["a"], "$defs": {
		"list": {"type": "array", "items": {"$ref": "#/$defs/leaf"}}, "leaf": {"const": 4711}, "unused": {"const": 815}}}`)
	if err != nil || !strings.Contains(tag, "4711") || strings.Contains(tag, "815") {
		t.Errorf("got %s, %v", tag, err)
	}
}

func TestSchemasThatDoNotSplitIntoArgumentsAreRefused(t *testing.T) {
	var many []string
	for i := range 1000 {
		many = append(many, fmt.Sprintf(`"p%d": {"$ref": "#/$defs/d"}`, i))
	}
	large := `{"properties": {` + strings.Join(many, ",") + `}, "$defs": {"d": {"title": "` + strings.Repeat("x", 100_000) + `"}}}`
	for parameters, want := range map[string]error{
		large: errTooLarge,
		`{"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}}`: errRoot,
		`{"properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}`:         errRoot,
		`{"properties": {}, "additionalProperties": {"type": "integer"}}`:             errRoot,
	} {
		if _, err := taggedRule(parameters); !errors.Is(err, want) {
			t.Errorf("%.80s: got %v", parameters, err)
		}
	}
}
