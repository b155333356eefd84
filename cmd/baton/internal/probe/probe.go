// Package probe measures an OpenAI endpoint as a client feels it.
package probe

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"time"

	"github.com/baton/baton/cmd/baton/internal/client"
)

// maxReplyBytes bounds a list of models, an error and one event.
const maxReplyBytes = 4 << 20

// Config says what to probe.
type Config struct {
	URL                *url.URL
	Key, Model, Prompt string
	MaxTokens          int
	// TTFT and ITL are objectives; zero is none.
	TTFT, ITL, Timeout time.Duration
}

// Prober is for one goroutine.
type Prober struct {
	config Config
	client *http.Client
	// newLimit is set once the endpoint has asked for max_completion_tokens.
	newLimit bool
}

// New returns a prober that makes a new connection for each request, so that each has its set-up measured.
func New(c Config) *Prober {
	if strings.Trim(c.URL.Path, "/") == "" {
		c.URL = c.URL.JoinPath("v1")
	}
	return &Prober{config: c, client: &http.Client{
		// Compression would gather tokens into bursts.
		Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, DisableCompression: true, ForceAttemptHTTP2: true},
		// The key goes only where the operator said.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// sample is one request's times.
type sample struct {
	setup
	// ttft runs from when the connection was ready.
	ttft time.Duration
	gaps []time.Duration
	// server is what Baton says of the request; nil from any other server.
	server *record
}

func (p *Prober) measure(ctx context.Context) (sample, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, p.config.Timeout, fmt.Errorf("no whole answer within %s; raise --timeout", p.config.Timeout))
	defer cancel()
	s, err := p.ask(ctx)
	if err != nil && !p.newLimit && strings.Contains(err.Error(), "max_completion_tokens") {
		p.newLimit = true
		s, err = p.ask(ctx)
	}
	if err == nil {
		return s, nil
	}
	// The URL may hold a secret, and a server may repeat the key that it refuses.
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	message := cmp.Or(context.Cause(ctx), err).Error()
	if p.config.Key != "" {
		message = strings.ReplaceAll(message, p.config.Key, "[key]")
	}
	return s, fmt.Errorf("probe %s: %.400s", p.config.URL.Host, client.Printable(message))
}

func (p *Prober) ask(ctx context.Context) (s sample, err error) {
	if p.config.Model == "" {
		if p.config.Model, err = p.onlyModel(ctx); err != nil {
			return s, err
		}
	}
	type message struct {
		Role    string `json:"role"`
		Content string `json:"content"`
	}
	request := struct {
		Model    string    `json:"model"`
		Messages []message `json:"messages"`
		Stream   bool      `json:"stream"`
		OldLimit int       `json:"max_tokens,omitempty"`
		NewLimit int       `json:"max_completion_tokens,omitempty"`
	}{Model: p.config.Model, Messages: []message{{"user", cmp.Or(p.config.Prompt, rand.Text()[:8]+" is a ship. Tell a long story about it.")}}, Stream: true, OldLimit: p.config.MaxTokens}
	if p.newLimit {
		request.OldLimit, request.NewLimit = 0, request.OldLimit
	}
	body, err := json.Marshal(request)
	if err != nil {
		return s, err
	}
	watch := new(stopwatch)
	reply, err := p.send(httptrace.WithClientTrace(ctx, watch.hooks()), http.MethodPost, "chat/completions", body)
	if err != nil {
		return s, err
	}
	defer func() { _ = reply.Close() }()
	setup, ready := watch.read()
	s.setup = setup
	err = s.read(reply, ready)
	return s, err
}

func (p *Prober) send(ctx context.Context, method, route string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, p.config.URL.JoinPath(route).String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if request.Header.Set("Content-Type", "application/json"); p.config.Key != "" {
		request.Header.Set("Authorization", "Bearer "+p.config.Key)
	}
	response, err := p.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer func() { _ = response.Body.Close() }()
	var refusal struct{ Error struct{ Message string } }
	// The status is enough, if the body is not OpenAI's.
	_ = json.NewDecoder(io.LimitReader(response.Body, maxReplyBytes)).Decode(&refusal)
	return nil, fmt.Errorf("%s answered %s: %s", route, response.Status, cmp.Or(refusal.Error.Message, "check --url"))
}

func (p *Prober) onlyModel(ctx context.Context) (string, error) {
	reply, err := p.send(ctx, http.MethodGet, "models", nil)
	if err != nil {
		return "", err
	}
	defer func() { _ = reply.Close() }()
	var list struct{ Data []struct{ ID string } }
	if err := json.NewDecoder(io.LimitReader(reply, maxReplyBytes)).Decode(&list); err != nil {
		return "", fmt.Errorf("read the list of models: %w; check --url, or set --model", err)
	}
	var names []string
	for _, model := range list.Data {
		names = append(names, model.ID)
	}
	if len(names) != 1 {
		return "", fmt.Errorf("set --model; the endpoint lists %d: %s", len(names), strings.Join(names, ", "))
	}
	return names[0], nil
}
