package relay

import (
	"fmt"
	"regexp"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// toolName needs no quoting in any template's calls.
var toolName = regexp.MustCompile(`^[\w.:-]{1,128}$`)

// ownVariables are set for the template by Baton.
var ownVariables = []string{"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}

func checkChat(chat *batonv1.ChatRequest) error {
	if len(chat.GetMessages()) > MaxMessages {
		return TooMany("messages", MaxMessages)
	}
	calls := 0
	for i, message := range chat.GetMessages() {
		calls += len(message.GetToolCalls())
		if calls > MaxMessages {
			return Invalid("messages", fmt.Sprintf("may hold %d tool calls at most", MaxMessages))
		}
		if !slices.Contains([]string{"system", "developer", "user", "assistant", "tool"}, message.GetRole()) {
			return Invalid(fmt.Sprintf("messages[%d].role", i), fmt.Sprintf("must be system, developer, user, assistant or tool, not %.40q", message.GetRole()))
		}
		if len(message.GetToolCalls()) > 0 && message.GetRole() != "assistant" {
			return Invalid(fmt.Sprintf("messages[%d].tool_calls", i), "belongs only in an assistant's message")
		}
	}
	for _, name := range ownVariables {
		if chat.GetChatTemplateKwargs().GetFields()[name] != nil {
			return Invalid("chat_template_kwargs", "cannot set "+name)
		}
	}
	return checkTools(chat)
}

func checkTools(chat *batonv1.ChatRequest) error {
	if len(chat.GetTools()) > MaxTools || len(chat.GetAllowedTools()) > MaxTools {
		return TooMany("tools", MaxTools)
	}
	names := map[string]bool{}
	for i, tool := range chat.GetTools() {
		field := fmt.Sprintf("tools[%d].name", i)
		switch name := tool.GetName(); {
		case !toolName.MatchString(name):
			return Invalid(field, fmt.Sprintf("must be 1 to 128 letters, digits and _ . : -, not %.40q", name))
		case names[name]:
			return Invalid(field, fmt.Sprintf("repeats %q", name))
		}
		names[tool.GetName()] = true
	}
	for _, name := range chat.GetAllowedTools() {
		if !names[name] {
			return Invalid("tool_choice", fmt.Sprintf("allows %.40q, which is not among the tools", name))
		}
	}
	switch choice := chat.GetToolChoice(); {
	case !slices.Contains([]string{"", formats.Auto, formats.None, formats.Required}, choice):
		return Invalid("tool_choice", fmt.Sprintf("must be auto, none or required, not %.40q", choice))
	case choice == formats.Required && len(names) == 0:
		return Invalid("tool_choice", "requires a call, but there are no tools")
	}
	return nil
}
