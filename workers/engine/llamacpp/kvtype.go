package llamacpp

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	// The types are compared on a request with a prompt of timedLength tokens and an answer of timedOutput.
	timedLength = 1024
	timedOutput = 128
	// q8_0 loses a little quality, so it has to be this many times as fast.
	leastSpeedUp = 1.5

	// Rounds of steps go on past leastRounds only while timingBudget lasts.
	leastRounds  = 3
	mostRounds   = 16
	timingBudget = 300 * time.Millisecond
	timedChunks  = 2
)

// settleKVType returns the type to run with, and the reason if c leaves the choice open.
// Where that type may be q8_0, it also holds the converter to llama.cpp's own quantization,
// since KV that is rotated wrongly imports without an error.
func (e *Engine) settleKVType(ctx context.Context, c Config, contextTokens int) (kvType, reason string) {
	switch {
	case c.KVType == kvF16:
		return kvF16, ""
	case c.KVType == kvQ8:
		if e.converter.refusal == nil {
			_, e.converter.refusal = e.compareTypes(ctx, c, sampleTokens, false)
		}
		return kvQ8, ""
	case c.Prefill:
		return kvF16, "prefill keeps f16, which any decode worker can take"
	case e.converter.refusal != nil:
		return kvF16, fmt.Sprintf("this model's KV cannot be converted: %v", e.converter.refusal)
	case !e.attention.flash:
		return kvF16, "q8_0 needs flash attention, which this backend lacks for this model"
	}
	times, err := e.compareTypes(ctx, c, max(sampleTokens, min(timedLength, contextTokens)), true)
	if err != nil {
		return kvF16, fmt.Sprintf("q8_0 failed its trial: %v", err)
	}
	return times.choose()
}

// callTimes has each type's fastest call of one size, since other work on the machine only ever adds time.
type callTimes struct{ f16, q8 time.Duration }

func (t callTimes) favourQ8() bool { return float64(t.f16) >= leastSpeedUp*float64(t.q8) }

func (t callTimes) String() string {
	return fmt.Sprintf("%s in q8_0 and %s in f16", milliseconds(t.q8), milliseconds(t.f16))
}

// typeTimes are measured after a context of one length.
type typeTimes struct {
	length int
	step   callTimes
	// chunk is of tileTokens tokens. It is measured only if the steps favour q8_0.
	chunk callTimes
}

// choose weighs prefill too, since every decode worker computes the prompts that are not split.
func (t typeTimes) choose() (kvType, reason string) {
	reason = fmt.Sprintf("a step at %s tokens takes %s", humanize.Comma(int64(t.length)), t.step)
	if !t.step.favourQ8() {
		return kvF16, reason
	}
	const chunks = timedLength / tileTokens
	request := callTimes{f16: chunks*t.chunk.f16 + timedOutput*t.step.f16, q8: chunks*t.chunk.q8 + timedOutput*t.step.q8}
	reason += fmt.Sprintf(", and a whole request with its prefill %s", request)
	if !request.favourQ8() {
		return kvF16, reason
	}
	return kvQ8, reason
}

func milliseconds(d time.Duration) string {
	if d < 10*time.Millisecond {
		return fmt.Sprintf("%.2g ms", d.Seconds()*1000)
	}
	return fmt.Sprintf("%.0f ms", d.Seconds()*1000)
}

// compareTypes computes the same tokens in both types. If the converter cannot turn one
// result into the other, it refuses from then on.
func (e *Engine) compareTypes(ctx context.Context, c Config, length int, timed bool) (typeTimes, error) {
	q8, err := e.newTrial(ctx, c, kvQ8, length)
	if err != nil {
		return typeTimes{}, err
	}
	defer q8.close()
	f16, err := e.newTrial(ctx, c, kvF16, length)
	if err != nil {
		return typeTimes{}, err
	}
	defer f16.close()
	e.converter.refusal = e.converter.agree(f16.sample, q8.sample)
	if e.converter.refusal != nil || !timed {
		return typeTimes{}, e.converter.refusal
	}

	times := typeTimes{length: length}
	for _, t := range []*trial{f16, q8} {
		if err := t.engine.fill(ctx, length); err != nil {
			return times, err
		}
	}
	times.step, err = timeCalls(ctx, f16, q8, 1, mostRounds)
	if err == nil && times.step.favourQ8() {
		times.chunk, err = timeCalls(ctx, f16, q8, tileTokens, timedChunks)
	}
	return times, err
}

// timeCalls lets the types take turns, so that a busy spell slows both.
func timeCalls(ctx context.Context, f16, q8 *trial, tokens, rounds int) (callTimes, error) {
	fastest := callTimes{f16: time.Hour, q8: time.Hour}
	start := time.Now()
	for round := 0; round < rounds && (round < leastRounds || time.Since(start) < timingBudget); round++ {
		inF16, err := f16.time(ctx, tokens)
		if err != nil {
			return fastest, err
		}
		inQ8, err := q8.time(ctx, tokens)
		if err != nil {
			return fastest, err
		}
		fastest = callTimes{f16: min(fastest.f16, inF16), q8: min(fastest.q8, inQ8)}
	}
	return fastest, nil
}
