package main

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/benchmarks/load"
)

const (
	longPrompt   = 1024
	longArrivals = 3
	longOutput   = 8
	aloneOutput  = 48
	chatPrompt   = 32
	// chatOutput is more tokens than the background chats can generate before they are cancelled.
	chatOutput     = 3000
	requestTimeout = 10 * time.Minute
	// settleTime lets the server that was measured before come to rest: its threads stop spinning, and Baton saves its blocks.
	settleTime = 500 * time.Millisecond
)

// alone measures one request on an idle server: its TTFT, and its mean time for each further token.
func alone(prompt int) func(context.Context, *client) ([]time.Duration, error) {
	return func(ctx context.Context, c *client) ([]time.Duration, error) {
		arrivals, err := c.stream(ctx, c.prompt(prompt), aloneOutput, nil)
		if err != nil {
			return nil, err
		}
		return []time.Duration{arrivals[0], (arrivals[aloneOutput-1] - arrivals[0]) / (aloneOutput - 1)}, nil
	}
}

// together sends so many requests at once, and measures the time until all have ended.
func together(count, prompt, output int) func(context.Context, *client) ([]time.Duration, error) {
	return func(ctx context.Context, c *client) ([]time.Duration, error) {
		started := time.Now()
		_, err := load.Drive(ctx, load.Loop{Requests: count, Concurrency: count}, func(int) load.Send[[]time.Duration] {
			tokens := c.prompt(prompt)
			return func(ctx context.Context, _ load.Dispatch) ([]time.Duration, error) {
				return c.stream(ctx, tokens, output, nil)
			}
		})
		return []time.Duration{time.Since(started)}, err
	}
}

// underLoad measures the worst gap of two chats while long prompts arrive one after another, and those prompts' median TTFT.
func underLoad(ctx context.Context, c *client) ([]time.Duration, error) {
	// errDone makes the group cancel the chats.
	errDone := errors.New("the long prompts are done")
	group, ctx := errgroup.WithContext(ctx)
	var chats [2][]time.Duration
	var streaming sync.WaitGroup
	for i := range chats {
		prompt := c.prompt(chatPrompt)
		streaming.Add(1)
		started := sync.OnceFunc(streaming.Done)
		group.Go(func() (err error) {
			defer started()
			chats[i], err = c.stream(ctx, prompt, chatOutput, started)
			if err == nil {
				err = errors.New("a chat ended before the long prompts did")
			}
			return err
		})
	}
	var ttfts []time.Duration
	group.Go(func() error {
		streaming.Wait()
		for range longArrivals {
			arrivals, err := c.stream(ctx, c.prompt(longPrompt), longOutput, nil)
			if err != nil {
				return err
			}
			ttfts = append(ttfts, arrivals[0])
		}
		return errDone
	})
	if err := group.Wait(); !errors.Is(err, errDone) {
		return nil, err
	}
	var worst time.Duration
	for _, arrivals := range chats {
		for i := 1; i < len(arrivals); i++ {
			worst = max(worst, arrivals[i]-arrivals[i-1])
		}
	}
	slices.Sort(ttfts)
	return []time.Duration{worst, ttfts[len(ttfts)/2]}, nil
}
