package responses

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// toolbox turns a request's tools into a chat's functions, and remembers what each function stands for.
type toolbox struct {
	request *api.Request
	byName  map[string]clientTool
	// paths has each function's place in the body.
	paths []string
}

// clientTool is a tool as its client knows it.
type clientTool struct {
	toolName
	isCustom bool
}

// flat returns the name of the function that stands for a tool, since a chat has no namespaces.
func (n toolName) flat() string {
	if n.Namespace == "" {
		return n.Name
	}
	return n.Namespace + "__" + n.Name
}

// maxNamespaceBytes bounds a name that is copied into that of each of its tools.
const maxNamespaceBytes = 128

// customParameters make a function of a custom tool, whose input is free text.
const customParameters = `{"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"], ` +
	`"additionalProperties": false}`

// add takes a list of tools. within is the namespace that has the list, or nil.
func (b *toolbox) add(list json.RawMessage, path string, within *tool) error {
	if jsonbody.Absent(list) {
		return nil
	}
	if err := jsonbody.CheckLength(list, path, api.MaxTools); err != nil {
		return err
	}
	var tools []tool
	if err := jsonbody.Decode(list, path, &tools); err != nil {
		return err
	}
	for i, t := range tools {
		path := fmt.Sprintf("%s[%d]", path, i)
		var err error
		switch {
		case len(b.paths) > api.MaxTools:
			err = api.TooMany("tools", api.MaxTools)
		case t.Type == functionTool || t.Type == customTool:
			b.addFunction(t, path, within)
		case t.Type == toolNamespace && len(t.Name) > maxNamespaceBytes:
			err = api.Invalid(path+".name", fmt.Sprintf("may have %d bytes at most", maxNamespaceBytes))
		case t.Type == toolNamespace && within == nil:
			err = b.add(t.Tools, path+".tools", &t)
		case t.Type == "" || t.Type == toolNamespace:
			err = api.Invalid(path+".type", `must be "function" or "custom"`)
		default:
			b.request.Warn(fmt.Sprintf("the tool of type %.40q is left out, since Baton hosts no tools", t.Type))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *toolbox) addFunction(t tool, path string, within *tool) {
	name := toolName{Name: t.Name}
	function := &batonv1.Tool{Description: t.Description, Parameters: jsonbody.Text(t.Parameters), Strict: t.Strict}
	if within != nil {
		name.Namespace = within.Name
	}
	function.Name = name.flat()
	if t.Type == customTool {
		function.Parameters = customParameters
	}
	if grammar := t.Format.Definition; grammar != "" {
		rule := fmt.Sprintf("The input must follow this %s grammar:\n%s", t.Format.Syntax, grammar)
		function.Description = strings.TrimSpace(t.Description + "\n\n" + rule)
		b.request.Warn("a custom tool's grammar is shown to the model, but not enforced")
	}
	b.request.Chat.Tools = append(b.request.Chat.Tools, function)
	b.paths = append(b.paths, path)
	b.byName[function.GetName()] = clientTool{toolName: name, isCustom: t.Type == customTool}
}

// find returns the tool that a function stands for. A fallback endpoint can call a function that the request does not have.
func (b *toolbox) find(function string) clientTool {
	if t, known := b.byName[function]; known {
		return t
	}
	return clientTool{toolName: toolName{Name: function}}
}

func readToolChoice(value json.RawMessage, chat *batonv1.ChatRequest) error {
	if jsonbody.Absent(value) {
		return nil
	}
	if err := json.Unmarshal(value, &chat.ToolChoice); err == nil {
		return nil
	}
	var choice toolChoice
	err := json.Unmarshal(value, &choice)
	switch {
	case err == nil && (choice.Type == functionTool || choice.Type == customTool):
		// Naming a tool asks for exactly one call of it.
		chat.ToolChoice = formats.Required
		chat.AllowedTools = []string{choice.flat()}
		chat.ParallelToolCalls = new(false)
	case err == nil && choice.Type == "allowed_tools":
		chat.ToolChoice = choice.Mode
		for _, t := range choice.Tools {
			// A hosted tool has no name.
			if t.Name != "" {
				chat.AllowedTools = append(chat.AllowedTools, t.flat())
			}
		}
		if len(chat.GetAllowedTools()) == 0 {
			chat.ToolChoice = formats.None
		}
	default:
		return api.Invalid("tool_choice", `must be "auto", "none", "required", a function, a custom tool, or a list of allowed_tools`)
	}
	return nil
}
