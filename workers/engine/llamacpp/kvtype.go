package llamacpp

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/workers/engine"
)

const (
	// The KV types are compared by the predicted time of a request with a prompt and an output of these lengths.
	timedPromptTokens = 1024
	timedOutputTokens = 128
	// minQ8Speedup is how many times as fast q8_0 must be to be chosen, since it loses a little quality.
	minQ8Speedup = 1.5

	// Decode steps are timed for at least minRounds rounds, and then until maxRounds or the end of timingBudget.
	minRounds    = 3
	maxRounds    = 16
	timingBudget = 300 * time.Millisecond
	// timedChunks is the number of rounds for prefill chunks.
	timedChunks = 2

	// sampleTokens is how many tokens' KV the converter is checked on.
	sampleTokens = 2
)

// nativeFormat returns the format in which a new context of a KV type keeps its KV. llama.cpp rotates quantized KV unless
// an environment variable turns that off.
func nativeFormat(kvType string) kvtransfer.Format {
	disabled, _ := strconv.Atoi(os.Getenv("LLAMA_ATTN_ROT_DISABLE"))
	return kvtransfer.Format{Type: kvType, Rotated: kvType != kvF16 && disabled == 0}
}

// chooseKVType returns the KV type to run with and, if the setting is auto, the reason for the choice.
//
// Whenever the type may be q8_0, it also checks the model's converter against llama.cpp's own quantization, and turns the
// converter off if they differ. Wrongly rotated KV would otherwise be imported without any error.
func chooseKVType(ctx context.Context, m *model, c Config, contextTokens int) (kvType, reason string) {
	switch {
	case c.KVType == kvF16:
		return kvF16, ""
	case c.KVType == kvQ8:
		if m.converter.unsupported == nil {
			m.converter.unsupported = checkConverter(ctx, m, c)
		}
		return kvQ8, ""
	case c.Prefill:
		return kvF16, "prefill keeps f16, which any decode worker can take"
	case m.converter.unsupported != nil:
		return kvF16, fmt.Sprintf("this model's KV cannot be converted: %v", m.converter.unsupported)
	case !m.attention.flash:
		return kvF16, "q8_0 needs flash attention, which this backend lacks for this model"
	}
	times, err := timeKVTypes(ctx, m, c, max(sampleTokens, min(timedPromptTokens, contextTokens)))
	if err != nil {
		return kvF16, fmt.Sprintf("q8_0 failed its trial: %v", err)
	}
	return times.choose()
}

// checkConverter returns an error unless the converter reproduces llama.cpp's quantization.
func checkConverter(ctx context.Context, m *model, c Config) error {
	t, err := newTrial(ctx, m, c, sampleTokens)
	if err != nil {
		return err
	}
	defer t.close()
	return m.converter.verify(t.f16.sample, t.q8.sample)
}

// timeKVTypes times both KV types after a context of length tokens. It checks the converter first, and turns that off if
// the check fails.
func timeKVTypes(ctx context.Context, m *model, c Config, length int) (typeTimes, error) {
	times := typeTimes{length: length}
	t, err := newTrial(ctx, m, c, length)
	if err != nil {
		return times, err
	}
	defer t.close()
	if err := m.converter.verify(t.f16.sample, t.q8.sample); err != nil {
		m.converter.unsupported = err
		return times, err
	}
	if err := t.fill(ctx, length); err != nil {
		return times, err
	}
	times.step, err = t.timeCalls(ctx, 1, maxRounds)
	if err == nil && times.step.favorsQ8() {
		times.chunk, err = t.timeCalls(ctx, tileTokens, timedChunks)
	}
	return times, err
}

// callTimes is the time of the same work in each KV type.
type callTimes struct{ f16, q8 time.Duration }

func (t callTimes) favorsQ8() bool { return float64(t.f16) >= minQ8Speedup*float64(t.q8) }

func (t callTimes) String() string {
	return fmt.Sprintf("%s in q8_0 and %s in f16", milliseconds(t.q8), milliseconds(t.f16))
}

// typeTimes are the times of a decode step and of a prefill chunk after a context of length tokens.
type typeTimes struct {
	length int
	step   callTimes
	// chunk is for tileTokens tokens. It is measured only if the steps favor q8_0.
	chunk callTimes
}

