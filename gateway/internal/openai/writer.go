package openai

import (
	"bytes"
	"cmp"
	"encoding/json"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/sse"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// replyFormat is what a request decides about the shape of its reply.
type replyFormat struct {
	caller api.Caller
	// chat is set on /v1/chat/completions, and logprobs if the client asked for them.
	chat, logprobs bool
}

// reply returns the envelope of a completion or a chunk. Only the chat route has different object names for the two.
func (f replyFormat) reply(model, chatObject string, choices ...choice) reply {
	r := reply{ID: "cmpl-" + f.caller.RequestID, Object: "text_completion", Created: f.caller.Arrived.Unix(), Model: model, Choices: choices}
	if f.chat {
		r.ID = "chat" + r.ID
		r.Object = chatObject
	}
	return r
}

// logprobsOf advances textOffset, which counts the characters of the choice's text so far.
func (f replyFormat) logprobsOf(tokens []*batonv1.TokenLogprob, textOffset *int) *logprobs {
	switch {
	case !f.logprobs:
		return nil
	case f.chat:
		return &logprobs{Content: ChatLogprobs(tokens)}
	default:
		return textLogprobs(tokens, textOffset)
	}
}

// completion returns the reply to a non-streaming request.
func (f replyFormat) completion(completion *batonv1.Completion) reply {
	r := f.reply(completion.GetModel(), "chat.completion")
	for _, finished := range completion.GetChoices() {
		c := choice{
			Index:        finished.GetIndex(),
			FinishReason: new(finishReasons[finished.GetFinishReason()]),
			Logprobs:     f.logprobsOf(finished.GetLogprobs(), new(0)),
		}
		if f.chat {
			c.Message = messageOf(finished)
		} else {
			c.Text = new(finished.GetText())
		}
		r.Choices = append(r.Choices, c)
	}
	r.Usage = usageOf(completion.GetUsage())
	r.setRecord(completion.GetRecord())
	return r
}

func messageOf(c *batonv1.Choice) *replyMessage {
	m := new(replyMessage)
	m.Role = "assistant"
	m.ReasoningContent = c.GetReasoning()
	for _, call := range c.GetToolCalls() {
		m.ToolCalls = append(m.ToolCalls, newToolCall(call.GetId(), call.GetName(), call.GetArguments()))
	}
	// OpenAI gives a message that only calls tools a null content.
	if c.GetText() != "" || m.ToolCalls == nil {
		m.Content = new(c.GetText())
	}
	return m
}

// done is the data of a complete stream's last event.
const done = "[DONE]"

// streamWriter writes a request's events as OpenAI's chunks.
type streamWriter struct {
	events       *sse.Writer
	format       replyFormat
	includeUsage bool
	choices      map[int32]*streamedChoice
	// quoted is writeText's buffer.
	quoted []byte
}

// streamedChoice is what has been sent of one choice.
type streamedChoice struct {
	// started is set after its first chunk, and inToolCalls from its first tool call on.
	started, inToolCalls bool
	textOffset           int
	// logprobs wait for the choice's next chunk.
	logprobs []*batonv1.TokenLogprob
	// A chunk of plain text is its JSON string between prefix and suffix.
	prefix, suffix []byte
}

func newStreamWriter(events *sse.Writer, format replyFormat, includeUsage bool) *streamWriter {
	return &streamWriter{events: events, format: format, includeUsage: includeUsage, choices: map[int32]*streamedChoice{}}
}

// write is an api.Emit.
func (s *streamWriter) write(event *api.Event, more bool) (err error) {
	switch kind := event.GetKind().(type) {
	case *batonv1.Event_Delta:
		err = s.writeDelta(event.GetModel(), kind.Delta)
	case *batonv1.Event_Finish:
		s.writeFinish(event.GetModel(), kind.Finish)
	default:
		s.events.KeepAlive()
	}
	if err != nil {
		return err
	}
	return s.events.Flush(more)
}

func (s *streamWriter) choice(index int32) *streamedChoice {
	c := s.choices[index]
	if c == nil {
		c = new(streamedChoice)
		s.choices[index] = c
	}
	return c
}

// chunk returns a choice's next chunk. It adds the log probabilities that were waiting, and in the choice's first chunk the role.
func (s *streamWriter) chunk(model string, index int32, delta messageDelta) reply {
	streamed := s.choice(index)
	c := choice{Index: index}
	if len(streamed.logprobs) > 0 {
		c.Logprobs = s.format.logprobsOf(streamed.logprobs, &streamed.textOffset)
		streamed.logprobs = nil
	}
	if !streamed.started || !s.format.chat {
		delta.Content = cmp.Or(delta.Content, new(""))
	}
	if !streamed.started {
		streamed.started = true
		delta.Role = "assistant"
	}
	if s.format.chat {
		c.Delta = &delta
	} else {
		c.Text = delta.Content
	}
	return s.format.reply(model, "chat.completion.chunk", c)
}

// writeDelta gives each piece of a tool call a chunk of its own. It sends no empty chunk between such pieces,
// because SDKs take any other chunk for the end of the call.
func (s *streamWriter) writeDelta(model string, delta *batonv1.Delta) error {
	index := delta.GetIndex()
	streamed := s.choice(index)
	onlyText := len(streamed.logprobs)+len(delta.GetLogprobs())+len(delta.GetToolCalls())+len(delta.GetReasoning()) == 0
	if onlyText && streamed.started && !streamed.inToolCalls {
		return s.writeText(streamed, model, delta)
	}
	// SDKs that join a stream count the log probabilities of a choice's first chunk twice, so that chunk gets none.
	if s.format.chat && !streamed.started && len(delta.GetLogprobs()) > 0 {
		sse.JSON(s.events, "", s.chunk(model, index, messageDelta{}))
	}
	streamed.logprobs = append(streamed.logprobs, delta.GetLogprobs()...)
	streamed.inToolCalls = streamed.inToolCalls || len(delta.GetToolCalls()) > 0
	var pieces []messageDelta
	if !streamed.inToolCalls || !streamed.started || delta.GetText()+delta.GetReasoning() != "" {
		text := messageDelta{Content: new(delta.GetText())}
		text.ReasoningContent = delta.GetReasoning()
		pieces = append(pieces, text)
	}
	for _, piece := range delta.GetToolCalls() {
		call := newToolCall(piece.GetId(), piece.GetName(), piece.GetArguments())
		call.Index = new(piece.GetIndex())
		pieces = append(pieces, messageDelta{ToolCalls: []toolCall{call}})
	}
	for _, piece := range pieces {
		sse.JSON(s.events, "", s.chunk(model, index, piece))
	}
	return nil
}

// writeText is the path of nearly every token. Such chunks differ only in their text, so the rest is encoded once for each choice.
func (s *streamWriter) writeText(streamed *streamedChoice, model string, delta *batonv1.Delta) error {
	if streamed.prefix == nil {
		empty, err := json.Marshal(s.chunk(model, delta.GetIndex(), messageDelta{Content: new("")}))
		if err != nil {
			return err
		}
		// The text is the chunk's last string.
		at := bytes.LastIndex(empty, []byte(`""`))
		streamed.prefix = empty[:at]
		streamed.suffix = empty[at+len(`""`):]
	}
	// The only error is for invalid UTF-8, which is then replaced, as encoding/json does.
	s.quoted, _ = jsontext.AppendQuote(s.quoted[:0], delta.GetText())
	s.events.Event("", streamed.prefix, s.quoted, streamed.suffix)
	return nil
}

func (s *streamWriter) writeFinish(model string, finish *batonv1.Finish) {
	chunk := s.chunk(model, finish.GetIndex(), messageDelta{})
	chunk.Choices[0].FinishReason = new(finishReasons[finish.GetReason()])
	chunk.setRecord(finish.GetRecord())
	sse.JSON(s.events, "", chunk)
	if !finish.GetLast() {
		return
	}
	if s.includeUsage && finish.GetUsage() != nil {
		chunk.Choices = []choice{}
		chunk.Baton = nil
		chunk.Usage = usageOf(finish.GetUsage())
		sse.JSON(s.events, "", chunk)
	}
	s.events.Event("", []byte(done))
}

// fail ends a stream with an error and without [DONE], so that an answer that was cut off never looks complete.
func (s *streamWriter) fail(err *api.Error) {
	sse.JSON(s.events, "", errorReplyOf(err))
	// If the write fails, the client is gone.
	_ = s.events.Flush(false)
}
