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

// prefixReplies has, for each round, one cold reply, warmQuestions warm replies, and one reply after a restart.
type prefixReplies struct {
	cold, warm, restarted series
	placements            string
}

// prefixTrial asks new questions under one long system prompt: cold, warm, and after a restart.
func prefixTrial(ctx context.Context, e *env) error {
	dir, err := os.MkdirTemp(e.baton.Dir, "kv")
	if err != nil {
		return err
	}
	var got prefixReplies
	var warm []float64
	for round := range prefixRounds * e.repeats {
		if err := prefixRound(ctx, e, e.realFlags("--kv-disk", "1GiB", "--kv-disk-dir", dir), seeded(round, 0), &got); err != nil {
			return err
		}
		warm = append(warm, spread.Median(got.warm[round*warmQuestions:].ttfts()))
	}
	r := newReport("prefix: a %d-token system prompt and a new %d-token question; medians (quartiles) of %d rounds\n%s: %s",
		systemTokens, questionTokens, len(got.cold), e.model, got.placements)
	r.row("Cold TTFT (ms)", "%s", got.cold.describe())
	r.row("Warm TTFT (ms)", "%s", got.warm.describe())
	r.row("First TTFT after a restart (ms)", "%s", got.restarted.describe())
	r.ratios("Warm ÷ cold", warm, got.cold.ttfts(), atMost(0.1))
	r.ratios("After a restart ÷ cold", got.restarted.ttfts(), got.cold.ttfts(), atMost(0.1))
	return r.print()
}

func prefixRound(ctx context.Context, e *env, flags []string, random *rand.Rand, got *prefixReplies) error {
	system := wordTokens(random, systemTokens)
	// startAndAsk starts the fleet, asks one question for each of the given series, and stops the fleet.
	startAndAsk := func(into ...*series) error {
		f, err := startFleet(ctx, e.baton, flags)
		if err != nil {
			return err
		}
		defer f.stop()
		got.placements = f.placements()
		for _, s := range into {
			r, err := f.generateAlone(ctx, slices.Concat(system, wordTokens(random, questionTokens)), 1)
			if err != nil {
				return err
			}
			*s = append(*s, r)
		}
		return nil
	}
	coldThenWarm := append([]*series{&got.cold}, slices.Repeat([]*series{&got.warm}, warmQuestions)...)
	if err := startAndAsk(coldThenWarm...); err != nil {
		return err
	}
	return startAndAsk(&got.restarted)
}
