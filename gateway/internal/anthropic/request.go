package anthropic

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// translation builds the api.Request of a body.
type translation struct {
	request api.Request
	stream  bool
	// toolPaths has each tool's place in the body.
	toolPaths []string
}

func translate(from io.Reader) (*translation, error) {
	var b body
	err := jsonbody.Read(from, &b, func(fields jsonbody.Fields) error {
		return cmp.Or(fields.Refusal(), fields.CheckChatLengths())
	})
	if err != nil {
		return nil, err
	}
	if len(b.Messages) == 0 {
		return nil, api.Invalid("messages", "must not be empty")
	}
	chat := &batonv1.ChatRequest{Model: b.Model, Parameters: b.parameters(), CacheHints: b.Hints(), ServiceTier: b.ServiceTier}
	t := &translation{request: api.FromChat(chat), stream: b.Stream}
	for i, declared := range b.Tools {
		t.addTool(declared, fmt.Sprintf("tools[%d]", i))
	}
	if len(b.MCPServers) > 0 {
		t.request.Warn("mcp_servers are left out, since Baton hosts no tools")
	}
	if err := cmp.Or(t.readThinking(b), b.readToolChoice(chat), b.ReadVariables(chat), t.readSystem(b.System)); err != nil {
		return nil, err
	}
	for i, m := range b.Messages {
		if err := t.readMessage(m, fmt.Sprintf("messages[%d]", i)); err != nil {
			return nil, err
		}
	}
	if last := len(chat.GetMessages()) - 1; last >= 0 && chat.GetMessages()[last].GetRole() == "assistant" {
		chat.ContinueFinalMessage = len(chat.GetMessages()[last].GetToolCalls()) == 0
	}
	return t, nil
}

func (b body) parameters() *batonv1.Parameters {
	p := b.Parameters()
	p.MaxTokens = b.MaxTokens
	p.Stop = b.StopSequences
	if format := cmp.Or(b.OutputConfig.Format, b.OutputFormat); format != nil {
		p.ResponseFormat = &batonv1.ResponseFormat{Type: format.Type, Schema: jsonbody.Text(format.Schema)}
	}
	return p
}

func (b body) readToolChoice(chat *batonv1.ChatRequest) error {
	choice := b.ToolChoice
	switch choice.Type {
	case "", formats.Auto, formats.None:
		chat.ToolChoice = choice.Type
	case "any":
		chat.ToolChoice = formats.Required
	case "tool":
		chat.ToolChoice = formats.Required
		chat.AllowedTools = []string{choice.Name}
	default:
		return api.Invalid("tool_choice.type", fmt.Sprintf("must be auto, any, tool or none, not %.40q", choice.Type))
	}
	// Naming a tool asks for exactly one call of it.
	if choice.DisableParallelToolUse || choice.Type == "tool" {
		chat.ParallelToolCalls = new(false)
	}
	return nil
}

// readThinking sets the reasoning effort. Without thinking or an effort in the request, the model does what its template has by default.
func (t *translation) readThinking(b body) error {
	chat := t.request.Chat
	switch b.Thinking.Type {
	case "":
		chat.ReasoningEffort = b.OutputConfig.Effort
	case "disabled":
		chat.ReasoningEffort = "none"
	case "between_tools":
		chat.ReasoningEffort = "low"
	case "enabled", "adaptive":
		chat.ReasoningEffort = cmp.Or(b.OutputConfig.Effort, "medium")
	default:
		return api.Invalid("thinking.type", fmt.Sprintf("must be enabled, adaptive, between_tools or disabled, not %.40q", b.Thinking.Type))
	}
	if b.Thinking.BudgetTokens > 0 {
		t.request.Warn("thinking.budget_tokens is not enforced, so only max_tokens bounds the thinking")
	}
	return nil
}

func (t *translation) addTool(declared tool, path string) {
	if declared.Type != "" && declared.Type != "custom" {
		t.request.Warn(fmt.Sprintf("the tool of type %.40q is left out, since Baton takes only tools with an input_schema", declared.Type))
		return
	}
	t.toolPaths = append(t.toolPaths, path)
	t.request.Chat.Tools = append(t.request.Chat.Tools, &batonv1.Tool{
		Name: declared.Name, Description: declared.Description, Parameters: jsonbody.Text(declared.InputSchema),
		Strict: declared.Strict, CacheControl: declared.CacheControl.Proto(),
	})
}

func (t *translation) removeTool(name string) {
	chat := t.request.Chat
	if i := slices.IndexFunc(chat.GetTools(), func(known *batonv1.Tool) bool { return known.GetName() == name }); i >= 0 {
		chat.Tools = slices.Delete(chat.Tools, i, i+1)
		t.toolPaths = slices.Delete(t.toolPaths, i, i+1)
	}
}

// billingHeader matches the line with which Claude Code opens its system prompt. The line changes with every request,
// so with it no two requests would share a prefix.
var billingHeader = regexp.MustCompile(`^x-anthropic-billing-header:.*\n*`)

func (t *translation) readSystem(system json.RawMessage) error {
	blocks, err := readBlocks(system, "system")
	if err != nil {
		return err
	}
	for i := range blocks {
		blocks[i].Text = billingHeader.ReplaceAllString(blocks[i].Text, "")
	}
	return t.addMessages("system", blocks, "system")
}

func readBlocks(content json.RawMessage, path string) ([]inputBlock, error) {
	return jsonbody.TextOrList(content, path, api.MaxMessages, func(text string) inputBlock { return inputBlock{Type: textBlock, Text: text} })
}

