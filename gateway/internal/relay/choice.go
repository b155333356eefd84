package relay

import (
	"slices"

	"github.com/baton/baton/gateway/internal/text"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// callIDLength is what Mistral's templates insist on when a call comes back.
const callIDLength = 9

// choice turns the tokens of one answer into deltas.
type choice struct {
	stage     *text.Stage
	minTokens int32
	tokens    []int32
	calls     int32
	bytes     int
	// textEnd has the last of those bytes.
	textEnd []byte
	// waiting are the log probabilities of tokens whose text is held back.
	waiting  []placedLogprob
	finished bool
}

type placedLogprob struct {
	*batonv1.TokenLogprob
	// The answer's length before and after the token.
	start, end int
}

// tokenEvent is all the parts of one token's event, which then take one allocation.
type tokenEvent struct {
	event batonv1.Event
	kind  batonv1.Event_Delta
	delta batonv1.Delta
	id    [1]int32
}

// add returns the event with the token's delta, and why the answer ends if it does.
func (c *choice) add(token *batonv1.Token) (*batonv1.Event, batonv1.FinishReason) {
	reason := token.GetFinishReason()
	e := &tokenEvent{id: [1]int32{token.GetId()}}
	delta := &e.delta
	e.event.Kind, e.kind.Delta = &e.kind, delta
	if !token.GetBare() {
		c.tokens, delta.TokenIds = append(c.tokens, token.GetId()), e.id[:]
	}
	parts, stopped := c.stage.Add(text.Piece{
		Bytes: token.GetPiece(), Last: reason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED, TooEarly: len(c.tokens) <= int(c.minTokens),
	})
	for _, part := range parts {
		c.addPart(delta, part)
	}
	switch {
	case stopped:
		reason = batonv1.FinishReason_FINISH_REASON_STOP
	case reason == batonv1.FinishReason_FINISH_REASON_STOP && c.calls > 0:
		reason = batonv1.FinishReason_FINISH_REASON_TOOL_CALLS
	}
	c.finished = reason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED

	const endBytes = 32
	c.textEnd = append(c.textEnd, token.GetPiece()...)
	c.textEnd = slices.Delete(c.textEnd, 0, max(0, len(c.textEnd)-endBytes))
	start := c.bytes
	c.bytes += len(token.GetPiece())
	if token.GetLogprob() != nil {
		c.waiting = append(c.waiting, placedLogprob{token.GetLogprob(), start, c.bytes})
	}
	released := c.bytes - c.stage.Withheld()
	for len(c.waiting) > 0 && (c.waiting[0].start < released || c.waiting[0].end <= released || c.finished && !stopped) {
		delta.Logprobs, c.waiting = append(delta.Logprobs, c.waiting[0].TokenLogprob), c.waiting[1:]
	}
	return &e.event, reason
}

func (c *choice) addPart(delta *batonv1.Delta, part formats.Part) {
	switch part.Kind {
	case formats.Reasoning:
		delta.Reasoning += part.Text
	case formats.Content:
		delta.Text += part.Text
	case formats.Call:
		delta.ToolCalls = append(delta.ToolCalls, &batonv1.ToolCallDelta{Index: c.calls, Id: newID()[:callIDLength], Name: part.Text})
		c.calls++
	case formats.Arguments:
		if len(delta.ToolCalls) == 0 {
			delta.ToolCalls = []*batonv1.ToolCallDelta{{Index: c.calls - 1}}
		}
		delta.ToolCalls[len(delta.ToolCalls)-1].Arguments += part.Text
	}
}
