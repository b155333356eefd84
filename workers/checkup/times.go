package checkup

import (
	"context"
	"fmt"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/sampling"
)

const (
	// Streams make a block's worth of steps, or on a slow device leastSteps and as many more as stepBudget allows.
	mostSteps    = kvtransfer.BlockTokens
	leastSteps   = 4
	stepBudget   = 5 * time.Second
	leastExports = 5

	// StreamTokens is the KV space that Time needs for each stream.
	StreamTokens = promptTokens + mostSteps
)

// Times are medians in milliseconds, with so many streams in the engine.
type Times struct {
	Streams int `json:"streams"`
	// Step and Sampling are for all streams together, at temperature 1.
	Step     float64 `json:"step_ms"`
	Sampling float64 `json:"sampling_ms"`
	// Export is for one stream's answer of AnswerTokens tokens, whose cells lie between the other streams'.
	Export       float64 `json:"export_ms"`
	AnswerTokens int     `json:"answer_tokens"`
	// Import is for one block of a prompt.
	Import float64 `json:"import_ms"`
}

// Time decodes so many streams that all continue the prefilled prompt.
func Time(ctx context.Context, e engine.Engine, p Prefilled, streams int) (Times, error) {
	var imports, exports []time.Duration
	defer func() {
		for slot := range streams {
			e.Clear(slot)
		}
	}()
	for slot := range streams {
		started := time.Now()
		if err := p.importInto(e, slot); err != nil {
			return Times{}, err
		}
		imports = append(imports, time.Since(started)*kvtransfer.BlockTokens/promptTokens)
	}
	steps, samplings, err := decode(ctx, e, streams)
	if err != nil {
		return Times{}, err
	}
	first := promptTokens
	if e.Info().WholeState {
		first = 0
	}
	for i := range max(streams, leastExports) {
		started := time.Now()
		if _, err := e.Export(i%streams, first, promptTokens+len(steps)); err != nil {
			return Times{}, fmt.Errorf("export: %w", err)
		}
		exports = append(exports, time.Since(started))
	}
	median := func(times []time.Duration) float64 { return stats.Percentiles(times).GetP50() }
	return Times{Streams: streams, Step: median(steps), Sampling: median(samplings), Export: median(exports), AnswerTokens: len(steps), Import: median(imports)}, nil
}

// decode returns the time of each step, and of its sampling.
func decode(ctx context.Context, e engine.Engine, streams int) (steps, samplings []time.Duration, err error) {
	tokens := prompt(e, 1)
	rules, err := sampling.NewRules(e.Vocabulary(), &batonv1.DecodeStart{Prompt: tokens, Parameters: &batonv1.Parameters{IgnoreEos: true}})
	if err != nil {
		return nil, nil, err
	}
	spans, draws := make([]engine.Span, streams), make([]sampling.Draw, streams)
	for slot := range streams {
		spans[slot] = engine.Span{Slot: slot, Start: promptTokens, Tokens: []int32{tokens[0]}, Logits: true}
		draws[slot].Sampler = rules.Sampler(int32(slot))
	}
	began := time.Now()
	for len(steps) < leastSteps || len(steps) < mostSteps && time.Since(began) < stepBudget {
		started := time.Now()
		logits, err := e.Compute(ctx, spans)
		if err != nil {
			return nil, nil, fmt.Errorf("step: %w", err)
		}
		steps = append(steps, time.Since(started))

		for slot := range draws {
			draws[slot].Logits, draws[slot].Tokens = logits[slot], nil
		}
		started = time.Now()
		sampling.DrawAll(draws)
		samplings = append(samplings, time.Since(started))
		for slot, draw := range draws {
			if draw.Err != nil {
				return nil, nil, fmt.Errorf("sample: %w", draw.Err)
			}
			spans[slot].Start++
			spans[slot].Tokens[0] = draw.Tokens[0].GetId()
		}
	}
	return steps, samplings, nil
}
