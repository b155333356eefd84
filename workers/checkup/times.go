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
	// Time runs at least minSteps decode steps, and then more until it has maxSteps or has used up stepBudget.
	minSteps   = 4
	maxSteps   = kvtransfer.BlockTokens
	stepBudget = 5 * time.Second
	// minExports gives the median enough samples when there are few streams.
	minExports = 5

	// StreamTokens is the KV space that Time needs for each stream.
	StreamTokens = promptTokens + maxSteps
)

// Times are the median times of a decode worker's calls, in milliseconds.
type Times struct {
	// Streams is how many sequences were in the engine.
	Streams int `json:"streams"`
	// Step is one decode step of all streams, and Sampling is sampling their tokens at temperature 1.
	Step     float64 `json:"step_ms"`
	Sampling float64 `json:"sampling_ms"`
	// Export is exporting one stream's output of AnswerTokens tokens. Its KV is interleaved with the other streams' in the
	// cache, as it is under real load.
	Export       float64 `json:"export_ms"`
	AnswerTokens int     `json:"answer_tokens"`
	// Import is importing one block of a prompt.
	Import float64 `json:"import_ms"`
}

// Time imports the prefilled prompt into that many slots, decodes them as one batch, exports their outputs, and times
// each.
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
	steps, samplings, err := timeSteps(ctx, e, streams)
	if err != nil {
		return Times{}, err
	}
	for i := range max(streams, minExports) {
		started := time.Now()
		if _, err := e.Export(i%streams, promptTokens, promptTokens+len(steps)); err != nil {
			return Times{}, fmt.Errorf("export: %w", err)
		}
		exports = append(exports, time.Since(started))
	}
	median := func(times []time.Duration) float64 { return stats.Percentiles(times).GetP50() }
	return Times{
		Streams:      streams,
		Step:         median(steps),
		Sampling:     median(samplings),
		Export:       median(exports),
		AnswerTokens: len(steps),
		Import:       median(imports),
	}, nil
}

// timeSteps decodes the streams, and returns how long each step and each step's sampling took.
func timeSteps(ctx context.Context, e engine.Engine, streams int) (steps, samplings []time.Duration, err error) {
	tokens := prompt(e, promptSeed)
	rules, err := sampling.NewParams(e.Vocabulary(), &batonv1.DecodeStart{Prompt: tokens, Parameters: &batonv1.Parameters{IgnoreEos: true}})
	if err != nil {
		return nil, nil, err
	}
	spans := make([]engine.Span, streams)
	draws := make([]sampling.Draw, streams)
	for slot := range streams {
		spans[slot] = engine.Span{Slot: slot, Start: promptTokens, Tokens: []int32{tokens[0]}, Logits: true}
		draws[slot].Sampler = rules.Sampler(int32(slot))
	}
	began := time.Now()
	for len(steps) < minSteps || (len(steps) < maxSteps && time.Since(began) < stepBudget) {
		started := time.Now()
		logits, err := e.Compute(ctx, spans)
		if err != nil {
			return nil, nil, fmt.Errorf("step: %w", err)
		}
		steps = append(steps, time.Since(started))

		for slot := range draws {
			draws[slot].Logits = logits[slot]
			draws[slot].Tokens = nil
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
