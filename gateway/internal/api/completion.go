package api

import (
	"context"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Buffered returns an Emit for a front end that keeps the whole reply in memory. It charges each event to the request's permit first.
func Buffered(ctx context.Context, emit Emit) Emit {
	permit := CallerOf(ctx).Permit
	return func(event *Event, more bool) error {
		logprobs := 0
		for _, token := range event.GetDelta().GetLogprobs() {
			logprobs += 1 + len(token.GetTop())
		}
		if err := permit.AddReply(1, logprobs); err != nil {
			return err
		}
		return emit(event, more)
	}
}

// Complete serves a non-streaming request: it joins the events of the backend's stream into one reply.
func Complete(ctx context.Context, backend Backend, request Request) (*batonv1.Completion, error) {
	builder := completionBuilder{request: request, completion: new(batonv1.Completion)}
	if err := backend.Stream(ctx, request, Buffered(ctx, builder.add)); err != nil {
		return nil, err
	}
	return builder.completion, nil
}

// completionBuilder joins the events of one request.
type completionBuilder struct {
	request    Request
	completion *batonv1.Completion
	choices    []ChoiceBuilder
}

func (b *completionBuilder) add(event *Event, _ bool) error {
	// The number of choices is the client's, and is safe to allocate only once an event shows that the request was valid.
	if b.choices == nil {
		b.choices = make([]ChoiceBuilder, b.request.Choices())
		b.completion.Choices = make([]*batonv1.Choice, b.request.Choices())
	}
	if delta := event.GetDelta(); delta != nil {
		b.choices[delta.GetIndex()].Add(delta)
	}
	if finish := event.GetFinish(); finish != nil {
		b.completion.Choices[finish.GetIndex()] = b.choices[finish.GetIndex()].Finish(finish)
		b.completion.RequestId = event.GetRequestId()
		b.completion.Model = event.GetModel()
		b.completion.Usage = finish.GetUsage()
		// Each prompt has a record of its own, and the reply carries the first prompt's.
		if int(finish.GetIndex()) < b.request.ChoicesPerPrompt() {
			b.completion.Record = finish.GetRecord()
		}
	}
	return nil
}

// ChoiceBuilder joins the deltas of one choice.
type ChoiceBuilder struct {
	choice          batonv1.Choice
	text, reasoning strings.Builder
	// arguments has an item for each tool call.
	arguments [][]byte
}

// Add takes the choice's next delta.
func (b *ChoiceBuilder) Add(delta *batonv1.Delta) {
	b.text.WriteString(delta.GetText())
	b.reasoning.WriteString(delta.GetReasoning())
	b.choice.TokenIds = append(b.choice.TokenIds, delta.GetTokenIds()...)
	b.choice.Logprobs = append(b.choice.Logprobs, delta.GetLogprobs()...)
	for _, call := range delta.GetToolCalls() {
		if int(call.GetIndex()) == len(b.choice.ToolCalls) {
			b.choice.ToolCalls = append(b.choice.ToolCalls, &batonv1.ToolCall{Id: call.GetId(), Name: call.GetName()})
			b.arguments = append(b.arguments, nil)
		}
		b.arguments[call.GetIndex()] = append(b.arguments[call.GetIndex()], call.GetArguments()...)
	}
}

// Finish returns the whole choice.
func (b *ChoiceBuilder) Finish(finish *batonv1.Finish) *batonv1.Choice {
	b.choice.Index = finish.GetIndex()
	b.choice.FinishReason = finish.GetReason()
	b.choice.StopString = finish.GetStopString()
	b.choice.Text = b.text.String()
	b.choice.Reasoning = b.reasoning.String()
	for i, call := range b.choice.ToolCalls {
		call.Arguments = string(b.arguments[i])
	}
	return &b.choice
}