// choose picks the KV type. It counts prefill as well as decode, because a decode worker prefills the prompts that are not
// split.
func (t typeTimes) choose() (kvType, reason string) {
	reason = fmt.Sprintf("a step at %s tokens takes %s", humanize.Comma(int64(t.length)), t.step)
	if !t.step.favorsQ8() {
		return kvF16, reason
	}
	const chunks = timedPromptTokens / tileTokens
	request := callTimes{f16: chunks*t.chunk.f16 + timedOutputTokens*t.step.f16, q8: chunks*t.chunk.q8 + timedOutputTokens*t.step.q8}
	reason += fmt.Sprintf(", and a whole request with its prefill %s", request)
	if !request.favorsQ8() {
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

// trial is a pair of small, short-lived contexts on one model, one in each KV type.
type trial struct{ f16, q8 *trialContext }

// newTrial makes room for a context of length tokens, and for the calls that are timed after it.
func newTrial(ctx context.Context, m *model, c Config, length int) (trial, error) {
	q8, err := newTrialContext(ctx, m, c, kvQ8, length)
	if err != nil {
		return trial{}, err
	}
	f16, err := newTrialContext(ctx, m, c, kvF16, length)
	if err != nil {
		q8.engine.freeContext()
		return trial{}, err
	}
	return trial{f16: f16, q8: q8}, nil
}

// close frees the contexts, and leaves the model loaded.
func (t trial) close() {
	t.f16.engine.freeContext()
	t.q8.engine.freeContext()
}

// fill gives both contexts a sequence of length tokens.
func (t trial) fill(ctx context.Context, length int) error {
	if err := t.f16.engine.fill(ctx, length); err != nil {
		return err
	}
	return t.q8.engine.fill(ctx, length)
}

// timeCalls times calls of that many tokens, and returns each type's fastest, because other work on the machine only ever
// adds time. The types alternate, so that a busy period slows both.
func (t trial) timeCalls(ctx context.Context, tokens, rounds int) (callTimes, error) {
	fastest := callTimes{f16: time.Hour, q8: time.Hour}
	start := time.Now()
	for round := range rounds {
		if round >= minRounds && time.Since(start) >= timingBudget {
			break
		}
		inF16, err := t.f16.timeCall(ctx, tokens)
		if err != nil {
			return fastest, err
		}
		inQ8, err := t.q8.timeCall(ctx, tokens)
		if err != nil {
			return fastest, err
		}
		fastest = callTimes{f16: min(fastest.f16, inF16), q8: min(fastest.q8, inQ8)}
	}
	return fastest, nil
}

// trialContext is one half of a trial.
type trialContext struct {
	engine *Engine
	// sample is llama.cpp's state of sampleTokens tokens, which are the same in both halves.
	sample []byte
}

func newTrialContext(ctx context.Context, m *model, c Config, kvType string, length int) (*trialContext, error) {
	a := allocation{quantized: kvType == kvQ8, cells: length + maxRounds + timedChunks*tileTokens, slots: 1, batch: tileTokens}
	params := contextParams(c, a)
	// All the cells that Engine.fill adds lie within the sliding window, so the window's cache needs the full size.
	params.SwaFull = 1
	e, err := newEngine(m, params, a)
	if err != nil {
		return nil, err
	}
	t := &trialContext{engine: e}
	_, err = e.Compute(ctx, []engine.Span{{Tokens: m.vocabulary.sampleText(sampleTokens)}})
	if err == nil {
		t.sample, err = e.save(0, fullState, nil)
	}
	if err != nil {
		e.freeContext()
		return nil, err
	}
	return t, nil
}

// timeCall times one call that continues the sequence: a decode step if tokens is 1, and otherwise a prefill chunk.
func (t *trialContext) timeCall(ctx context.Context, tokens int) (time.Duration, error) {
	e := t.engine
	span := engine.Span{Start: e.lengths[0], Tokens: e.model.vocabulary.sampleText(tokens), Logits: tokens == 1}
	start := time.Now()
	_, err := e.Compute(ctx, []engine.Span{span})
	return time.Since(start), err
}
