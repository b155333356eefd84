// Package formats handles a model's output format: the markers by which its generated text sets off reasoning and
// tool calls from ordinary content, as in "<think>…</think>" and "<tool_call>…</tool_call>".
//
// A batonv1.AnswerForm describes the format for one prompt, and both ends of a request use it. The decode worker
// calls Grammar to constrain sampling to the format. The gateway uses a Splitter to parse the streamed text by it.
package formats

import (
	"cmp"
	"fmt"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/schema"
)

// The types of a ResponseFormat.
const (
	Text       = "text"
	JSONObject = "json_object"
	JSONSchema = "json_schema"
)

// The values of a ChatRequest's tool_choice.
const (
	Auto     = "auto"
	None     = "none"
	Required = "required"
)

// MaxChoices is the most choices that a request can ask for with n.
const MaxChoices = 128

// maxCalls bounds the tool calls in one choice, for a model that would go on calling for ever.
const maxCalls = 128

// gap is the white space allowed before and after reasoning.
var gap = g.Repeat(g.Alt(g.Text(" "), g.Text("\n")), 0, 4)

// SchemaError reports a JSON Schema that cannot be compiled, and the field of the request that holds it.
type SchemaError struct {
	Field string
	Err   error
}

func (e *SchemaError) Error() string { return e.Field + " is refused: " + e.Err.Error() }
func (e *SchemaError) Unwrap() error { return e.Err }

// IsJSON reports whether a response format requires the content to be JSON.
func IsJSON(format *batonv1.ResponseFormat) bool {
	return format.GetType() == JSONObject || format.GetType() == JSONSchema
}

// compileSchemas returns the rule for each tool's arguments, and the rule for the content, which is nil unless it must be JSON.
func compileSchemas(tools []*batonv1.Tool, format *batonv1.ResponseFormat) (arguments []*g.Rule, text *g.Rule, err error) {
	var compiler schema.Compiler
	for i, tool := range tools {
		options := schema.Options{Object: true, Lenient: !tool.GetStrict()}
		rule, err := compiler.Compile(cmp.Or(tool.GetParameters(), `{"properties": {}}`), options)
		if err != nil {
			return nil, nil, &SchemaError{fmt.Sprintf("tools[%d].parameters", i), err}
		}
		arguments = append(arguments, rule)
	}
	switch format.GetType() {
	case JSONObject:
		text, err = compiler.Compile("{}", schema.Options{Object: true})
	case JSONSchema:
		text, err = compiler.Compile(format.GetSchema(), schema.Options{})
	}
	if err != nil {
		return nil, nil, &SchemaError{"response_format", err}
	}
	return arguments, text, nil
}

// CheckSchemas returns a *SchemaError for the first schema that Grammar would refuse.
func CheckSchemas(tools []*batonv1.Tool, format *batonv1.ResponseFormat) error {
	_, _, err := compileSchemas(tools, format)
	return err
}

// Grammar returns the grammar that generated text must follow, given the model's output format and the
// client's response_format. It returns nil if any text is allowed.
func Grammar(output *batonv1.AnswerForm, response *batonv1.ResponseFormat) (*g.Grammar, error) {
	c := output.GetCalls()
	// body is the rule for everything after the reasoning.
	arguments, body, err := compileSchemas(c.GetTools(), response)
	if err != nil || c == nil && body == nil {
		return nil, err
	}
	if c != nil {
		calls := callsRule(c, arguments)
		switch {
		case c.GetRequired():
			body = g.Seq(g.Text(c.GetTrigger()), calls)
		case body != nil:
			body = g.Alt(body, g.Seq(g.Text(c.GetTrigger()), calls))
		case c.GetAfterText():
			body = g.Until(c.GetTrigger(), calls, true)
		default:
			body = g.IfLeading(c.GetTrigger(), calls)
		}
	}
	if r := output.GetReasoning(); r != nil {
		rest := g.Until(r.GetClose(), g.Seq(gap, body), false)
		if r.GetBegun() {
			return g.New(rest)
		}
		body = g.Alt(body, g.Seq(gap, g.Text(r.GetOpen()), rest))
	}
	return g.New(body)
}

// callsRule matches the tool calls that follow the trigger. arguments has the rule for each of the format's tools.
func callsRule(c *batonv1.CallForm, arguments []*g.Rule) *g.Rule {
	options := make([]*g.Rule, len(arguments))
	for i, tool := range c.GetTools() {
		options[i] = g.Seq(g.Text(tool.GetName()+c.GetMiddle()), arguments[i])
	}
	call := g.Alt(options...)
	more := maxCalls - 1
	if c.GetBetween() == "" {
		more = 0
	}
	return g.Seq(g.Text(c.GetOpen()), call, g.Repeat(g.Seq(g.Text(c.GetBetween()), call), 0, more), g.Text(c.GetClose()))
}

// Uses reports whether a special token, given by its text, is part of one of the format's markers.
// The worker must then include that text in its output, so that the grammar and the Splitter see the marker.
func Uses(output *batonv1.AnswerForm, spelling string) bool {
	r := output.GetReasoning()
	c := output.GetCalls()
	for _, marker := range []string{r.GetOpen(), r.GetClose(), c.GetTrigger() + c.GetOpen(), c.GetMiddle(), c.GetBetween(), c.GetClose()} {
		if strings.Contains(marker, spelling) {
			return true
		}
	}
	return false
}