func (t *translation) readMessage(m inputMessage, path string) error {
	if !slices.Contains([]string{"user", "assistant", "system"}, m.Role) {
		return api.Invalid(path+".role", fmt.Sprintf("must be user, assistant or system, not %.40q", m.Role))
	}
	blocks, err := readBlocks(m.Content, path+".content")
	if err != nil {
		return err
	}
	return t.addMessages(m.Role, blocks, path+".content")
}

// addMessages adds a message for each tool result among a turn's blocks, and then one for all its other blocks.
func (t *translation) addMessages(role string, blocks []inputBlock, path string) error {
	chat := t.request.Chat
	before := len(chat.GetMessages())
	turn := &batonv1.ChatMessage{Role: role}
	var texts, thoughts []string
	for i, b := range blocks {
		path := fmt.Sprintf("%s[%d]", path, i)
		switch text, isText := textOf(b); {
		case isText:
			texts = append(texts, text)
		case b.Type == thinkingBlock && role == "assistant":
			thoughts = append(thoughts, b.Thinking)
		case b.Type == toolUseBlock && role == "assistant":
			turn.ToolCalls = append(turn.ToolCalls, &batonv1.ToolCall{Id: b.ID, Name: b.Name, Arguments: jsonbody.Text(b.Input)})
		case b.Type == "tool_result" && role == "user":
			if err := t.addResult(b, path); err != nil {
				return err
			}
			continue
		default:
			if err := t.readOtherBlock(b, path); err != nil {
				return err
			}
		}
		turn.CacheControl = cmp.Or(b.CacheControl.Proto(), turn.GetCacheControl())
	}
	turn.Content = joinLines(texts)
	turn.Reasoning = joinLines(thoughts)
	hadResults := len(chat.GetMessages()) > before
	if turn.GetContent() != "" || role != "system" && !hadResults {
		chat.Messages = append(chat.Messages, turn)
	}
	if len(chat.GetMessages()) > api.MaxMessages || len(chat.GetTools()) > api.MaxTools {
		return api.Invalid("messages", fmt.Sprintf("may hold %d turns and results, and %d tools, at most", api.MaxMessages, api.MaxTools))
	}
	return nil
}

func joinLines(texts []string) string {
	return strings.Join(slices.DeleteFunc(texts, func(text string) bool { return text == "" }), "\n")
}

// textOf returns the text of a block that has some.
func textOf(b inputBlock) (text string, isText bool) {
	switch b.Type {
	case textBlock:
		return b.Text, true
	case "tool_reference":
		return "The tool " + b.ToolName + " can be called now.", true
	case "search_result":
		return nestedText(b.Title, b.Content)
	case "document":
		var source struct {
			Type, Data string
			Content    json.RawMessage
		}
		// A source of another shape is not text.
		_ = json.Unmarshal(b.Source, &source)
		if source.Type == "content" {
			return nestedText(b.Title, source.Content)
		}
		return joinLines([]string{b.Title, source.Data}), source.Type == textBlock
	default:
		return "", false
	}
}

// nestedText is textOf for a title and a list of blocks, which must all be text blocks.
func nestedText(title string, content json.RawMessage) (text string, isText bool) {
	blocks, err := readBlocks(content, "content")
	texts := []string{title}
	for _, b := range blocks {
		if b.Type != textBlock {
			return "", false
		}
		texts = append(texts, b.Text)
	}
	return joinLines(texts), err == nil
}

func (t *translation) addResult(result inputBlock, path string) error {
	blocks, err := readBlocks(result.Content, path+".content")
	if err != nil {
		return err
	}
	m := &batonv1.ChatMessage{Role: "tool", ToolCallId: result.ToolUseID, CacheControl: result.CacheControl.Proto()}
	var texts []string
	for _, b := range blocks {
		text, isText := textOf(b)
		if !isText {
			text = api.UnreadableResult
			t.request.Warn(fmt.Sprintf("a tool's result of type %.40q is left out, since Baton reads only text", b.Type))
		}
		texts = append(texts, text)
		m.CacheControl = cmp.Or(m.GetCacheControl(), b.CacheControl.Proto())
	}
	m.Content = joinLines(texts)
	// A chat has no flag for a call that failed.
	if result.IsError {
		m.Content = "Error: " + m.GetContent()
	}
	t.request.Chat.Messages = append(t.request.Chat.Messages, m)
	return nil
}

// readOtherBlock is for a block that adds nothing to its message.
func (t *translation) readOtherBlock(b inputBlock, path string) error {
	switch {
	case b.Type == "tool_addition":
		// The model sees every tool from the start, so only a new definition changes anything.
		if definition := b.Tool.Definition; definition != nil {
			t.removeTool(definition.Name)
			t.addTool(*definition, path+".tool.definition")
		}
	case b.Type == "tool_removal":
		t.removeTool(b.Tool.Name)
	case b.Type == "redacted_thinking" || strings.HasSuffix(b.Type, "_tool_use") || strings.HasSuffix(b.Type, "_tool_result"):
		t.request.Warn(fmt.Sprintf("the blocks of type %.40q are left out, since only Anthropic's own servers can read them", b.Type))
	default:
		return api.Unsupported(path, fmt.Sprintf("it has the type %.40q, and Baton reads only text, the assistant's thinking and tool_use, "+
			"and the user's tool_result", b.Type))
	}
	return nil
}

var fieldNames = map[string]string{
	"stop": "stop_sequences", "response_format": "output_config.format", "continue_final_message": "a final assistant message",
}

// renameField returns the error with the name that its field has in the client's body.
func (t *translation) renameField(failure error) *api.Error {
	err := api.AsError(failure)
	err.Rename(strings.Replace(cmp.Or(fieldNames[err.Field], err.Field), ".parameters", ".input_schema", 1))
	err.RenameTool(t.toolPaths)
	return err
}
