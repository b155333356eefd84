package openai

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/baton/baton/services/cluster/rpc"

	"github.com/baton/baton/services/openaiclient"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

const (
	// Many servers send their status only with the first token.
	statusLimit    = 2 * time.Minute
	connectLimit   = 5 * time.Second
	errorBodyBytes = 64 << 10
)

// Endpoint is another server of OpenAI's API. It implements relay.Endpoint.
type Endpoint struct {
	base   *url.URL
	key    string
	client *http.Client
}

// NewEndpoint takes the URL that an SDK would, which usually ends in /v1.
func NewEndpoint(base *url.URL, key string) *Endpoint {
	return &Endpoint{base: base, key: key, client: &http.Client{
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, DialContext: (&net.Dialer{Timeout: connectLimit}).DialContext, ForceAttemptHTTP2: true,
			TLSHandshakeTimeout: connectLimit, ResponseHeaderTimeout: statusLimit, IdleConnTimeout: time.Minute, MaxIdleConnsPerHost: 64,
		},
		// Prompts go only where the operator said.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Close drops the idle connections.
func (e *Endpoint) Close() { e.client.CloseIdleConnections() }

// Host implements relay.Endpoint.
func (e *Endpoint) Host() string { return e.base.Host }

// Stream implements relay.Endpoint.
func (e *Endpoint) Stream(ctx context.Context, request relay.Request, emit func(*batonv1.Event) error) error {
	err := e.stream(ctx, request, emit)
	if err == nil {
		return nil
	}
	// The URL may hold a secret, and a server may repeat the key that it refuses.
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	describe := func(message string) string {
		if e.key != "" {
			message = strings.ReplaceAll(message, e.key, "[key]")
		}
		return fmt.Sprintf("the fallback endpoint failed: %.300s", message)
	}
	failure := &relay.Error{Code: codes.Unavailable, Message: describe(err.Error())}
	if quoted, ok := errors.AsType[quotedError](err); ok {
		failure.Unquoted = describe(quoted.kind)
	}
	return failure
}

// quotedError has an endpoint's own words.
type quotedError struct{ kind, words string }

func (q quotedError) Error() string { return q.kind + " " + q.words }

func (e *Endpoint) stream(ctx context.Context, request relay.Request, emit func(*batonv1.Event) error) error {
	b, err := bodyOf(request)
	if err != nil {
		return err
	}
	data, err := json.Marshal(b)
	if err != nil {
		return err
	}
	route := "completions"
	if request.Chat != nil {
		route = "chat/completions"
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, e.base.JoinPath(route).String(), bytes.NewReader(data))
	if err != nil {
		return err
	}
	post.Header.Set("Content-Type", "application/json")
	telemetry.LinkTo(ctx).Write(post.Header.Set)
	post.Header.Set("X-Request-Id", relay.CallerOf(ctx).RequestID)
	if e.key != "" {
		post.Header.Set("Authorization", "Bearer "+e.key)
	}
	response, err := e.client.Do(post)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		var refusal failure
		// The status is enough, if the body is not OpenAI's.
		_ = json.NewDecoder(io.LimitReader(response.Body, errorBodyBytes)).Decode(&refusal)
		return quotedError{fmt.Sprint("status ", response.StatusCode), cmp.Or(refusal.Error.Message, http.StatusText(response.StatusCode))}
	}
	return (&reader{emit: emit, answers: make([]remoteAnswer, request.Answers())}).read(response.Body)
}

// reader turns an endpoint's chunks into events.
type reader struct {
	emit    func(*batonv1.Event) error
	answers []remoteAnswer
	model   string
	usage   *batonv1.Usage
}

type remoteAnswer struct {
	calls  int32
	reason batonv1.FinishReason
}

// remoteChunk leaves out the fields whose types differ between servers.
type remoteChunk struct {
	Model   string
	Choices []choice
	Usage   *usage
	Error   *struct{ Message string }
}

func (r *reader) read(stream io.Reader) error {
	events := openaiclient.NewEvents(stream, rpc.MaxMessageBytes)
	for data := range events.All() {
		var chunk remoteChunk
		if err := json.Unmarshal(data, &chunk); err != nil {
			return fmt.Errorf("it sent a malformed chunk: %w", err)
		}
		if err := r.take(chunk); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(r.answers, func(a remoteAnswer) bool { return a.reason == batonv1.FinishReason_FINISH_REASON_UNSPECIFIED }) {
		return cmp.Or(events.Err(), errors.New("its stream ended before the answer did"))
	}
	// Only now is the usage known.
	for i, a := range r.answers {
		finish := &batonv1.Finish{Index: int32(i), Reason: a.reason, Usage: r.usage}
		if err := r.emit(&batonv1.Event{Model: r.model, Kind: &batonv1.Event_Finish{Finish: finish}}); err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) take(chunk remoteChunk) error {
	if chunk.Error != nil {
		return quotedError{"it sent an error", strconv.Quote(chunk.Error.Message)}
	}
	r.model = cmp.Or(r.model, chunk.Model)
	if chunk.Usage != nil {
		r.usage = &batonv1.Usage{PromptTokens: chunk.Usage.PromptTokens, CompletionTokens: chunk.Usage.CompletionTokens, CachedTokens: chunk.Usage.Details.CachedTokens}
	}
	for _, c := range chunk.Choices {
		if c.Index < 0 || int(c.Index) >= len(r.answers) {
			return fmt.Errorf("it sent answer %d of %d", c.Index, len(r.answers))
		}
		delta, err := r.answers[c.Index].take(c)
		if err == nil && len(delta.GetText())+len(delta.GetReasoning())+len(delta.GetToolCalls())+len(delta.GetLogprobs()) > 0 {
			err = r.emit(&batonv1.Event{Model: r.model, Kind: &batonv1.Event_Delta{Delta: delta}})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (a *remoteAnswer) take(c choice) (*batonv1.Delta, error) {
	t := cmp.Or(c.Delta, &turn{})
	delta := &batonv1.Delta{Index: c.Index, Text: *cmp.Or(t.Content, c.Text, new("")), Reasoning: cmp.Or(t.ReasoningContent, t.Reasoning), Logprobs: c.Logprobs.proto()}
	for _, call := range t.ToolCalls {
		index := a.calls
		if call.Index != nil {
			index = *call.Index
		} else if call.Function.Name == "" {
			index--
		}
		if index < 0 || index > a.calls {
			return nil, fmt.Errorf("it sent call %d after %d calls", index, a.calls)
		}
		piece := &batonv1.ToolCallDelta{Index: index, Arguments: call.Function.Arguments}
		if index == a.calls {
			piece.Id, piece.Name = call.ID, call.Function.Name
			a.calls++
		}
		delta.ToolCalls = append(delta.ToolCalls, piece)
	}
	if c.FinishReason != nil && *c.FinishReason != "" {
		a.reason = batonv1.FinishReason_FINISH_REASON_STOP
		for reason, name := range finishReasons {
			if name == *c.FinishReason {
				a.reason = reason
			}
		}
	}
	return delta, nil
}
