package responses

import (
	"cmp"
	"encoding/json"
	"slices"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	"github.com/baton/baton/gateway/internal/openai"
	"github.com/baton/baton/gateway/internal/record"
	"github.com/baton/baton/gateway/internal/sse"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy"
)

// writer builds the response from a request's events.
type writer struct {
	// events is nil unless the client asked for a stream.
	events *sse.Writer
	// sent counts the stream's events.
	sent int

	tools *toolbox
	// reasoning is the kind of item for reasoning, and encodes says whether that has an encrypted_content.
	reasoning itemKind
	encodes   bool

	response response
	// open is the item that has begun and not ended, or nil.
	open *itemBuilder
	// calls counts the tool calls so far.
	calls int32
}

func newWriter(caller api.Caller, t *translation) *writer {
	b := t.body
	orElse := func(value json.RawMessage, otherwise string) json.RawMessage {
		return json.RawMessage(cmp.Or(jsonbody.Text(value), otherwise))
	}
	w := &writer{tools: &t.tools, reasoning: reasoningKind}
	if summary := b.Reasoning.Summary; summary != "" && summary != "none" {
		w.reasoning = summaryKind
	}
	w.encodes = slices.Contains(b.Include, "reasoning.encrypted_content")
	w.response = response{
		ID: "resp_" + caller.RequestID, Object: "response", CreatedAt: caller.Arrived.Unix(), Status: inProgress, Output: []*item{},
		Instructions: b.Instructions, MaxOutputTokens: b.MaxOutputTokens, Temperature: b.Temperature, TopP: b.TopP,
		Text: b.Text, Reasoning: b.Reasoning, Metadata: orElse(b.Metadata, "{}"), Truncation: "disabled",
		Tools: orElse(b.Tools, "[]"), ToolChoice: orElse(b.ToolChoice, `"auto"`), ParallelToolCalls: *cmp.Or(b.ParallelToolCalls, new(true)),
	}
	w.response.Text.Format.Type = cmp.Or(b.Text.Format.Type, formats.Text)
	return w
}

// write is an api.Emit.
func (w *writer) write(e *api.Event, more bool) error {
	w.response.Model = e.GetModel()
	if w.sent == 0 {
		w.send(event{Type: "response.created", Response: &w.response}, event{Type: "response.in_progress", Response: &w.response})
	}
	switch kind := e.GetKind().(type) {
	case *batonv1.Event_Delta:
		if err := w.addDelta(kind.Delta); err != nil {
			return err
		}
	case *batonv1.Event_Finish:
		w.finish(kind.Finish)
	default:
		if w.events != nil {
			w.events.KeepAlive()
		}
	}
	if w.events == nil {
		return nil
	}
	return w.events.Flush(more)
}

func (w *writer) send(events ...event) {
	if w.events == nil {
		return
	}
	for _, e := range events {
		e.SequenceNumber = w.sent
		w.sent++
		sse.JSON(w.events, e.Type, e)
	}
}

func (w *writer) addDelta(delta *batonv1.Delta) error {
	if text := delta.GetReasoning(); text != "" {
		w.continueText(w.reasoning)
		w.send(w.open.add(text, nil)...)
	}
	if text := delta.GetText(); text != "" {
		w.continueText(messageKind)
		w.send(w.open.add(text, delta.GetLogprobs())...)
	}
	for _, call := range delta.GetToolCalls() {
		if call.GetIndex() == w.calls {
			w.beginCall(call)
		}
		if call.GetIndex() != w.calls-1 || w.open.item.CallID == "" {
			return api.ErrInterleavedCalls
		}
		w.send(w.open.add(call.GetArguments(), nil)...)
	}
	return nil
}

// continueText makes sure that the open item is of a kind.
func (w *writer) continueText(kind itemKind) {
	if w.open == nil || w.open.kind != kind {
		w.begin(kind, item{})
	}
}

func (w *writer) beginCall(call *batonv1.ToolCallDelta) {
	w.calls++
	called := w.tools.find(call.GetName())
	kind := functionCallKind
	if called.isCustom {
		kind = customCallKind
	}
	w.begin(kind, item{toolName: called.toolName, CallID: cmp.Or(call.GetId(), api.NewID())})
}

func (w *writer) begin(kind itemKind, it item) {
	w.end(completed)
	it.Type = kind.itemType
	it.ID = idPrefixes[it.Type] + api.NewID()
	w.open = &itemBuilder{kind: kind, index: len(w.response.Output), item: it, encodes: w.encodes && it.Type == reasoningItem}
	w.send(w.open.begin()...)
}

// end ends the open item, if there is one.
func (w *writer) end(status string) {
	if w.open == nil {
		return
	}
	whole, events := w.open.end(status)
	w.open = nil
	w.response.Output = append(w.response.Output, whole)
	w.send(events...)
}

func (w *writer) finish(finish *batonv1.Finish) {
	r := &w.response
	r.Status = completed
	if reason := incompleteReasons[finish.GetReason()]; reason != "" {
		r.Status = incomplete
		r.IncompleteDetails = &incompleteDetails{Reason: reason}
	}
	// Clients take an output without any item for a failure.
	if w.open == nil {
		w.continueText(messageKind)
	}
	w.end(r.Status)
	r.Usage = usageOf(finish.GetUsage())
	r.Baton = &record.JSON{Record: finish.GetRecord()}
	r.ServiceTier = openai.ServiceTiers[policy.Class(finish.GetRecord().GetClass())]
	w.send(event{Type: "response." + r.Status, Response: r})
}

// errorCodes has the codes of a failed response. Any other failure is a server_error.
var errorCodes = map[codes.Code]string{codes.InvalidArgument: "invalid_prompt", codes.ResourceExhausted: "rate_limit_exceeded"}

// fail ends a stream. The open item gets no end, so that a client does not run a call that was cut off.
func (w *writer) fail(err *api.Error) {
	code := cmp.Or(errorCodes[err.Code], "server_error")
	w.response.Status = failed
	w.response.Error = &failure{Code: code, Message: err.Message}
	detail := &failure{Type: code, Code: cmp.Or(err.Reason, code), Message: err.Message, Param: err.Field}
	w.send(event{Type: "error", Code: detail.Code, Message: err.Message, Error: detail}, event{Type: "response.failed", Response: &w.response})
	// If the write fails, the client is gone.
	_ = w.events.Flush(false)
}
