// Package formats handles a model's output format: the markers by which its generated text sets off reasoning and
// tool calls from ordinary content, as in "<think>…</think>" and "<tool_call>…</tool_call>".
//
// A batonv1.AnswerForm describes the format for one prompt, and both ends of a request use it. The decode worker
// calls Grammar to constrain sampling to the format. The gateway uses a Splitter to parse the streamed text by it.
package formats

import (
	"cmp"
	"fmt"
	"slices"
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

// Version is the latest version of output formats. worker.proto says which fields each version added.
const Version = 2

// MaxChoices is the most choices that a request can ask for with n.
const MaxChoices = 128

// maxCalls bounds the tool calls in one choice, for a model that would go on calling for ever.
const maxCalls = 128

// gap is the white space allowed next to a marker.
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
func compileSchemas(calls *batonv1.CallForm, format *batonv1.ResponseFormat) (arguments []*g.Rule, text *g.Rule, err error) {
	var compiler schema.Compiler
	notation := notationOf(calls)
	for i, tool := range calls.GetTools() {
		options := schema.Options{Object: true, Lenient: !tool.GetStrict(), Notation: notation}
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
		// The model does not see this schema, and its author may rely on the order, as in a reason before a verdict.
		text, err = compiler.Compile(format.GetSchema(), schema.Options{InOrder: true})
	}
	if err != nil {
		return nil, nil, &SchemaError{"response_format", err}
	}
	return arguments, text, nil
}

// CheckSchemas returns a *SchemaError for the first schema that cannot be compiled for JSON.
// Grammar can still refuse a tool if its format cannot write the name of a required property.
func CheckSchemas(tools []*batonv1.Tool, format *batonv1.ResponseFormat) error {
	_, _, err := compileSchemas(&batonv1.CallForm{Tools: tools}, format)
	return err
}

// Grammar returns the grammar that generated text must follow, given the model's output format and the
// client's response_format. It returns nil if any text is allowed.
func Grammar(output *batonv1.AnswerForm, response *batonv1.ResponseFormat) (*g.Grammar, error) {
	c := output.GetCalls()
	// body is the rule for everything after the reasoning.
	arguments, body, err := compileSchemas(c, response)
	if err != nil || c == nil && body == nil {
		return nil, err
	}
	markers := g.Repeat(g.Seq(gap, g.Texts(output.GetMarkers()...)), 1, maxMarkers)
	if body != nil {
		body = g.Seq(g.Optional(g.Seq(markers, gap)), body)
	}
	lead := g.Seq(g.Optional(markers), gap)
	if c != nil {
		calls := callsRule(c, arguments)
		onlyCalls := g.Seq(lead, g.Optional(g.Texts(c.GetHeaders()...)), g.Text(c.GetTrigger()), calls)
		switch {
		case c.GetRequired():
			body = onlyCalls
		case body != nil:
			body = g.Alt(body, onlyCalls)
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
		body = g.Alt(body, g.Seq(lead, g.Text(r.GetOpen()), rest))
	}
	return g.New(body)
}

// maxMarkers bounds the markers in a row, so that a model cannot repeat them for ever.
const maxMarkers = 8

// callsRule matches the tool calls that follow the trigger. arguments has the rule for each of the format's tools.
// Without tools it matches nothing, which forbids the trigger.
func callsRule(c *batonv1.CallForm, arguments []*g.Rule) *g.Rule {
	middle := g.Alt(patternRule(c.GetMiddle()), patternsRule(c.GetOtherMiddles()...))
	options := make([]*g.Rule, len(arguments))
	for i, tool := range c.GetTools() {
		options[i] = g.Seq(g.Text(tool.GetName()), middle, arguments[i])
	}
	call := g.Alt(options...)
	more := maxCalls - 1
	if c.GetBetween() == "" {
		more = 0
	}
	return g.Seq(patternRule(c.GetOpen()), call, g.Repeat(g.Seq(patternRule(c.GetBetween()), call), 0, more), patternRule(c.GetClose()))
}

// Texts returns all the fixed texts of a format, one on each line. A worker must put the text of each control token
// that occurs there in its output, so that the grammar and the Splitter see it.
func Texts(output *batonv1.AnswerForm) string {
	r := output.GetReasoning()
	c := output.GetCalls()
	tags := c.GetTags()
	texts := []string{
		r.GetOpen(), r.GetClose(), c.GetTrigger() + c.GetOpen(), c.GetMiddle(), c.GetBetween(), c.GetClose(), c.GetStringQuote(),
		tags.GetFirst(), tags.GetNext(), tags.GetStringOpen(), tags.GetClose(), tags.GetEmpty(),
	}
	return strings.Join(slices.Concat(texts, output.GetMarkers(), c.GetHeaders(), c.GetOtherMiddles(), tags.GetOtherOpens()), "\n")
}

// VersionOf returns the earliest version that has everything that a format uses.
func VersionOf(output *batonv1.AnswerForm) int32 {
	c := output.GetCalls()
	hasLists := len(output.GetMarkers())+len(c.GetHeaders())+len(c.GetOtherMiddles()) > 0
	hasWord := strings.Contains(c.GetOpen()+c.GetMiddle()+c.GetBetween()+c.GetClose(), AnyWord)
	// A gateway of version 1 finds the end of a tool's name by the middle.
	lacksMiddle := c != nil && c.GetMiddle() == ""
	if hasLists || hasWord || lacksMiddle || c.GetTags() != nil || c.GetStringQuote() != "" {
		return 2
	}
	return 1
}
