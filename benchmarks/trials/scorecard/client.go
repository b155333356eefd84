package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/services/openaiclient"
)

// firstWord is where the token ids begin that are plain words in common vocabularies.
const firstWord = 1000

// client sends one arm's requests, each to the replica that has the fewest in flight.
type client struct {
	name     string
	replicas []replica
	// prompts has the same seed in every arm, so that all arms get the same prompts.
	prompts *rand.Rand

	mu       sync.Mutex
	inFlight []int
}

type replica struct {
	server *servers.Server
	api    *openaiclient.Client
}

// startArm starts an arm's servers, and returns once every replica has served a long prompt.
func startArm(ctx context.Context, a arm) (*client, error) {
	c := &client{name: a.name, prompts: rand.New(rand.NewPCG(0, 0)), inFlight: make([]int, len(a.commands))}
	for _, command := range a.commands {
		server, err := command.Start(ctx)
		if err != nil {
			c.stop()
			return nil, err
		}
		// No connection is reused, because llama-server closes one after a stream without saying so.
		c.replicas = append(c.replicas, replica{server, openaiclient.New(server.BaseURL(), "", &http.Transport{DisableKeepAlives: true})})
	}
	if _, err := together(len(c.replicas), longPrompt, aloneOutput)(ctx, c); err != nil {
		c.stop()
		return nil, fmt.Errorf("warm up %s: %w", a.name, err)
	}
	// Arms with more replicas have drawn more prompts for their warm-up.
	c.prompts = rand.New(rand.NewPCG(1, 1))
	return c, nil
}

func (c *client) stop() {
	for _, r := range c.replicas {
		r.server.Stop()
	}
}

// prompt returns new token ids each time, so that no cache helps.
func (c *client) prompt(length int) []int32 {
	const words = 9000
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = firstWord + c.prompts.Int32N(words)
	}
	return tokens
}

// pickReplica returns the replica for a request, and a function to call when that request has ended.
func (c *client) pickReplica() (_ replica, release func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.inFlight, slices.Min(c.inFlight))
	c.inFlight[i]++
	return c.replicas[i], func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.inFlight[i]--
	}
}

// stream returns how long after the request each token came, also after an error. It calls onFirst, if set, at the first token.
func (c *client) stream(ctx context.Context, prompt []int32, output int, onFirst func()) (arrivals []time.Duration, err error) {
	request := openaiclient.Request{
		Prompt: openaiclient.TokenPrompt(prompt), MaxTokens: output, IgnoreEOS: true, OnFirstChunk: onFirst,
		// Every filter is stated, because the servers' defaults differ.
		Temperature: new(2.0), TopK: new(40), TopP: new(1.0), MinP: new(0.0), LogitBias: anyOfAHundredWords(),
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	r, release := c.pickReplica()
	defer release()
	sent := time.Now()
	answer, err := r.api.Stream(ctx, request)
	for _, at := range answer.Chunks {
		arrivals = append(arrivals, at.Sub(sent))
	}
	if err == nil && len(arrivals) != output {
		err = fmt.Errorf("%d tokens came in place of %d", len(arrivals), output)
	}
	return arrivals, err
}

// anyOfAHundredWords is a logit bias that keeps the output to plain words, because llama-server sends no chunk for part of
// a character. At a high temperature the words come at random, which leaves speculation nothing to predict.
func anyOfAHundredWords() map[int32]float64 {
	bias := map[int32]float64{}
	for word := range int32(100) {
		bias[firstWord+word] = 100
	}
	return bias
}
