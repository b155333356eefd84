// Package xgrammar translates output formats into structural tags. That is the grammar format of XGrammar, with which vLLM and
// SGLang constrain decoding. What a tag allows, formats.Splitter can parse.
package xgrammar

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// Rule returns the constraint for a request's tool calls and response format. The schemas must have passed formats.CheckSchemas.
// It fails for tools that XGrammar cannot hold to their schemas in that format.
//
// The constraint leaves no room for reasoning before JSON output or before a required call.
func Rule(output *batonv1.AnswerForm, response *batonv1.ResponseFormat) (*batonv1.AnswerRule, error) {
	c := output.GetCalls()
	// The markers of a format may be special tokens, and the gateway needs their text to find them.
	rule := &batonv1.AnswerRule{KeepControls: output.GetReasoning() != nil || c != nil || len(output.GetMarkers()) > 0}
	content := ""
	if formats.IsJSON(response) {
		content = cmp.Or(response.GetSchema(), `{"type": "object"}`)
	}
	if len(c.GetTools()) == 0 && (c == nil && content == "" || content != "" && len(output.GetMarkers()) == 0) {
		rule.Schema = content
		return rule, nil
	}
	whole, err := wholeOutput(output, content)
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(format{Type: "structural_tag", Format: &whole})
	rule.StructuralTag = string(text)
	return rule, err
}

// wholeOutput matches all that the model generates. content is the JSON Schema of its content, or empty for free text.
func wholeOutput(output *batonv1.AnswerForm, content string) (format, error) {
	c := output.GetCalls()
	// only has the outputs without free text.
	var only []format
	if content != "" && !c.GetRequired() {
		only = append(only, ofSchema(content, ""))
	}
	if len(c.GetTools()) == 0 {
		if content == "" {
			return textWithout(c.GetTrigger()), nil
		}
		return afterMarkers(output, ofSchema(content, "")), nil
	}

	calls, err := callsFormat(c)
	switch {
	case err != nil:
		return format{}, err
	case c.GetRequired() || content != "":
		if headers := c.GetHeaders(); len(headers) > 0 {
			calls = sequence(optional(anyPattern(headers...)), calls)
		}
		return afterMarkers(output, anyOf(append(only, calls)...)), nil
	case c.GetAfterText():
		return afterFreeText(c.GetTrigger(), calls), nil
	default:
		// Such a trigger counts only at the start. Ruling it out later too changes no more than the spacing of some JSON.
		return anyOf(afterMarkers(output, calls), textWithout(c.GetTrigger())), nil
	}
}

// afterFreeText matches any text, until a trigger in it begins the calls.
func afterFreeText(trigger string, calls format) format {
	if calls.Type == "tag" {
		return format{Type: "triggered_tags", Triggers: []string{trigger}, Tags: []format{calls}, StopAfterFirst: true}
	}
	return format{Type: "dispatch", Rules: []dispatchRule{{trigger, sequence(calls.Elements[1:]...)}}, Loop: new(false)}
}

// afterMarkers lets the markers that a model puts before its content precede a format.
func afterMarkers(output *batonv1.AnswerForm, then format) format {
	if len(output.GetMarkers()) == 0 {
		return then
	}
	space := regex(`[ \n]{0,4}`)
	return sequence(repeated(sequence(space, anyPattern(output.GetMarkers()...))), space, then)
}

// callsFormat matches the trigger and the calls after it. It is a tag, or a sequence that begins with the trigger.
func callsFormat(c *batonv1.CallForm) (format, error) {
	arguments := make([]format, len(c.GetTools()))
	bytesLeft := maxDefinitionBytes
	for i, tool := range c.GetTools() {
		var err error
		arguments[i], err = argumentsFormat(c, tool, &bytesLeft)
		if err != nil {
			return format{}, fmt.Errorf("the tool %.64q %w", tool.GetName(), err)
		}
	}
	if formats.VersionOf(&batonv1.AnswerForm{Calls: c}) == 1 && c.GetClose() != "" {
		return plainCalls(c, arguments), nil
	}
	middle := anyPattern(slices.Concat([]string{c.GetMiddle()}, c.GetOtherMiddles())...)
	options := make([]format, len(arguments))
	for i, tool := range c.GetTools() {
		options[i] = sequence(literal(tool.GetName()), middle, arguments[i])
	}
	calls := anyOf(options...)
	if c.GetBetween() != "" {
		calls = sequence(calls, repeated(sequence(pattern(c.GetBetween()), calls)))
	}
	return sequence(literal(c.GetTrigger()), pattern(c.GetOpen()), calls, pattern(c.GetClose())), nil
}

// plainCalls is callsFormat for fixed texts around JSON, with one at the end. It uses only what the XGrammar of older servers has too.
func plainCalls(c *batonv1.CallForm, arguments []format) format {
	list := format{Type: "tags_with_separator", Separator: cmp.Or(c.GetBetween(), ","), AtLeastOne: true, StopAfterFirst: c.GetBetween() == ""}
	for i, tool := range c.GetTools() {
		list.Tags = append(list.Tags, tag(tool.GetName()+c.GetMiddle(), arguments[i], ""))
	}
	return tag(c.GetTrigger()+c.GetOpen(), list, c.GetClose())
}
