package servers

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/baton/baton/services/output/jsontree"
)

// tokenizeRequest is the body of POST /tokenize, which both engines have.
type tokenizeRequest struct {
	Model    string
	Prompt   *string
	Start    bool `json:"add_special_tokens"`
	Messages []struct {
		Role, Content, Name string
		ReasoningContent    string `json:"reasoning_content"`
		Reasoning           string
		CallID              string `json:"tool_call_id"`
		Calls               []struct {
			ID, Type string
			Function struct{ Name, Arguments string }
		} `json:"tool_calls"`
	}
	Tools            []json.RawMessage
	GenerationPrompt *bool                      `json:"add_generation_prompt"`
	Variables        map[string]json.RawMessage `json:"chat_template_kwargs"`
}

func (s *Server) tokenize(w http.ResponseWriter, r *http.Request) {
	var body tokenizeRequest
	if _, ok := s.read(w, r, &body); !ok {
		return
	}
	if body.Prompt != nil {
		write(w, object{"tokens": s.model.encode(*body.Prompt)})
		return
	}
	text, err := s.model.render(body)
	if err != nil {
		refuse(w, err.Error())
		return
	}
	write(w, object{"tokens": s.model.encode(text)})
}

// render is the fake model's chat template.
func (m model) render(chat tokenizeRequest) (string, error) {
	var text strings.Builder
	if m.config.TaggedCalls && len(chat.Tools) > 0 {
		fmt.Fprintf(&text, "<turn><|system|>%s<|end|>", chat.Tools)
	}
	for _, message := range chat.Messages {
		if !slices.Contains(m.specials(), "<|"+message.Role+"|>") {
			return "", fmt.Errorf("the template knows no role %s", message.Role)
		}
		fmt.Fprintf(&text, "<turn><|%s|>%s", message.Role, message.Content)
		for _, call := range message.Calls {
			arguments, err := jsontree.Parse(call.Function.Arguments)
			if err != nil || !arguments.Is(jsontree.Object) {
				return "", fmt.Errorf("the arguments %s are no object", call.Function.Arguments)
			}
			if m.config.TaggedCalls {
				text.WriteString(taggedCall(call.Function.Name, arguments))
			}
		}
		text.WriteString("<|end|>")
	}
	if chat.GenerationPrompt != nil && !*chat.GenerationPrompt {
		return text.String(), nil
	}
	text.WriteString("<turn><|assistant|>")
	if m.config.Thinks {
		text.WriteString("<think>")
	}
	if m.config.Thinks && string(chat.Variables["enable_thinking"]) == "false" {
		text.WriteString("</think>")
	}
	return text.String(), nil
}

func taggedCall(name string, arguments *jsontree.Value) string {
	var tags []string
	for i, value := range arguments.Items {
		written := value.String()
		if value.Is(jsontree.String) {
			written = value.Text
		}
		tags = append(tags, "<parameter="+arguments.Keys[i]+">"+written+"</parameter>")
	}
	return "<call><function=" + name + ">" + strings.Join(tags, "") + "</function></call>"
}
