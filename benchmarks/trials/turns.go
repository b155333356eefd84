package main

import (
	"context"
	"fmt"

	"github.com/baton/baton/benchmarks/internal/wait"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// answerTokens is fixed, so that both arms' histories are equally long even where their answers differ.
const answerTokens = 32

// turnsTrial holds the same chats with a default fleet and a colocated one, and compares the TTFT of their last turns.
func turnsTrial(ctx context.Context, e *env) error {
	arms, err := startFleets(ctx, e.baton, e.realFlags(), e.realFlags("--prefill", "0"))
	if err != nil {
		return err
	}
	defer arms.stop()
	last := make([]series, len(arms))
	for chat := range len(shops) * e.repeats {
		shop := shops[chat%len(shops)]
		err := arms.visitInTurn(chat, func(arm int, f *fleet) error {
			r, err := converse(ctx, f, fmt.Sprintf(systemPrompt, chat+1, shop), shop)
			last[arm] = append(last[arm], r)
			return err
		})
		if err != nil {
			return err
		}
	}
	r := newReport("turns: turn %d of a chat; medians (quartiles) of %d chats\n%s, default: %s\n--prefill 0: %s",
		len(questions), len(last[0]), e.model, arms[0].placements(), arms[1].placements())
	r.row("Default TTFT (ms)", "%s", last[0].describe())
	r.row("Colocated TTFT (ms)", "%s", last[1].describe())
	r.ratios("Default ÷ colocated", last[0].ttfts(), last[1].ttfts(), atMost(1))
	return r.print()
}

// converse asks all the questions in one chat, and returns the last turn's reply.
func converse(ctx context.Context, f *fleet, system, shop string) (r reply, err error) {
	request := &batonv1.ChatRequest{
		Messages:   []*batonv1.ChatMessage{{Role: "system", Content: system}},
		Parameters: &batonv1.Parameters{MinTokens: answerTokens, MaxTokens: new(int32(answerTokens)), Temperature: new(0.0)},
	}
	for _, question := range questions {
		request.Messages = append(request.Messages, &batonv1.ChatMessage{Role: "user", Content: fmt.Sprintf(question, shop)})
		err = wait.Sleep(ctx, settleTime)
		if err != nil {
			return r, err
		}
		r, err = f.chat(ctx, request)
		if err != nil {
			return r, err
		}
		request.Messages = append(request.Messages, &batonv1.ChatMessage{Role: "assistant", Content: string(r.text)})
	}
	return r, nil
}
