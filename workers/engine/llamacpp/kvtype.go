package llamacpp

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	timedLength = 1024
	// q8_0 loses a little quality, so it has to be this many times as fast.
	leastSpeedUp = 1.5
	// Rounds of steps go on past leastRounds only while timingBudget lasts.
	leastRounds  = 3
	timingBudget = 500 * time.Millisecond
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
	}
	times, err := e.compareTypes(ctx, c, max(sampleTokens, min(timedLength, contextTokens)), true)
	if err != nil {
		return kvF16, fmt.Sprintf("q8_0 failed its trial: %v", err)
	}
	return times.choose()
}

// stepTimes are those of single decode steps at one length.
type stepTimes struct {
	length  int
	f16, q8 []time.Duration
}

// choose goes by each type's fastest step, since other work on the machine only ever adds time.
func (t stepTimes) choose() (kvType, reason string) {
	f16, q8 := slices.Min(t.f16), slices.Min(t.q8)
	kvType = kvF16
	if float64(f16) >= leastSpeedUp*float64(q8) {
		kvType = kvQ8
	}
	return kvType, fmt.Sprintf("a step at %s tokens takes %s in q8_0 and %s in f16",
		humanize.Comma(int64(t.length)), milliseconds(q8), milliseconds(f16))
}

func milliseconds(d time.Duration) string {
	if d < 10*time.Millisecond {
		return fmt.Sprintf("%.2g ms", d.Seconds()*1000)
	}
	return fmt.Sprintf("%.0f ms", d.Seconds()*1000)
}

// compareTypes computes the same tokens in both types. If the converter cannot turn one
// result into the other, it refuses from then on.
func (e *Engine) compareTypes(ctx context.Context, c Config, length int, timed bool) (stepTimes, error) {
	q8, err := e.newTrial(ctx, c, kvQ8, length)
	if err != nil {
		return stepTimes{}, err
	}
	defer q8.close()
	f16, err := e.newTrial(ctx, c, kvF16, length)
	if err != nil {
		return stepTimes{}, err
	}
	defer f16.close()
	if e.converter.refusal = e.converter.agree(f16.sample, q8.sample); e.converter.refusal != nil || !timed {
		return stepTimes{}, e.converter.refusal
	}
	return timeSteps(ctx, f16, q8)
}

// timeSteps lets the types take turns, so that a busy spell slows both.
func timeSteps(ctx context.Context, f16, q8 *trial) (stepTimes, error) {
	trials := [...]*trial{f16, q8}
	var times [len(trials)][]time.Duration
	for _, t := range trials {
		if err := t.fill(); err != nil {
			return stepTimes{}, err
		}
	}
	start := time.Now()
	for round := 0; round < leastRounds || round < mostRounds && time.Since(start) < timingBudget; round++ {
		for i, t := range trials {
			took, err := t.timeStep(ctx)
			if err != nil {
				return stepTimes{}, err
			}
			times[i] = append(times[i], took)
		}
	}
	return stepTimes{f16.length, times[0], times[1]}, nil
}
