package sim

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/baton/baton/workers/engine"
)

// times is a profile's timing model for one role. Durations are in seconds.
type times struct {
	// call is the fixed cost of a batch, which is the time to read the weights.
	call float64
	// token is the cost of each token in a batch.
	token float64
	// pair is the cost of attention for each pair of a new token and an earlier token of its sequence.
	pair float64
	// contextToken is the cost of reading one cached token's KV.
	contextToken float64
	// step and sequence, if set, take the place of call and token in a decode step.
	step, sequence float64
	// experts is the time to read all experts of a mixture, and expertShare the share of them that each token is routed to.
	experts, expertShare float64
	// importRate and exportRate are in bytes per second. At a rate of 0, copying takes no time.
	importRate, exportRate float64
}

// compute returns the seconds that a batch takes. The weights are read once for the batch and each context once for its
// span, so a few draft tokens add little to a step, as on a GPU.
func (t times) compute(spans []engine.Span) float64 {
	seconds, perSequence := t.call, t.token
	isChunk := func(span engine.Span) bool { return len(span.Tokens) > 1+span.Drafts }
	if !slices.ContainsFunc(spans, isChunk) {
		seconds = cmp.Or(t.step, t.call)
		perSequence = cmp.Or(t.sequence, t.token)
	}
	tokens := 0.0
	for _, span := range spans {
		cached, added := float64(span.Start), float64(len(span.Tokens))
		seconds += perSequence + t.token*(added-1) + t.pair*added*(cached+(added-1)/2) + t.contextToken*cached
		tokens += added
	}
	// An expert is read unless every token is routed elsewhere.
	return seconds + t.experts*(1-math.Pow(1-t.expertShare, tokens))
}

func transferSeconds(bytes, rate float64) float64 {
	if rate == 0 {
		return 0
	}
	return bytes / rate
}

const (
	// maxCatchUp bounds the lateness that later calls make up for, so that a stall is not followed by a burst of tokens.
	maxCatchUp = 5 * time.Millisecond
	// maxWait keeps a time.Duration from overflowing if a profile's numbers multiply to something absurd.
	maxWait = 24 * time.Hour
)

// pacer makes calls take their modeled time. A timer can fire a millisecond late, which is longer than many steps take, so
// the pacer shortens the following waits by that much.
type pacer struct {
	speed float64
	// late is how long after its modeled end the previous call returned.
	late time.Duration
}

// wait blocks until the profile's seconds, divided by the speed, have passed since began.
func (p *pacer) wait(ctx context.Context, began time.Time, seconds float64) error {
	duration := time.Duration(min(seconds/p.speed, maxWait.Seconds()) * float64(time.Second))
	due := began.Add(duration - p.late)
	if rest := time.Until(due); rest > 0 {
		timer := time.NewTimer(rest)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	p.late = min(time.Since(due), maxCatchUp)
	return nil
}
