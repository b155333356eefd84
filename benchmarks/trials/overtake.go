package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/baton/baton/benchmarks/internal/wait"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	longTokens, shortTokens = 3000, 32
	overtakeRounds          = 7
	// headStart lets the long prompt's first chunk just begin, which is the worst case for the short prompt.
	headStart = 50 * time.Millisecond
)

// overtakeTrial measures how long a short prompt waits when it is sent just after a long one.
func overtakeTrial(ctx context.Context, e *env) error {
	flags := e.realFlags("--split", "always")
	if e.prefillBatch > 0 {
		flags = append(flags, "--prefill-batch", strconv.Itoa(e.prefillBatch))
	}
	f, err := startFleet(ctx, e.baton, flags)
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
	for range overtakeRounds * e.repeats {
		short, err := f.generateAlone(ctx, wordTokens(random, shortTokens), 1)
		if err != nil {
			return err
		}
		// The decode worker computes a prompt's last token, so this prompt is exactly one chunk for the prefill worker.
		full, err := f.generateAlone(ctx, wordTokens(random, batch+1), 1)
		if err != nil {
			return err
		}
		second, err := behindLong(ctx, f, random)
		if err != nil {
			return err
		}
		idle = append(idle, short)
		chunk = append(chunk, full)
		behind = append(behind, second)
		waits = append(waits, second.ttftMS()-short.ttftMS())
	}
	r := newReport("overtake: %d tokens sent %s after %d, with --split always; medians (quartiles) of %d rounds\n%s: %s",
		shortTokens, headStart, longTokens, len(waits), e.model, f.placements())
	r.row("Idle TTFT (ms)", "%s", idle.describe())
	r.row("TTFT behind the long prompt (ms)", "%s", behind.describe())
	r.rounds("Its wait (ms)", waits)
	r.rounds(fmt.Sprintf("One chunk of %d tokens (ms)", batch), chunk.ttfts())
	r.ratios("Wait ÷ one chunk", waits, chunk.ttfts(), atMost(1))
	return r.print()
}

// behindLong sends a long prompt and then a short one. It returns the short prompt's reply, once the fleet is idle again.
func behindLong(ctx context.Context, f *fleet, random *rand.Rand) (r reply, err error) {
	long, short := wordTokens(random, longTokens), wordTokens(random, shortTokens)
	if err := wait.Sleep(ctx, settleTime); err != nil {
		return r, err
	}
	longCtx, cancel := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() {
		_, err := f.generate(longCtx, time.Now(), long, 1, nil)
		if longCtx.Err() != nil {
			err = nil
		}
		ended <- err
	}()
	err = wait.Sleep(ctx, headStart)
	if err == nil {
		r, err = f.generate(ctx, time.Now(), short, 1, nil)
	}
	cancel()
	err = errors.Join(err, <-ended)
	if err != nil {
		return r, err
	}
	return r, f.awaitIdle(ctx)
}
