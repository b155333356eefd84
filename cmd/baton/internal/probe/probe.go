// Package probe measures the latencies of an OpenAI endpoint from the client's side.
package probe

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/openaiclient"
)

// Config says what to probe.
type Config struct {
	URL                *url.URL
	Key, Model, Prompt string
	MaxTokens          int
	// TTFT and ITL are objectives; zero is none.
	TTFT, ITL, Timeout time.Duration
}

// Prober sends the probes. It is not safe for concurrent use.
type Prober struct {
	config    Config
	transport *http.Transport
	client    *openaiclient.Client
}

// New returns a prober that makes a new connection for each request, so that every request measures DNS, TCP and TLS too.
func New(c Config) *Prober {
	transport := &http.Transport{DisableKeepAlives: true}
	return &Prober{config: c, transport: transport, client: openaiclient.New(c.URL, c.Key, transport)}
}

// sample is one request's times.
type sample struct {
	setup
	// ttft runs from when the connection was ready.
	ttft time.Duration
	gaps []time.Duration
	// server is Baton's record of the request. It is nil if the endpoint is not Baton.
	server *batonv1.Record
}

func (p *Prober) measure(ctx context.Context) (sample, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, p.config.Timeout, fmt.Errorf("no whole answer within %s; raise --timeout", p.config.Timeout))
	defer cancel()
	s, err := p.ask(ctx)
	if err != nil {
		return s, fmt.Errorf("probe %s: %s", p.config.URL.Host, p.client.Explain(ctx, err))
	}
	return s, nil
}

func (p *Prober) ask(ctx context.Context) (s sample, err error) {
	if p.config.Model == "" {
		names, _, err := p.client.Models(ctx)
		if err != nil {
			return s, err
		}
		p.config.Model, err = openaiclient.Only(names)
		if err != nil {
			return s, err
		}
	}
	// The random name keeps the prompt out of every prefix cache.
	prompt := cmp.Or(p.config.Prompt, rand.Text()[:8]+" is a ship. Tell a long story about it.")
	watch := new(stopwatch)
	answer, err := p.client.Stream(httptrace.WithClientTrace(ctx, watch.hooks()), openaiclient.Request{
		Model: p.config.Model, MaxTokens: p.config.MaxTokens,
		Messages: []openaiclient.Message{{Role: "user", Content: prompt}},
	})
	if err != nil {
		return s, err
	}
	setup, ready := watch.read()
	return sample{setup: setup, ttft: answer.Chunks[0].Sub(ready), gaps: answer.Gaps(), server: answer.Record}, nil
}
