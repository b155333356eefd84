package inprocess

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// This file puts a request for chat completions into the Responses and Messages APIs, and reads their replies as strictly as a client may.

type members map[string]json.RawMessage

func jsonOf[T any](value T) json.RawMessage { return testkit.Must(json.Marshal(value)) }

func (m members) rename(from, to string) {
	if m[from] != nil {
		m[to] = m[from]
		delete(m, from)
	}
}

type chatBody struct {
	Messages []struct {
		Role    string
		Content json.RawMessage
		CallID  string `json:"tool_call_id"`
		Calls   []struct {
			ID       string
			Function struct{ Name, Arguments string }
		} `json:"tool_calls"`
	}
	Tools  []struct{ Function members }
	Format struct {
		Type   string
		Schema members `json:"json_schema"`
	} `json:"response_format"`
}

// chatOfAsk returns nil members if the request is no chat, or has any of the fields.
func chatOfAsk(t *testing.T, a ask, inexpressible ...string) (members, chatBody) {
	text := object(a.both, a.parameters, a.openai)
	m := decode[members](t, text)
	if !a.isChat() || slices.ContainsFunc(inexpressible, func(name string) bool { return m[name] != nil }) {
		return nil, chatBody{}
	}
	m.rename("max_completion_tokens", "max_tokens")
	delete(m, "response_format")
	return m, decode[chatBody](t, text)
}

func namedChoice(m members) json.RawMessage {
	var choice struct{ Function members }
	_ = json.Unmarshal(m["tool_choice"], &choice)
	return choice.Function["name"]
}

func asResponses(t *testing.T, a ask) members {
	m, chat := chatOfAsk(t, a, "n", "continue_final_message")
	if m == nil {
		return nil
	}
	var input, tools []members
	for _, message := range chat.Messages {
		switch {
		case message.Role == "tool":
			input = append(input, members{"type": jsonOf("function_call_output"), "call_id": jsonOf(message.CallID), "output": message.Content})
		case message.Calls == nil:
			input = append(input, members{"role": jsonOf(message.Role), "content": message.Content})
		}
		for _, call := range message.Calls {
			input = append(input, members{
				"type": jsonOf("function_call"), "call_id": jsonOf(call.ID), "name": jsonOf(call.Function.Name),
				"arguments": jsonOf(call.Function.Arguments),
			})
		}
	}
	for _, tool := range chat.Tools {
		tool.Function["type"] = jsonOf("function")
		tools = append(tools, tool.Function)
	}
	delete(m, "messages")
	m["input"] = jsonOf(input)
	m["tools"] = jsonOf(tools)
	m.rename("max_tokens", "max_output_tokens")
	if name := namedChoice(m); name != nil {
		m["tool_choice"] = jsonOf(members{"type": jsonOf("function"), "name": name})
	}
	if chat.Format.Type != "" {
		m["text"] = jsonOf(members{"format": jsonOf(members{"type": jsonOf(chat.Format.Type), "schema": chat.Format.Schema["schema"]})})
	}
	return m
}

func asMessages(t *testing.T, a ask) members {
	m, chat := chatOfAsk(t, a, "n", "logprobs")
	if m == nil {
		return nil
	}
	var messages, tools []members
	for _, message := range chat.Messages {
		role, content := message.Role, message.Content
		var blocks []members
		for _, call := range message.Calls {
			input := json.RawMessage(cmp.Or(call.Function.Arguments, "{}"))
			blocks = append(blocks, members{"type": jsonOf("tool_use"), "id": jsonOf(call.ID), "name": jsonOf(call.Function.Name), "input": input})
		}
		switch role {
		case "tool":
			role = "user"
			blocks = []members{{"type": jsonOf("tool_result"), "tool_use_id": jsonOf(message.CallID), "content": content}}
		case "developer":
			return nil
		}
		if blocks != nil {
			content = jsonOf(blocks)
		}
		messages = append(messages, members{"role": jsonOf(role), "content": content})
	}
	// This API continues a final assistant message unasked, and no other.
	if m["continue_final_message"] != nil && chat.Messages[len(messages)-1].Role != "assistant" {
		return nil
	}
	for _, tool := range chat.Tools {
		tool.Function.rename("parameters", "input_schema")
		tools = append(tools, tool.Function)
	}
	m["messages"] = jsonOf(messages)
	m["tools"] = jsonOf(tools)
	m.rename("stop", "stop_sequences")
	if stop := m["stop_sequences"]; stop != nil && stop[0] == '"' {
		m["stop_sequences"] = jsonOf([]json.RawMessage{stop})
	}
	choice := members{"disable_parallel_tool_use": jsonOf(string(m["parallel_tool_calls"]) == "false"), "name": namedChoice(m)}
	switch given := string(m["tool_choice"]); {
	case choice["name"] != nil:
		choice["type"] = jsonOf("tool")
	case given != "":
		choice["type"] = json.RawMessage(strings.Replace(given, "required", "any", 1))
	}
	m["tool_choice"] = jsonOf(choice)
	if chat.Format.Type != "" {
		m["output_config"] = jsonOf(members{"format": jsonOf(members{"type": jsonOf(chat.Format.Type), "schema": chat.Format.Schema["schema"]})})
	}
	return m
}

