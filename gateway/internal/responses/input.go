package responses

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/jsontree"
)

// inputReader turns a request's input items into a chat's messages. A reply is several items, and becomes one message.
type inputReader struct {
	request      *api.Request
	tools        *toolbox
	cacheOptions *jsonbody.Breakpoint
}

func (r inputReader) read(input json.RawMessage) error {
	asQuestion := func(string) inputItem { return inputItem{Role: "user", Content: input} }
	items, err := jsonbody.TextOrList(input, "input", api.MaxMessages, asQuestion)
	if err != nil {
		return err
	}
	for i, item := range items {
		precedesCall := i+1 < len(items) && slices.Contains([]string{functionCallItem, customCallItem}, items[i+1].Type)
		if err := r.readItem(item, fmt.Sprintf("input[%d]", i), precedesCall); err != nil {
			return err
		}
	}
	return nil
}

func (r inputReader) readItem(item inputItem, path string, precedesCall bool) error {
	switch kind := cmp.Or(item.Type, messageItem); {
	case kind == "item_reference" || item.Type == "" && item.Role == "" && item.ID != "":
		return r.skipReference(item, path, precedesCall)
	case kind == messageItem:
		return r.readMessage(item, path)
	case kind == reasoningItem:
		return r.readReasoning(item, path)
	case kind == functionCallItem || kind == customCallItem:
		return r.readCall(item, path)
	case kind == functionCallItem+"_output" || kind == customCallItem+"_output":
		result := r.add("tool")
		result.ToolCallId = item.CallID
		return r.readText(item.Output, path+".output", result)
	case kind == "additional_tools":
		return r.tools.add(item.Tools, path+".tools", nil)
	case strings.HasSuffix(kind, "_call") || strings.HasSuffix(kind, "_output") || strings.HasPrefix(kind, "mcp_") || kind == "program":
		r.request.Warn(fmt.Sprintf("the input items of type %.40q are left out, since Baton hosts no tools", kind))
		return nil
	default:
		return api.Unsupported(path+".type", fmt.Sprintf("it is %.40q, and Baton reads messages, reasoning, tool calls and their outputs", kind))
	}
}

// skipReference is for an item that a client names only by its id, as Vercel's SDK does unless it is told not to store.
// A tool loop can do without earlier reasoning and the words before a call. A conversation cannot do without its answers.
func (r inputReader) skipReference(item inputItem, path string, precedesCall bool) error {
	if !precedesCall && !strings.HasPrefix(item.ID, idPrefixes[reasoningItem]) {
		return api.Unsupported(path, "it refers to a stored item, and Baton stores none, so send the item itself; "+
			"in Vercel's AI SDK, set providerOptions.openai.store to false")
	}
	r.request.Warn("references to earlier reasoning and to the text before a call are left out, since Baton stores no items")
	return nil
}

func (r inputReader) add(role string) *batonv1.ChatMessage {
	message := &batonv1.ChatMessage{Role: role}
	r.request.Chat.Messages = append(r.request.Chat.Messages, message)
	return message
}

// reply returns the last message if that is the assistant's and can take another item, and otherwise a new one.
func (r inputReader) reply(canTake func(*batonv1.ChatMessage) bool) *batonv1.ChatMessage {
	messages := r.request.Chat.GetMessages()
	if last := len(messages) - 1; last >= 0 && messages[last].GetRole() == "assistant" && canTake(messages[last]) {
		return messages[last]
	}
	return r.add("assistant")
}

func hasNoContent(m *batonv1.ChatMessage) bool { return m.GetContent() == "" }

func (r inputReader) readMessage(item inputItem, path string) error {
	switch item.Role {
	case "assistant":
		return r.readText(item.Content, path+".content", r.reply(hasNoContent))
	case "system", "developer", "user":
		return r.readText(item.Content, path+".content", r.add(item.Role))
	default:
		return api.Invalid(path+".role", fmt.Sprintf("must be system, developer, user or assistant, not %.40q", item.Role))
	}
}

// readText sets a message's content.
func (r inputReader) readText(value json.RawMessage, path string, into *batonv1.ChatMessage) error {
	parts, err := jsonbody.TextOrList(value, path, api.MaxMessages, func(text string) inputPart { return inputPart{Type: "text", Text: text} })
	if err != nil {
		return err
	}
	texts := make([]string, len(parts))
	for i, part := range parts {
		switch {
		case strings.HasSuffix(part.Type, "text") || part.Type == "refusal":
			texts[i] = part.Text + part.Refusal
		case into.GetRole() == "tool":
			texts[i] = api.UnreadableResult
			r.request.Warn(fmt.Sprintf("a tool's output of type %.40q is left out, since Baton reads only text", part.Type))
		default:
			return api.Unsupported(path, fmt.Sprintf("it has a part of type %.40q, and Baton reads only text", part.Type))
		}
		into.CacheControl = cmp.Or(part.Breakpoint.Proto(r.cacheOptions), into.GetCacheControl())
	}
	into.Content = strings.Join(texts, "\n")
	return nil
}

// maxJoinedReasoning bounds the text that is copied when an item is added to a message's reasoning.
const maxJoinedReasoning = 64 << 10

func (r inputReader) readReasoning(item inputItem, path string) error {
	var full, summary batonv1.ChatMessage
	if err := cmp.Or(r.readText(item.Content, path+".content", &full), r.readText(item.Summary, path+".summary", &summary)); err != nil {
		return err
	}
	if text := cmp.Or(full.GetContent(), decodeReasoning(item.EncryptedContent), summary.GetContent()); text != "" {
		// Reasoning can also come between the calls of one reply.
		canTake := func(m *batonv1.ChatMessage) bool {
			return len(m.GetReasoning()) < maxJoinedReasoning && (m.GetContent() == "" || len(m.GetToolCalls()) > 0)
		}
		reply := r.reply(canTake)
		reply.Reasoning = strings.TrimPrefix(reply.GetReasoning()+"\n"+text, "\n")
	}
	return nil
}

// encodedPrefix tells Baton's encrypted_content from another server's, which it cannot read.
const encodedPrefix = "baton-v1:"

// encodeReasoning returns an item's encrypted_content. Some clients send back nothing else of their reasoning.
// It needs no encryption, since the client gets the same text in the clear.
func encodeReasoning(text string) string {
	return encodedPrefix + base64.StdEncoding.EncodeToString([]byte(text))
}

// decodeReasoning returns the empty string for what encodeReasoning did not write.
func decodeReasoning(content string) string {
	encoded, isOwn := strings.CutPrefix(content, encodedPrefix)
	text, err := base64.StdEncoding.DecodeString(encoded)
	if !isOwn || err != nil {
		return ""
	}
	return strings.ToValidUTF8(string(text), "\ufffd")
}

func (r inputReader) readCall(item inputItem, path string) error {
	call := &batonv1.ToolCall{Id: item.CallID, Name: item.flat()}
	message := r.reply(func(*batonv1.ChatMessage) bool { return true })
	message.ToolCalls = append(message.ToolCalls, call)
	if item.Type == customCallItem {
		call.Arguments = `{"input": ` + jsontree.Quote(item.Input) + "}"
		return nil
	}
	if jsonbody.Absent(item.Arguments) {
		return nil
	}
	return jsonbody.Decode(item.Arguments, path+".arguments", &call.Arguments)
}
