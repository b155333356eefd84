package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"

	"github.com/baton/baton/benchmarks/internal/wait"
)

const (
	longTokens, shortTokens = 3000, 32
	overtakeRounds          = 7
	// headStart lets the long prompt's first chunk begin, which is the worst case.
	headStart = 50 * time.Millisecond
)

// overtake sends a short prompt just after a long one.
func (b *bench) overtake(ctx context.Context) error {
	flags := b.realFlags("--split", "always")
	if b.prefillBatch > 0 {
		flags = append(flags, "--prefill-batch", strconv.Itoa(b.prefillBatch))
	}
	f, err := b.up(ctx, flags)
	if err != nil {
		return err
	}
	defer f.stop()
	prefiller := slices.IndexFunc(f.workers, func(w *batonv1.Worker) bool { return w.GetRole() == "prefill" })
	if prefiller < 0 {
		return errors.New("the gateway lists no prefill worker")
	}
	batch := int(f.workers[prefiller].GetCapacity().GetBatchTokens())

	random := seeded(1, 0)
	var idle, chunk, behind series
	var waits []float64
	for range overtakeRounds * b.repeats {
		short, err := f.alone(ctx, words(random, shortTokens), 1)
		if err != nil {
			return err
		}
		// Prefill leaves the last token to decode.
		full, err := f.alone(ctx, words(random, batch+1), 1)
		if err != nil {
			return err
		}
		second, err := behindLong(ctx, f, random)
		if err != nil {
			return err
		}
		idle, chunk, behind = append(idle, short), append(chunk, full), append(behind, second)
		waits = append(waits, second.ttftMS()-short.ttftMS())
	}
	r := newReport("overtake: %d tokens sent %s after %d, with --split always; medians (quartiles) of %d rounds\n%s: %s",
		shortTokens, headStart, longTokens, len(waits), b.model, f.placements())
	r.row("Idle TTFT (ms)", "%s", idle.describe())
	r.row("TTFT behind the long prompt (ms)", "%s", behind.describe())
	r.rounds("Its wait (ms)", waits)
	r.rounds(fmt.Sprintf("One chunk of %d tokens (ms)", batch), chunk.ttfts())
	r.ratios("Wait ÷ one chunk", waits, chunk.ttfts(), atMost(1))
	return r.print()
}

// behindLong returns the short prompt's reply, and leaves the fleet idle.
func behindLong(ctx context.Context, f *fleet, random *rand.Rand) (r reply, err error) {
	long, short := words(random, longTokens), words(random, shortTokens)
	if err := wait.Sleep(ctx, settle); err != nil {
		return r, err
	}
	wanted, cancel := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() {
		_, err := f.generate(wanted, time.Now(), long, 1)
		if wanted.Err() != nil {
			err = nil
		}
		ended <- err
	}()
	err = wait.Sleep(ctx, headStart)
	if err == nil {
		r, err = f.generate(ctx, time.Now(), short, 1)
	}
	cancel()
	err = errors.Join(err, <-ended)
	if err != nil {
		return r, err
	}
	return r, f.awaitIdle(ctx)
}