// sendTo returns the JSON of a reply, or of each of its events.
func sendTo(t *testing.T, c *cluster, path string, body members, key string, streams bool) (o outcome, bodies []string) {
	body["stream"] = jsonOf(streams)
	reply := c.send(http.MethodPost, path, string(jsonOf(body)), key)
	wantHeaders(t, reply.header.Get, !streams && reply.status == http.StatusOK)
	o.Status = reply.status
	o.RetryAfter = reply.header.Get("Retry-After") != ""
	if streams && reply.status == http.StatusOK {
		return o, reply.events()
	}
	return o, []string{reply.body}
}

// chatNames turns the names of fields in an error into those of chat completions.
var chatNames = strings.NewReplacer("input_schema", "parameters", "input", "messages", "max_output_tokens", "max_tokens",
	"text.format", "response_format", "output_config.format", "response_format", "stop_sequences", "stop")

func recordIn(t *testing.T, text json.RawMessage) *batonv1.Record {
	record := new(batonv1.Record)
	check(t, protojson.Unmarshal(text, record))
	return record
}

func wantOrder(t *testing.T, types []string, pattern string) {
	t.Helper()
	if got := strings.Join(types, " ") + " "; !regexp.MustCompile("^" + pattern + "$").MatchString(got) {
		t.Errorf("the events are out of order: %s", got)
	}
}

type responseItem struct {
	ID, Type, Status, Name, Arguments, Input string
	CallID                                   string `json:"call_id"`
	Content, Summary                         []struct {
		Text     string
		Logprobs []struct {
			Bytes   []byte
			Logprob float64
			Top     []struct{} `json:"top_logprobs"`
		}
	}
}

func (i responseItem) text() string {
	text := i.Arguments + i.Input
	for _, part := range slices.Concat(i.Content, i.Summary) {
		text += part.Text
	}
	return text
}

type response struct {
	Model, Status string
	Output        []responseItem
	Usage         struct {
		Input  int32 `json:"input_tokens"`
		Output int32 `json:"output_tokens"`
	}
	Baton json.RawMessage
	Error struct{ Message, Param string }
}

const responseEvents = `created in_progress (output_item.added (` +
	`content_part.added (output_text.delta )*output_text.done content_part.done |` +
	`content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done |` +
	`reasoning_summary_part.added (reasoning_summary_text.delta )+reasoning_summary_text.done reasoning_summary_part.done |` +
	`(function_call_arguments.delta )*function_call_arguments.done |(custom_tool_call_input.delta )*custom_tool_call_input.done ` +
	`)output_item.done )+(completed|incomplete) `

// joinResponse checks a stream's order and numbers, and that its deltas add up to the response of its last event.
func joinResponse(t *testing.T, bodies []string) (last response) {
	var types, ids, texts []string
	for i, body := range bodies {
		e := decode[struct {
			Type, Delta string
			Number      int    `json:"sequence_number"`
			Index       int    `json:"output_index"`
			ItemID      string `json:"item_id"`
			Item        responseItem
			Response    response
		}](t, body)
		types = append(types, strings.TrimPrefix(e.Type, "response."))
		if e.Type == "response.output_item.added" {
			ids = append(ids, e.Item.ID)
			texts = append(texts, e.Item.text())
		}
		if id := cmp.Or(e.ItemID, e.Item.ID); id != "" {
			texts[e.Index] += e.Delta
			if id != ids[e.Index] || e.Index != len(ids)-1 {
				t.Errorf("%s is not about the open item", body)
			}
		}
		if e.Number != i {
			t.Errorf("event %d is %s", i, body)
		}
		last = e.Response
	}
	if last.Status == "failed" {
		wantOrder(t, types, ".* error failed ")
		return last
	}
	wantOrder(t, types, responseEvents)
	if !slices.EqualFunc(last.Output, texts, func(i responseItem, text string) bool { return i.text() == text }) {
		t.Errorf("the deltas give %q, and the response has %+v", texts, last.Output)
	}
	return last
}

