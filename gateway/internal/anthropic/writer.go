package anthropic

import (
	"cmp"
	"encoding/json"
	"strings"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/record"
	"github.com/baton/baton/gateway/internal/sse"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// signature is that of every thinking block. Clients drop a block without one, and Baton has nothing to verify.
const signature = "baton"

// writer builds the message from a request's events.
type writer struct {
	// events is nil unless the client asked for a stream.
	events  *sse.Writer
	message message
	started bool
	// open is the block that has begun and not ended, or nil. text is its text, its thinking or its input so far.
	open *block
	text strings.Builder
	// calls counts the tool calls so far.
	calls int32
}

// write is an api.Emit.
func (w *writer) write(e *api.Event, more bool) error {
	w.message.Model = e.GetModel()
	switch kind := e.GetKind().(type) {
	case *batonv1.Event_Delta:
		w.start(kind.Delta.GetUsage())
		if err := w.addDelta(kind.Delta); err != nil {
			return err
		}
	case *batonv1.Event_Finish:
		w.start(kind.Finish.GetUsage())
		w.finish(kind.Finish)
	default:
		w.keepAlive()
	}
	if w.events == nil {
		return nil
	}
	return w.events.Flush(more)
}

func (w *writer) send(e event) {
	if w.events != nil {
		sse.JSON(w.events, e.Type, e)
	}
}

// keepAlive sends a ping, which may also come before message_start. That waits for the first token, and so for the cache hits.
func (w *writer) keepAlive() { w.send(event{Type: "ping"}) }

func (w *writer) start(soFar *batonv1.Usage) {
	if w.started {
		return
	}
	w.started = true
	w.message.Usage = usageOf(soFar)
	w.send(event{Type: "message_start", Message: &w.message})
}

func (w *writer) addDelta(delta *batonv1.Delta) error {
	if text := delta.GetReasoning(); text != "" {
		w.continueBlock(block{Type: thinkingBlock, Thinking: new(""), Signature: new("")})
		w.add(text, block{Type: "thinking_delta", Thinking: &text})
	}
	if text := delta.GetText(); text != "" {
		w.continueBlock(block{Type: textBlock, Text: new("")})
		w.add(text, block{Type: "text_delta", Text: &text})
	}
	for _, call := range delta.GetToolCalls() {
		if call.GetIndex() == w.calls {
			w.calls++
			w.begin(block{Type: toolUseBlock, ID: cmp.Or(call.GetId(), api.NewID()), Name: call.GetName(), Input: json.RawMessage("{}")})
		}
		if call.GetIndex() != w.calls-1 || w.open.Type != toolUseBlock {
			return api.ErrInterleavedCalls
		}
		if text := call.GetArguments(); text != "" {
			w.add(text, block{Type: "input_json_delta", PartialJSON: &text})
		}
	}
	return nil
}

// continueBlock begins an empty block, unless one of its type is open.
func (w *writer) continueBlock(empty block) {
	if w.open == nil || w.open.Type != empty.Type {
		w.begin(empty)
	}
}

func (w *writer) begin(empty block) {
	w.end()
	w.open = &empty
	w.send(event{Type: "content_block_start", Index: w.index(), ContentBlock: w.open})
}

// index returns that of the open block.
func (w *writer) index() *int { return new(len(w.message.Content)) }

func (w *writer) add(text string, delta block) {
	w.text.WriteString(text)
	w.send(event{Type: "content_block_delta", Index: w.index(), Delta: &delta})
}

// end ends the open block, if there is one.
func (w *writer) end() {
	if w.open == nil {
		return
	}
	text := w.text.String()
	switch w.open.Type {
	case textBlock:
		w.open.Text = &text
	case thinkingBlock:
		w.open.Thinking = &text
		w.open.Signature = new(signature)
		w.add("", block{Type: "signature_delta", Signature: w.open.Signature})
	case toolUseBlock:
		// The input of a call that max_tokens has cut off stays empty.
		if json.Valid([]byte(text)) {
			w.open.Input = json.RawMessage(text)
		}
	}
	w.send(event{Type: "content_block_stop", Index: w.index()})
	w.message.Content = append(w.message.Content, *w.open)
	w.open = nil
	w.text.Reset()
}

func (w *writer) finish(finish *batonv1.Finish) {
	w.end()
	m := &w.message
	m.ending = endingOf(finish)
	m.Usage = usageOf(finish.GetUsage())
	m.Usage.ServiceTier = serviceTiers[policy.Class(finish.GetRecord().GetClass())]
	m.Baton = &record.JSON{Record: finish.GetRecord()}
	if w.events != nil {
		sse.JSON(w.events, "message_delta", messageDelta{Type: "message_delta", Delta: m.ending, Usage: m.Usage, Baton: m.Baton})
	}
	w.send(event{Type: "message_stop"})
}

// fail ends a stream without message_stop, so that a message that was cut off never looks complete.
func (w *writer) fail(reply errorReply) {
	sse.JSON(w.events, reply.Type, reply)
	// If the write fails, the client is gone.
	_ = w.events.Flush(false)
}
