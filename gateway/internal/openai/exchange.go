package openai

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// exchange writes one reply.
type exchange struct {
	w            http.ResponseWriter
	caller       relay.Caller
	chat         bool
	logprobs     bool
	includeUsage bool
	// keepAlive is the comment that breaks a silence.
	keepAlive string
	// streaming is set once the status has gone out.
	streaming bool
	answers   map[int32]*streamed
	// unsent is events that wait for those right behind them.
	unsent []byte
}

// streamed is what has been sent of one answer.
type streamed struct {
	begun, calling bool
	offset         int
	// logprobs wait for the next chunk.
	logprobs []*batonv1.TokenLogprob
	// A chunk of plain text is its JSON string between these two.
	before, after []byte
}

// keepAliveFor ends the comment with a blank line only for fetch(), whose readers often cut a stream
// at blank lines. Older versions of openai-go take such a line for an event without JSON, and fail.
func keepAliveFor(r *http.Request) string {
	if r.Header.Get("Sec-Fetch-Mode") != "" {
		return ": keep-alive\n\n"
	}
	return ": keep-alive\n"
}

func (x *exchange) reply(model, chatObject string, choices ...choice) reply {
	r := reply{ID: "cmpl-" + x.caller.RequestID, Object: "text_completion", Created: x.caller.Arrived.Unix(), Model: model, Choices: choices}
	if x.chat {
		r.ID, r.Object = "chat"+r.ID, chatObject
	}
	return r
}

func (x *exchange) logprobsOf(tokens []*batonv1.TokenLogprob, offset *int) *logprobs {
	switch {
	case !x.logprobs:
		return nil
	case x.chat:
		return chatLogprobs(tokens)
	default:
		return textLogprobs(tokens, offset)
	}
}

func (x *exchange) whole(completion *batonv1.Completion) {
	r := x.reply(completion.GetModel(), "chat.completion")
	for _, answer := range completion.GetChoices() {
		c := choice{Index: answer.GetIndex(), FinishReason: new(finishReasons[answer.GetFinishReason()]), Logprobs: x.logprobsOf(answer.GetLogprobs(), new(0))}
		c.Text = new(answer.GetText())
		if x.chat {
			c.Message = &wholeTurn{Content: c.Text, turn: turn{Role: "assistant", thought: thought{ReasoningContent: answer.GetReasoning()}}}
			for _, call := range answer.GetToolCalls() {
				c.Message.ToolCalls = append(c.Message.ToolCalls, newToolCall(call.GetId(), call.GetName(), call.GetArguments()))
			}
			c.Text = nil
			if answer.GetText() == "" && c.Message.ToolCalls != nil {
				c.Message.Content = nil
			}
		}
		r.Choices = append(r.Choices, c)
	}
	r.Usage = usageOf(completion.GetUsage())
	r.setRecord(completion.GetRecord())
	relay.SetTiming(x.w.Header(), completion.GetRecord())
	respond(x.w, http.StatusOK, r)
}

func (x *exchange) stream(event *batonv1.Event, more bool) (err error) {
	const mostUnsent = 16 << 10
	if !x.streaming {
		x.streaming, x.answers = true, map[int32]*streamed{}
		x.w.Header().Set("Content-Type", "text/event-stream")
		x.w.Header().Set("Cache-Control", "no-cache")
		x.w.Header().Set("X-Accel-Buffering", "no")
	}
	switch kind := event.GetKind().(type) {
	case *batonv1.Event_Delta:
		err = x.sendDelta(event.GetModel(), kind.Delta)
	case *batonv1.Event_Finish:
		err = x.sendFinish(event.GetModel(), kind.Finish)
	default:
		x.unsent = append(x.unsent, x.keepAlive...)
	}
	if err != nil || more && len(x.unsent) < mostUnsent {
		return err
	}
	return x.flush()
}

func (x *exchange) answer(index int32) *streamed {
	if x.answers[index] == nil {
		x.answers[index] = new(streamed)
	}
	return x.answers[index]
}