func overResponses(t *testing.T, c *cluster, a ask, streams bool) outcome {
	o, bodies := sendTo(t, c, "/v1/responses", asResponses(t, a), a.key, streams)
	r := decode[response](t, bodies[0])
	if len(bodies) > 1 {
		r = joinResponse(t, bodies)
	}
	o.Error, o.field = r.Error.Message, chatNames.Replace(r.Error.Param)
	if o.Error != "" {
		return o
	}
	o.Model, o.Prompt, o.Output, o.record = r.Model, r.Usage.Input, r.Usage.Output, recordIn(t, r.Baton)
	s := o.answer(0)
	s.Finish = "stop"
	for _, item := range r.Output {
		switch item.Type {
		case "reasoning":
			s.Reasoning += item.text()
		case "message":
			s.Text += item.text()
			for _, l := range item.Content[0].Logprobs {
				s.addLogprob(string(l.Bytes), l.Logprob, len(l.Top))
			}
		default:
			s.addCall(t, len(s.Calls), item.CallID, item.Name, item.text())
			s.Finish = "tool_calls"
		}
	}
	if r.Status == "incomplete" {
		s.Finish = "length"
	}
	return o
}

type messageBlock struct {
	Type, Text, Thinking, ID, Name string
	Input                          json.RawMessage
	Partial                        string `json:"partial_json"`
	StopReason                     string `json:"stop_reason"`
}

type message struct {
	Model      string
	Content    []messageBlock
	StopReason string `json:"stop_reason"`
	Usage      struct {
		Input  int32 `json:"input_tokens"`
		Cached int32 `json:"cache_read_input_tokens"`
		Output int32 `json:"output_tokens"`
	}
	Baton json.RawMessage
	Error struct{ Type, Message string }
}

func joinMessage(t *testing.T, bodies []string) (m message) {
	var types []string
	for _, body := range bodies {
		e := decode[struct {
			message
			Type    string
			Index   int
			Message message
			Block   messageBlock `json:"content_block"`
			Delta   messageBlock
		}](t, body)
		types = append(types, cmp.Or(e.Delta.Type, strings.TrimPrefix(e.Type, "content_block_")))
		switch e.Type {
		case "message_start":
			m = e.Message
		case "content_block_start":
			e.Block.Input = nil
			m.Content = append(m.Content, e.Block)
		case "content_block_delta":
			b := &m.Content[e.Index]
			b.Text, b.Thinking, b.Input = b.Text+e.Delta.Text, b.Thinking+e.Delta.Thinking, append(b.Input, e.Delta.Partial...)
		case "message_delta":
			if m.Usage.Input != 0 && m.Usage.Input != e.Usage.Input {
				t.Errorf("the message began with %+v, and ends with %s", m.Usage, body)
			}
			m.StopReason, m.Usage, m.Baton = e.Delta.StopReason, e.Usage, e.Baton
		case "error":
			return e.message
		}
	}
	types = slices.DeleteFunc(types, func(name string) bool { return name == "ping" })
	wantOrder(t, types, `message_start (start ((text_delta )+|(thinking_delta )+signature_delta |(input_json_delta )*)stop )*`+
		`message_delta message_stop `)
	return m
}

var fieldInError = regexp.MustCompile(`^(messages|tools|tool_choice|logit_bias|temperature|m.._tokens|stop|chat_template_kwargs|` +
	`response_format)[^ :]*`)

func overMessages(t *testing.T, c *cluster, a ask, streams bool) outcome {
	o, bodies := sendTo(t, c, "/v1/messages", asMessages(t, a), a.key, streams)
	m := decode[message](t, bodies[0])
	if streams && o.Status == http.StatusOK {
		m = joinMessage(t, bodies)
	}
	if m.Error.Type != "" {
		// This API's errors name a field only in their text.
		o.Error, o.field = m.Error.Message, fieldInError.FindString(chatNames.Replace(m.Error.Message))
		o.unnamedField = o.field == ""
		return o
	}
	o.Model, o.Prompt, o.Output, o.record = m.Model, m.Usage.Input+m.Usage.Cached, m.Usage.Output, recordIn(t, m.Baton)
	s := o.answer(0)
	s.Finish = map[string]string{"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[m.StopReason]
	for _, b := range m.Content {
		s.Text += b.Text
		s.Reasoning += b.Thinking
		if b.Type == "tool_use" {
			s.addCall(t, len(s.Calls), b.ID, b.Name, string(b.Input))
		}
	}
	o.parsedArguments = !streams && s.Calls != nil
	return o
}

func TestMostFeaturesCanBeAskedOfTheResponsesAndMessagesAPIs(t *testing.T) {
	var responses, messages []string
	for _, feature := range features {
		if feature.isChat() && asResponses(t, feature.ask) == nil {
			responses = append(responses, feature.name)
		}
		if feature.isChat() && asMessages(t, feature.ask) == nil {
			messages = append(messages, feature.name)
		}
	}
	const want = `["n" "a continued message" "nothing to continue" "zero n" "too many answers"] ` +
		`["null content" "n" "logprobs" "nothing to continue" "zero n" "too many answers"]`
	if got := fmt.Sprintf("%q %q", responses, messages); got != want {
		t.Errorf("the two APIs are not asked for %s", got)
	}
}
