package responses

import (
	"strings"

	"github.com/baton/baton/gateway/internal/openai"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// itemKind is what differs between the items of an output as they stream.
type itemKind struct {
	itemType string
	// textEvents begins the names of the events for the item's text, and partEvents those for its one part. A call has no part.
	textEvents, partEvents string
	partType               string
}

var (
	messageKind   = itemKind{messageItem, "response.output_text", "response.content_part", "output_text"}
	reasoningKind = itemKind{reasoningItem, "response.reasoning_text", "response.content_part", "reasoning_text"}
	// summaryKind is reasoning for a client that asks for a summary, and so may show nothing else.
	summaryKind      = itemKind{reasoningItem, "response.reasoning_summary_text", "response.reasoning_summary_part", "summary_text"}
	functionCallKind = itemKind{itemType: functionCallItem, textEvents: "response.function_call_arguments"}
	customCallKind   = itemKind{itemType: customCallItem, textEvents: "response.custom_tool_call_input"}
)

// itemBuilder builds one item of the output, and returns the events for each step of that.
type itemBuilder struct {
	kind  itemKind
	index int
	item  item
	// encodes is set if reasoning is to have an encrypted_content.
	encodes bool

	text     strings.Builder
	logprobs []*batonv1.TokenLogprob
	// input is for the call of a custom tool.
	input inputDecoder
}

func (b *itemBuilder) event(name string) event {
	e := event{Type: name, OutputIndex: &b.index, ItemID: b.item.ID}
	switch b.kind {
	case summaryKind:
		e.SummaryIndex = new(0)
	case messageKind, reasoningKind:
		e.ContentIndex = new(0)
	}
	return e
}

func (b *itemBuilder) part() *part {
	p := &part{Type: b.kind.partType, Text: b.text.String()}
	if b.kind == messageKind {
		p.Annotations = []struct{}{}
		p.Logprobs = openai.ChatLogprobs(b.logprobs)
	}
	return p
}

// snapshot returns the item with its text so far. parts is empty for an item that has only just been added.
func (b *itemBuilder) snapshot(status string, parts []part) *item {
	it := b.item
	it.Status = status
	switch b.kind {
	case messageKind:
		it.Role = "assistant"
		it.Content = parts
	case reasoningKind:
		it.Content = parts
		it.Summary = []part{}
	case summaryKind:
		it.Summary = parts
	case functionCallKind:
		it.Arguments = new(b.text.String())
	case customCallKind:
		it.Input = new(b.text.String())
	}
	if b.encodes && len(parts) > 0 {
		it.EncryptedContent = encodeReasoning(b.text.String())
	}
	return &it
}

func (b *itemBuilder) begin() []event {
	events := []event{{Type: "response.output_item.added", OutputIndex: &b.index, Item: b.snapshot(inProgress, []part{})}}
	if b.kind.partEvents != "" {
		added := b.event(b.kind.partEvents + ".added")
		added.Part = b.part()
		events = append(events, added)
	}
	return events
}

func (b *itemBuilder) add(text string, logprobs []*batonv1.TokenLogprob) []event {
	if b.kind == customCallKind {
		text = b.input.add(text)
	}
	if text == "" {
		return nil
	}
	b.text.WriteString(text)
	delta := b.event(b.kind.textEvents + ".delta")
	delta.Delta = &text
	if b.kind == messageKind {
		b.logprobs = append(b.logprobs, logprobs...)
		delta.Logprobs = openai.ChatLogprobs(logprobs)
	}
	return []event{delta}
}

// end returns the whole item too.
func (b *itemBuilder) end(status string) (*item, []event) {
	whole := b.part()
	it := b.snapshot(status, []part{*whole})
	textDone := b.event(b.kind.textEvents + ".done")
	itemDone := event{Type: "response.output_item.done", OutputIndex: &b.index, Item: it}
	if b.kind.partEvents == "" {
		textDone.Name = it.Name
		textDone.Arguments = it.Arguments
		textDone.Input = it.Input
		return it, []event{textDone, itemDone}
	}
	textDone.Text = &whole.Text
	textDone.Logprobs = whole.Logprobs
	partDone := b.event(b.kind.partEvents + ".done")
	partDone.Part = whole
	return it, []event{textDone, partDone, itemDone}
}
