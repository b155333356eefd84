package chat

import (
	"cmp"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// genericCalls is the tool-call format for templates that have no usable one of their own. The prompt teaches it to the model.
//
// All calls go in one JSON list, because even a small model knows how to end a list. Given a tag for each call, it keeps
// repeating the call.
var genericCalls = &batonv1.CallForm{
	Trigger:   "<tool_call>",
	Open:      `[{"name": "`,
	Middle:    `", "arguments": `,
	Between:   `}, {"name": "`,
	Close:     "}]</tool_call>",
	AfterText: true,
}

// genericTags are the tags of the generic format and of its instructions.
var genericTags = []string{"<tool_call>", "</tool_call>", "<tools>", "</tools>"}

// noCallNow ends the prompt if tool_choice is "none". Without it, or if it mentions calls, a small model tries to call all the same.
const noCallNow = "Tell me the answer in plain words."

// These are the placeholders in the call that shows a model its format.
const exampleName, exampleKey, exampleValue = "function_name", "argument_name", "value"

var genericExample = callsInGenericFormat(&batonv1.ToolCall{Name: exampleName, Arguments: `{"` + exampleKey + `": "` + exampleValue + `"}`})

// toolInstructions returns the text that describes the tools to the model, with an example of a call.
func toolInstructions(tools []*batonv1.Tool, example string) string {
	lines := []string{"You can call these functions:", "<tools>"}
	for _, tool := range tools {
		lines = append(lines, toolJSON(tool))
	}
	lines = append(lines,
		"</tools>",
		"If none is needed, answer in plain text. Do not repeat a call. To call functions, list the calls in this form:",
		example,
	)
	return strings.Join(lines, "\n")
}

func callsInGenericFormat(calls ...*batonv1.ToolCall) string {
	if len(calls) == 0 {
		return ""
	}
	texts := make([]string, len(calls))
	for i, call := range calls {
		texts[i] = call.GetName() + genericCalls.GetMiddle() + argumentsJSON(call)
	}
	return genericCalls.GetTrigger() + genericCalls.GetOpen() + strings.Join(texts, genericCalls.GetBetween()) + genericCalls.GetClose()
}

func callsAsProse(calls []*batonv1.ToolCall) string {
	lines := make([]string, len(calls))
	for i, call := range calls {
		lines[i] = "I will ask " + call.GetName() + " about " + argumentsJSON(call) + "."
	}
	return strings.Join(lines, "\n")
}

// resultsAsText returns the content of the user turn that stands in for tool messages.
func resultsAsText(results []*batonv1.ChatMessage) string {
	var texts []string
	for _, result := range results {
		name := cmp.Or(result.GetName(), "the function")
		texts = append(texts, "The call to "+name+" has been made, and returned:\n"+result.GetContent()+"\n")
	}
	return strings.Join(texts, "\n")
}
