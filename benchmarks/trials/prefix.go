package main

import (
	"context"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/baton/baton/benchmarks/internal/spread"
)

const (
	systemTokens, questionTokens = 2000, 50
	prefixRounds, warmQuestions  = 3, 3
)

// prefixReplies has warmQuestions warm replies for each round.
type prefixReplies struct {
	cold, warm, restarted series
	placements            string
}

// prefix asks new questions under one long system prompt: cold, warm, and after a restart.
func (b *bench) prefix(ctx context.Context) error {
	dir, err := os.MkdirTemp(b.baton.Dir, "kv")
	if err != nil {
		return err
	}
	var got prefixReplies
	var warm []float64
	for round := range prefixRounds * b.repeats {
		if err := b.prefixRound(ctx, b.realFlags("--kv-disk", "1GiB", "--kv-disk-dir", dir), seeded(round, 0), &got); err != nil {
			return err
		}
		warm = append(warm, spread.Median(got.warm[round*warmQuestions:].ttfts()))
	}
	r := newReport("prefix: a %d-token system prompt and a new %d-token question; medians (quartiles) of %d rounds\n%s: %s",
		systemTokens, questionTokens, len(got.cold), b.model, got.placements)
	r.row("Cold TTFT (ms)", "%s", got.cold.describe())
	r.row("Warm TTFT (ms)", "%s", got.warm.describe())
	r.row("First TTFT after a restart (ms)", "%s", got.restarted.describe())
	r.ratios("Warm ÷ cold", warm, got.cold.ttfts(), atMost(0.1))
	r.ratios("After a restart ÷ cold", got.restarted.ttfts(), got.cold.ttfts(), atMost(0.1))
	return r.print()
}

func (b *bench) prefixRound(ctx context.Context, flags []string, random *rand.Rand, got *prefixReplies) error {
	system := words(random, systemTokens)
	// life is one run of the fleet, with a question for each of the series.
	life := func(into ...*series) error {
		f, err := b.up(ctx, flags)
		if err != nil {
			return err
		}
		defer f.stop()
		got.placements = f.placements()
		for _, s := range into {
			r, err := f.alone(ctx, slices.Concat(system, words(random, questionTokens)), 1)
			if err != nil {
				return err
			}
			*s = append(*s, r)
		}
		return nil
	}
	if err := life(append([]*series{&got.cold}, slices.Repeat([]*series{&got.warm}, warmQuestions)...)...); err != nil {
		return err
	}
	return life(&got.restarted)
}
