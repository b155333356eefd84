package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/services/openaiclient"
)

const (
	firstWord    = 1000
	longPrompt   = 1024
	longArrivals = 3
	longOutput   = 8
	aloneOutput  = 48
	chatPrompt   = 32
	// chatOutput is more than the chats get through before they are stopped.
	chatOutput   = 3000
	requestLimit = 10 * time.Minute
	// settle lets the server measured before come to rest: its threads stop spinning, and Baton saves its blocks.
	settle = 500 * time.Millisecond
)

// prompt returns new token ids each time, so that no cache helps.
func (c *client) prompt(length int) []int32 {
	const words = 9000
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = firstWord + c.prompts.Int32N(words)
	}
	return tokens
}

// sampling keeps the output to plain words, because llama-server sends no chunk for part of a character.
// It states every filter, because the servers' defaults differ.
type sampling struct {
	Temperature float64        `json:"temperature"`
	TopK        int            `json:"top_k"`
	TopP        float64        `json:"top_p"`
	MinP        float64        `json:"min_p"`
	LogitBias   map[string]int `json:"logit_bias"`
}

// anyWord draws among a hundred words, which leaves speculation nothing to guess.
func anyWord() sampling {
	const words = 100
	s := sampling{Temperature: 2, TopK: 40, TopP: 1, LogitBias: map[string]int{}}
	for word := range words {
		s.LogitBias[strconv.Itoa(firstWord+word)] = 100
	}
	return s
}

// stream returns how long after the request each token came. It calls first at the first.
func (c *client) stream(ctx context.Context, prompt []int32, output int, first func()) (arrivals []time.Duration, err error) {
	body, err := json.Marshal(struct {
		Prompt    []int32 `json:"prompt"`
		MaxTokens int     `json:"max_tokens"`
		Stream    bool    `json:"stream"`
		IgnoreEOS bool    `json:"ignore_eos"`
		sampling
	}{prompt, output, true, true, anyWord()})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestLimit)
	defer cancel()
	url, ended := c.route()
	defer ended()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url+"/v1/completions", bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	// llama-server closes a connection after a stream without saying so.
	request.Close = true
	sent := time.Now()
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, 500))
		return nil, fmt.Errorf("%s: %s", response.Status, text)
	}
	events := openaiclient.NewEvents(response.Body, 1<<20)
	for data := range events.All() {
		var chunk struct{ Choices []struct{ Text string } }
		if json.Unmarshal(data, &chunk) != nil || len(chunk.Choices) == 0 || chunk.Choices[0].Text == "" {
			continue
		}
		arrivals = append(arrivals, time.Since(sent))
		if len(arrivals) == 1 && first != nil {
			first()
		}
	}
	if events.Err() == nil && len(arrivals) != output {
		return nil, fmt.Errorf("%d tokens came in place of %d", len(arrivals), output)
	}
	return arrivals, events.Err()
}

// alone gives the TTFT of one request, and its mean time for a token.
func alone(prompt int) func(context.Context, *client) ([]time.Duration, error) {
	return func(ctx context.Context, c *client) ([]time.Duration, error) {
		arrivals, err := c.stream(ctx, c.prompt(prompt), aloneOutput, nil)
		if err != nil {
			return nil, err
		}
		return []time.Duration{arrivals[0], (arrivals[aloneOutput-1] - arrivals[0]) / (aloneOutput - 1)}, nil
	}
}

// together gives the time until all of so many requests, sent at once, have ended.
func together(count, prompt, output int) func(context.Context, *client) ([]time.Duration, error) {
	return func(ctx context.Context, c *client) ([]time.Duration, error) {
		group, ctx := errgroup.WithContext(ctx)
		started := time.Now()
		for range count {
			tokens := c.prompt(prompt)
			group.Go(func() error {
				_, err := c.stream(ctx, tokens, output, nil)
				return err
			})
		}
		err := group.Wait()
		return []time.Duration{time.Since(started)}, err
	}
}

// underLoad gives the worst gap of two chats while long prompts arrive one after another, and those prompts' median TTFT.
func underLoad(ctx context.Context, c *client) ([]time.Duration, error) {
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
