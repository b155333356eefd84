package chat

import (
	"encoding/json"
	"reflect"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// awkwardArguments has what formats get wrong: quotes, line ends, markup, a string that looks like a number, and nested values.
const (
	awkwardArguments = `{"text": " a \"b\" 'c' \\d\n<e> & {é}, ", "digits": "12", "count": -7, "flag": true, ` +
		`"list": ["x\"s", "y"], "record": {"ratio": 0.5, "on": false}}`
	awkwardSchema = `{"type": "object", "properties": {"text": {"type": "string"}, "digits": {"type": "string"}, ` +
		`"count": {"type": "integer"}, "flag": {"type": "boolean"}, "list": {"type": "array", "items": {"type": "string"}}, ` +
		`"record": {"type": "object", "properties": {"ratio": {"type": "number"}, "on": {"type": "boolean"}}}}}`
)

// roundTrips reports whether the template's rendering of calls passes a format's grammar, and parses back to the same calls.
func (p *prober) roundTrips(calls *batonv1.CallForm, arguments ...string) bool {
	reply := probeCalls(arguments...)
	format := &batonv1.AnswerForm{Markers: p.markers, Calls: allowedCalls(calls, &batonv1.ChatRequest{
		ToolChoice: formats.Required,
		Tools:      []*batonv1.Tool{{Name: firstTool, Parameters: awkwardSchema}, {Name: secondTool, Parameters: awkwardSchema}},
	})}
	text := trimTrailingSpace(p.generated(reply))
	grammar, err := formats.Grammar(format, nil)
	if err != nil || !grammar.Matcher().Fits(text) {
		return false
	}
	return sameCalls(formats.NewSplitter(format).Add(text, true), reply.GetToolCalls())
}

// sameCalls reports whether the parts are exactly these calls. The order of the arguments' keys does not count.
func sameCalls(parts []formats.Part, calls []*batonv1.ToolCall) bool {
	if len(parts) != 2*len(calls) {
		return false
	}
	for i, call := range calls {
		name, arguments := parts[2*i], parts[2*i+1]
		if name != (formats.Part{Kind: formats.Call, Text: call.GetName()}) || !sameJSON(arguments.Text, call.GetArguments()) {
			return false
		}
	}
	return true
}

func sameJSON(a, b string) bool {
	var first, second any
	return json.Unmarshal([]byte(a), &first) == nil && json.Unmarshal([]byte(b), &second) == nil && reflect.DeepEqual(first, second)
}
