package api

import (
	"fmt"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// A few bytes of a body can take hundreds once parsed. So each large body is first outlined, in one quick pass that allocates next to
// nothing, and is parsed only if its outline is within these limits.
const (
	// OutlinedBytes is the size up to which a body is too small to exceed any of them.
	OutlinedBytes = 16 << 10
	// maxValues leaves room for a logit_bias over the largest vocabularies.
	maxValues         = 300_000
	maxTemplateValues = 16_384
	maxEmbeddedValues = 131_072
)

// FieldOutline counts what one top-level field of a body holds, in JSON or in protobuf.
type FieldOutline struct {
	Name string
	// Items is the field's length, if it is a list.
	Items int
	// Values counts the objects, lists, strings and numbers in the field, at any depth.
	Values int
	// Numbers counts those of the values that are in lists of only numbers, and LongestList is the longest such list.
	Numbers, LongestList int
}

// Outline counts what a body holds.
type Outline struct {
	Model string
	// Values leaves out the prompts' token ids, which take little memory.
	Values int
	// LongestPrompt is the most token ids that one prompt has.
	LongestPrompt int
}

// Add takes in a field, and refuses it if it exceeds a limit.
func (o *Outline) Add(field FieldOutline) error {
	o.Values += 1 + field.Values
	if slices.Contains([]string{"prompt", "prompts", "prompt_token_ids", "promptTokenIds"}, field.Name) {
		o.Values -= field.Numbers
		o.LongestPrompt = max(o.LongestPrompt, field.LongestList)
	}
	isTemplateVariables := field.Name == "chat_template_kwargs" || field.Name == "chatTemplateKwargs"
	switch {
	case field.Name == "messages" && field.Items > MaxMessages:
		return TooMany(field.Name, MaxMessages)
	case field.Name == "tools" && field.Items > MaxTools:
		return TooMany(field.Name, MaxTools)
	case isTemplateVariables && field.Values > maxTemplateValues:
		return Invalid("chat_template_kwargs", fmt.Sprintf("may hold %d values at most; send long data as a string", maxTemplateValues))
	case o.Values > maxValues:
		return Invalid(field.Name, fmt.Sprintf("is too large: a request may hold %d values at most, besides a prompt's token ids", maxValues))
	default:
		return nil
	}
}

// Admit lets a body with this outline be parsed, unless a prompt is too long or there is no memory for that.
func (o *Outline) Admit(backend Backend, caller Caller) error {
	if o.LongestPrompt > 0 {
		if err := backend.CheckLength(o.Model, o.LongestPrompt); err != nil {
			return err
		}
	}
	return caller.Permit.AddValues(o.Values)
}

// validateEmbeddedJSON bounds the JSON that a chat has inside strings, which no outline sees, and which a worker parses for its template.
func validateEmbeddedJSON(chat *batonv1.ChatRequest) error {
	values := 0
	for _, tool := range chat.GetTools() {
		values += countValues(tool.GetParameters())
	}
	field := "tools"
	for _, message := range chat.GetMessages() {
		for _, call := range message.GetToolCalls() {
			if values <= maxEmbeddedValues {
				field = "messages"
				values += countValues(call.GetArguments())
			}
		}
	}
	if values > maxEmbeddedValues {
		return Invalid(field, fmt.Sprintf("are too large: tools' parameters and calls' arguments may hold %d values at most", maxEmbeddedValues))
	}
	return nil
}

// countValues counts a JSON text's commas and opening brackets, apart from those in strings.
func countValues(text string) (values int) {
	inString := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case !inString && (c == ',' || c == '[' || c == '{'):
			values++
		}
	}
	return values
}
