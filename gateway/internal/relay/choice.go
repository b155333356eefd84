package relay

import (
	"slices"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/text"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

const (
	// callIDLength is the length of a tool call's id that Mistral's templates insist on when the call comes back in a chat.
	callIDLength = 9
	// textEndBytes is how much of a choice's text an external engine gets to continue its detokenization after a resume.
	textEndBytes = 32
)

// choice turns the tokens of one of a prompt's n outputs into deltas.
type choice struct {
	text      *text.Detokenizer
	minTokens int
	tokens    []int32
	toolCalls int32
	// textBytes is the length of the tokens' text, and textEnd has its last bytes.
	textBytes int
	textEnd   []byte
	// heldLogprobs belong to the tokens whose text is held back.
	heldLogprobs []heldLogprob
	finished     bool
	// stop is the stop string that ended the choice, if one did.
	stop string
}

type heldLogprob struct {
	*batonv1.TokenLogprob
	// start and end are the token's place in the choice's text.
	start, end int
}

// tokenEvent has all the parts of one token's event, so that they take one allocation.
type tokenEvent struct {
	event api.Event
	kind  batonv1.Event_Delta
	delta batonv1.Delta
	id    [1]int32
}

// add returns the event with the token's delta, and the finish reason if the choice ends with this token.
func (c *choice) add(token *batonv1.Token) (*api.Event, batonv1.FinishReason) {
	e := &tokenEvent{id: [1]int32{token.GetId()}}
	delta := &e.delta
	e.kind.Delta = delta
	e.event.Kind = &e.kind
	if !token.GetBare() {
		c.tokens = append(c.tokens, token.GetId())
		delta.TokenIds = e.id[:]
	}

	reason := token.GetFinishReason()
	parts, stopped := c.text.Add(text.Piece{
		Bytes:       token.GetPiece(),
		NotAToken:   token.GetBare(),
		Last:        reason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED,
		IgnoreStops: len(c.tokens) <= c.minTokens,
	})
	for _, part := range parts {
		c.addPart(delta, part)
	}
	switch {
	case stopped:
		c.stop = c.text.Stop()
		reason = batonv1.FinishReason_FINISH_REASON_STOP
	case reason == batonv1.FinishReason_FINISH_REASON_STOP && c.toolCalls > 0:
		reason = batonv1.FinishReason_FINISH_REASON_TOOL_CALLS
	}
	c.finished = reason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED

	c.textEnd = append(c.textEnd, token.GetPiece()...)
	c.textEnd = slices.Delete(c.textEnd, 0, max(0, len(c.textEnd)-textEndBytes))
	start := c.textBytes
	c.textBytes += len(token.GetPiece())
	if token.GetLogprob() != nil {
		c.heldLogprobs = append(c.heldLogprobs, heldLogprob{token.GetLogprob(), start, c.textBytes})
	}
	// The tokens of a stop string are never shown, and so neither are their log probabilities.
	delta.Logprobs = c.releaseLogprobs(c.finished && !stopped)
	return &e.event, reason
}

func (c *choice) addPart(delta *batonv1.Delta, part formats.Part) {
	switch part.Kind {
	case formats.Reasoning:
		delta.Reasoning += part.Text
	case formats.Content:
		delta.Text += part.Text
	case formats.Call:
		delta.ToolCalls = append(delta.ToolCalls, &batonv1.ToolCallDelta{Index: c.toolCalls, Id: api.NewID()[:callIDLength], Name: part.Text})
		c.toolCalls++
	case formats.Arguments:
		if len(delta.ToolCalls) == 0 {
			delta.ToolCalls = []*batonv1.ToolCallDelta{{Index: c.toolCalls - 1}}
		}
		delta.ToolCalls[len(delta.ToolCalls)-1].Arguments += part.Text
	}
}

// releaseLogprobs returns the log probabilities of the tokens whose text has started to reach the client, or all of them.
func (c *choice) releaseLogprobs(all bool) (logprobs []*batonv1.TokenLogprob) {
	shown := c.textBytes - c.text.Withheld()
	for len(c.heldLogprobs) > 0 {
		next := c.heldLogprobs[0]
		// The second condition is for a token without text.
		isShown := next.start < shown || next.end <= shown
		if !isShown && !all {
			break
		}
		logprobs = append(logprobs, next.TokenLogprob)
		c.heldLogprobs = c.heldLogprobs[1:]
	}
	return logprobs
}
