// Package formats is the form of an answer, from both sides: the grammar that a worker
// holds it to, and the splitter by which a gateway tells reasoning, text and calls apart.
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

// MaxPerPrompt is the largest n.
const MaxPerPrompt = 128

// maxCalls ends an answer that would go on calling for ever.
const maxCalls = 128

var gap = g.Repeat(g.Alt(g.Text(" "), g.Text("\n")), 0, 4)

// SchemaError is about the schema in one field of a request.
type SchemaError struct {
	Field string
	Err   error
}

func (e *SchemaError) Error() string { return e.Field + " is refused: " + e.Err.Error() }
func (e *SchemaError) Unwrap() error { return e.Err }

// IsJSON reports whether a format constrains the text.
func IsJSON(format *batonv1.ResponseFormat) bool {
	return format.GetType() == JSONObject || format.GetType() == JSONSchema
}

// compile returns the rule of each tool's arguments, and of the text if that is JSON.
func compile(tools []*batonv1.Tool, format *batonv1.ResponseFormat) (arguments []*g.Rule, text *g.Rule, err error) {
	var compiler schema.Compiler
	for i, tool := range tools {
		rule, err := compiler.Compile(cmp.Or(tool.GetParameters(), `{"properties": {}}`), schema.Options{Object: true, Lenient: !tool.GetStrict()})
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
	_, _, err := compile(tools, format)
	return err
}

// Grammar returns nil if the answer may be any text.
func Grammar(form *batonv1.AnswerForm, format *batonv1.ResponseFormat) (*g.Grammar, error) {
	c := form.GetCalls()
	arguments, body, err := compile(c.GetTools(), format)
	if err != nil || c == nil && body == nil {
		return nil, err
	}
	if c != nil {
		switch calls := callsRule(c, arguments); {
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
	if r := form.GetReasoning(); r != nil {
		rest := g.Until(r.GetClose(), g.Seq(gap, body), false)
		if r.GetBegun() {
			return g.New(rest)
		}
		body = g.Alt(body, g.Seq(gap, g.Text(r.GetOpen()), rest))
	}
	return g.New(body)
}

// callsRule is what follows the trigger.
func callsRule(c *batonv1.CallForm, arguments []*g.Rule) *g.Rule {
	options := make([]*g.Rule, len(arguments))
	for i, tool := range c.GetTools() {
		options[i] = g.Seq(g.Text(tool.GetName()+c.GetMiddle()), arguments[i])
	}
	call, more := g.Alt(options...), maxCalls-1
	if c.GetBetween() == "" {
		more = 0
	}
	return g.Seq(g.Text(c.GetOpen()), call, g.Repeat(g.Seq(g.Text(c.GetBetween()), call), 0, more), g.Text(c.GetClose()))
}

// Uses reports whether a control token is part of a form's markers, and so must be spelled out.
func Uses(form *batonv1.AnswerForm, spelling string) bool {
	r, c := form.GetReasoning(), form.GetCalls()
	for _, marker := range []string{r.GetOpen(), r.GetClose(), c.GetTrigger() + c.GetOpen(), c.GetMiddle(), c.GetBetween(), c.GetClose()} {
		if strings.Contains(marker, spelling) {
			return true
		}
	}
	return false
}