// chunk puts the role into an answer's first.
func (x *exchange) chunk(model string, index int32, t turn) reply {
	a, c := x.answer(index), choice{Index: index}
	if len(a.logprobs) > 0 {
		c.Logprobs, a.logprobs = x.logprobsOf(a.logprobs, &a.offset), nil
	}
	if !a.begun || !x.chat {
		t.Content = cmp.Or(t.Content, new(""))
	}
	if !a.begun {
		a.begun, t.Role = true, "assistant"
	}
	if x.chat {
		c.Delta = &t
	} else {
		c.Text = t.Content
	}
	return x.reply(model, "chat.completion.chunk", c)
}

// sendDelta gives each piece of a call a chunk of its own, and sends no empty chunk among those:
// SDKs take any other chunk for the end of the call.
func (x *exchange) sendDelta(model string, delta *batonv1.Delta) error {
	a := x.answer(delta.GetIndex())
	if a.begun && !a.calling && len(a.logprobs)+len(delta.GetLogprobs())+len(delta.GetToolCalls())+len(delta.GetReasoning()) == 0 {
		return x.sendText(model, delta.GetIndex(), delta.GetText())
	}
	// SDKs that join a stream count the log probabilities of an answer's first chunk twice.
	if x.chat && !a.begun && len(delta.GetLogprobs()) > 0 {
		if err := sendEvent(x, x.chunk(model, delta.GetIndex(), turn{})); err != nil {
			return err
		}
	}
	a.logprobs = append(a.logprobs, delta.GetLogprobs()...)
	a.calling = a.calling || len(delta.GetToolCalls()) > 0
	var turns []turn
	if !a.calling || !a.begun || delta.GetText()+delta.GetReasoning() != "" {
		turns = append(turns, turn{Content: new(delta.GetText()), thought: thought{ReasoningContent: delta.GetReasoning()}})
	}
	for _, piece := range delta.GetToolCalls() {
		call := newToolCall(piece.GetId(), piece.GetName(), piece.GetArguments())
		call.Index = new(piece.GetIndex())
		turns = append(turns, turn{ToolCalls: []toolCall{call}})
	}
	for _, t := range turns {
		if err := sendEvent(x, x.chunk(model, delta.GetIndex(), t)); err != nil {
			return err
		}
	}
	return nil
}

// sendText is for nearly every token, and encodes the rest of their chunk only once.
func (x *exchange) sendText(model string, index int32, text string) error {
	a := x.answers[index]
	if a.before == nil {
		empty, err := json.Marshal(x.chunk(model, index, turn{Content: new("")}))
		if err != nil {
			return err
		}
		// No string comes after the text.
		at := bytes.LastIndex(empty, []byte(`""`))
		a.before, a.after = empty[:at], empty[at+len(`""`):]
	}
	quoted, err := json.Marshal(text)
	x.addEvent(a.before, quoted, a.after)
	return err
}

func (x *exchange) sendFinish(model string, finish *batonv1.Finish) error {
	chunk := x.chunk(model, finish.GetIndex(), turn{})
	chunk.Choices[0].FinishReason = new(finishReasons[finish.GetReason()])
	chunk.setRecord(finish.GetRecord())
	if err := sendEvent(x, chunk); err != nil || !finish.GetLast() {
		return err
	}
	if x.includeUsage && finish.GetUsage() != nil {
		chunk.Choices, chunk.Baton, chunk.Usage = []choice{}, nil, usageOf(finish.GetUsage())
		if err := sendEvent(x, chunk); err != nil {
			return err
		}
	}
	x.addEvent([]byte(done))
	return nil
}

// done is the data of a whole stream's last event.
const done = "[DONE]"

// fail ends a stream without done, so that a cut-off answer never looks complete.
func (x *exchange) fail(err error) {
	if x.streaming {
		_ = sendEvent(x, failureOf(relay.AsError(err)))
		_ = x.flush()
	} else {
		Fail(x.w, err)
	}
}

func sendEvent[P payload](x *exchange, p P) error {
	data, err := json.Marshal(p)
	if err == nil {
		x.addEvent(data)
	}
	return err
}

func (x *exchange) addEvent(data ...[]byte) {
	x.unsent = append(x.unsent, "data: "...)
	for _, part := range data {
		x.unsent = append(x.unsent, part...)
	}
	x.unsent = append(x.unsent, "\n\n"...)
}

func (x *exchange) flush() error {
	_, err := x.w.Write(x.unsent)
	x.unsent = x.unsent[:0]
	if err != nil {
		return err
	}
	return http.NewResponseController(x.w).Flush()
}
