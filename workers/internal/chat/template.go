package chat

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/jsontree"
	"github.com/baton/baton/workers/engine"
)

// template renders conversations in the shape that transformers gives to templates.
type template struct {
	compiled *jinja.Template
	format   engine.ChatFormat
	fence    *fence
}

// conversation is a template's input.
type conversation struct {
	messages  []*batonv1.ChatMessage
	tools     []*batonv1.Tool
	variables *jsontree.Value
	// closed leaves out the opening of the assistant's next turn.
	closed bool
}

// catch keeps a fault in the template engine from ending the worker.
func catch(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%v", cause)
	}
}

func compile(source string) (compiled *jinja.Template, err error) {
	defer catch(&err)
	if strings.TrimSpace(source) == "" {
		return nil, errors.New("it is empty")
	}
	return jinja.Compile(indentedJSON.ReplaceAllString(source, "${1}"+indentFunction+"($2, $3)"))
}

// CheckTemplate says why a chat template does not compile.
func CheckTemplate(source string) error {
	_, err := compile(source)
	return err
}

// render returns the prompt with the fence's marks in it.
func (t *template) render(c conversation) (text string, err error) {
	defer catch(&err)
	variables := map[string]jinja.Value{}
	if c.variables != nil {
		for i, name := range c.variables.Keys {
			variables[name] = t.value(c.variables.Items[i])
		}
	}
	messages := make([]jinja.Value, len(c.messages))
	for i, m := range c.messages {
		messages[i] = t.message(m)
	}
	variables["messages"], variables["add_generation_prompt"] = jinja.NewList(messages), jinja.NewBool(!c.closed)
	variables["bos_token"], variables["eos_token"] = jinja.NewString(t.format.BOS), jinja.NewString(t.format.EOS)
	variables[indentFunction] = jinja.NewCallable(indentFunction, indent)
	delete(variables, "tools")
	if len(c.tools) > 0 {
		tools := make([]jinja.Value, len(c.tools))
		for i, tool := range c.tools {
			tools[i] = t.json(describe(tool))
		}
		variables["tools"] = jinja.NewList(tools)
	}
	return t.compiled.RenderValues(variables)
}

func (t *template) text(text string) jinja.Value { return jinja.NewString(t.fence.mark(text)) }

func (t *template) message(m *batonv1.ChatMessage) jinja.Value {
	message := jinja.NewDict()
	fields := message.AsDict()
	fields.Set("role", t.text(m.GetRole()))
	fields.Set("content", t.text(m.GetContent()))
	for _, field := range [][2]string{{"name", m.GetName()}, {"tool_call_id", m.GetToolCallId()}, {"reasoning_content", m.GetReasoning()}} {
		if field[1] != "" {
			fields.Set(field[0], t.text(field[1]))
		}
	}
	var calls []jinja.Value
	for _, call := range m.GetToolCalls() {
		calls = append(calls, t.json(fmt.Sprintf(`{"id": %s, "type": "function", "function": {"name": %s, "arguments": %s}}`,
			jsontree.Quote(call.GetId()), jsontree.Quote(call.GetName()), argumentsOf(call))))
	}
	if calls != nil {
		fields.Set("tool_calls", jinja.NewList(calls))
	}
	return message
}

// describe writes a tool as OpenAI's API does.
func describe(tool *batonv1.Tool) string {
	parameters := `{"type": "object", "properties": {}}`
	if schema, err := jsontree.Parse(tool.GetParameters()); err == nil {
		parameters = schema.String()
	}
	return fmt.Sprintf(`{"type": "function", "function": {"name": %s, "description": %s, "parameters": %s}}`,
		jsontree.Quote(tool.GetName()), jsontree.Quote(tool.GetDescription()), parameters)
}

// argumentsOf is an object, or a string if the call was cut short.
func argumentsOf(call *batonv1.ToolCall) string {
	if call.GetArguments() == "" {
		return "{}"
	}
	if arguments, err := jsontree.Parse(call.GetArguments()); err == nil {
		return arguments.String()
	}
	return jsontree.Quote(call.GetArguments())
}

func (t *template) json(text string) jinja.Value {
	tree, err := jsontree.Parse(text)
	if err != nil {
		// Only too deep a nesting gets here. render reports it.
		panic(err)
	}
	return t.value(tree)
}

func (t *template) value(v *jsontree.Value) jinja.Value {
	switch v.Kind {
	case jsontree.String:
		return t.text(v.Text)
	case jsontree.Boolean:
		return jinja.NewBool(v.Text == "true")
	case jsontree.Number:
		if whole, err := strconv.ParseInt(v.Text, 10, 64); err == nil {
			return jinja.NewInt(whole)
		}
		number, _ := strconv.ParseFloat(v.Text, 64)
		return jinja.NewFloat(number)
	case jsontree.Array:
		items := make([]jinja.Value, len(v.Items))
		for i, item := range v.Items {
			items[i] = t.value(item)
		}
		return jinja.NewList(items)
	case jsontree.Object:
		object := jinja.NewDict()
		for i, key := range v.Keys {
			object.AsDict().Set(t.fence.mark(key), t.value(v.Items[i]))
		}
		return object
	default:
		return jinja.None()
	}
}

// indentedJSON finds `name | tojson(indent=N)`, for which the engine sorts keys and escapes HTML.
// Llama 3 shows its tools that way, and was trained on them in their author's order.
var indentedJSON = regexp.MustCompile(`((?:\{\{-?|[+~=])\s*)([\w.]+\s*\|\s*tojson)\(indent=(\d)\)`)

const indentFunction = "baton_indent"

func indent(arguments []jinja.Value, _ map[string]jinja.Value) (jinja.Value, error) {
	var indented bytes.Buffer
	err := json.Indent(&indented, []byte(arguments[0].AsString()), "", strings.Repeat(" ", int(arguments[1].AsInt())))
	return jinja.NewString(indented.String()), err
}
