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

// template is a compiled chat template. It gets the same variables as Hugging Face's transformers library gives it.
type template struct {
	compiled *jinja.Template
	format   engine.ChatFormat
	escaper  *escaper
	// reasoningKey is the field from which the template reads a message's reasoning.
	reasoningKey string
	// needsReasoning is set if the template refuses an assistant's message without that field.
	needsReasoning bool
}

// recoverAsError keeps a panic in the Jinja library from ending the worker. It must be deferred.
func recoverAsError(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%v", cause)
	}
}

func compile(source string) (compiled *jinja.Template, err error) {
	defer recoverAsError(&err)
	if strings.TrimSpace(source) == "" {
		return nil, errors.New("it is empty")
	}
	for _, r := range respellings {
		source = r.pattern.ReplaceAllString(source, r.replacement)
	}
	return jinja.Compile(source)
}

// respellings rewrite what the Jinja library would treat differently from Python's.
var respellings = []struct {
	pattern     *regexp.Regexp
	replacement string
}{
	// Given an indent, its tojson sorts keys and escapes HTML. Llama 3's template shows tools with an indent, and
	// the model was trained on keys in their author's order.
	{regexp.MustCompile(`((?:\{\{-?|[+~=])\s*)([\w.]+\s*\|\s*tojson)\(indent=(\d)\)`), "${1}" + indentFunction + "($2, $3)"},
	// It lets a key called "items" hide the method, and every schema of an array has that key.
	{regexp.MustCompile(`(\{%-?\s*for [^%]+)\.items\(\)`), "$1 | items"},
	// It cannot read the argument of the test sameas.
	{regexp.MustCompile(`( is (?:not )?)sameas (true|false)\b`), "$1$2"},
}

// CheckTemplate returns an error if a chat template does not compile.
func CheckTemplate(source string) error {
	_, err := compile(source)
	return err
}

// render implements chatTemplate.
func (t *template) render(c conversation) (text string, err error) {
	defer recoverAsError(&err)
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
	// These are set after the client's variables, so that the client cannot override them.
	variables["messages"] = jinja.NewList(messages)
	variables["add_generation_prompt"] = jinja.NewBool(!c.noGenerationPrompt)
	variables["bos_token"] = jinja.NewString(t.format.BOS)
	variables["eos_token"] = jinja.NewString(t.format.EOS)
	variables[indentFunction] = jinja.NewCallable(indentFunction, indent)
	delete(variables, "tools")
	if len(c.tools) > 0 {
		tools := make([]jinja.Value, len(c.tools))
		for i, tool := range c.tools {
			tools[i] = t.json(toolJSON(tool))
		}
		variables["tools"] = jinja.NewList(tools)
	}
	return t.compiled.RenderValues(variables)
}

// text converts a client's string for the template. Every string from a client must be escaped.
func (t *template) text(text string) jinja.Value { return jinja.NewString(t.escaper.escape(text)) }

func (t *template) message(m *batonv1.ChatMessage) jinja.Value {
	message := jinja.NewDict()
	fields := message.AsDict()
	fields.Set("role", t.text(m.GetRole()))
	fields.Set("content", t.text(m.GetContent()))
	setUnlessEmpty := func(key, text string) {
		if text != "" {
			fields.Set(key, t.text(text))
		}
	}
	setUnlessEmpty("name", m.GetName())
	setUnlessEmpty("tool_call_id", m.GetToolCallId())
	if m.GetReasoning() != "" || t.needsReasoning && m.GetRole() == "assistant" {
		fields.Set(t.reasoningKey, t.text(m.GetReasoning()))
	}
	var calls []jinja.Value
	for _, call := range m.GetToolCalls() {
		calls = append(calls, t.json(callJSON(call, argumentsJSON(call))))
	}
	if calls != nil {
		fields.Set("tool_calls", jinja.NewList(calls))
	}
	return message
}

// callJSON returns a call as OpenAI's API writes it, with the given JSON as its arguments.
func callJSON(call *batonv1.ToolCall, arguments string) string {
	return fmt.Sprintf(`{"id": %s, "type": "function", "function": {"name": %s, "arguments": %s}}`,
		jsontree.Quote(call.GetId()), jsontree.Quote(call.GetName()), arguments)
}

// toolJSON returns a tool's definition as OpenAI's API writes it.
func toolJSON(tool *batonv1.Tool) string {
	parameters := `{"type": "object", "properties": {}}`
	if schema, err := jsontree.Parse(tool.GetParameters()); err == nil {
		parameters = schema.String()
	}
	return fmt.Sprintf(`{"type": "function", "function": {"name": %s, "description": %s, "parameters": %s}}`,
		jsontree.Quote(tool.GetName()), jsontree.Quote(tool.GetDescription()), parameters)
}

// argumentsJSON returns a call's arguments as a JSON object, or as a JSON string if they do not parse because the call was
// cut short.
func argumentsJSON(call *batonv1.ToolCall) string {
	if call.GetArguments() == "" {
		return "{}"
	}
	if arguments, err := jsontree.Parse(call.GetArguments()); err == nil {
		return arguments.String()
	}
	return jsontree.Quote(call.GetArguments())
}

// json converts JSON text that this package has built.
func (t *template) json(text string) jinja.Value {
	tree, err := jsontree.Parse(text)
	if err != nil {
		// The text is well formed, so it can fail only by being nested too deeply. render turns the panic into an error.
		panic(err)
	}
	return t.value(tree)
}

// value converts a client's JSON for the template, keeping the order of objects' keys.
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
			object.AsDict().Set(t.escaper.escape(key), t.value(v.Items[i]))
		}
		return object
	default:
		return jinja.None()
	}
}

const indentFunction = "baton_indent"

// indent implements indentFunction. Its arguments are JSON text and the number of spaces.
func indent(arguments []jinja.Value, _ map[string]jinja.Value) (jinja.Value, error) {
	var indented bytes.Buffer
	err := json.Indent(&indented, []byte(arguments[0].AsString()), "", strings.Repeat(" ", int(arguments[1].AsInt())))
	return jinja.NewString(indented.String()), err
}
