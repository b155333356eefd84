// Package openaiclient asks any OpenAI endpoint for a stream, and times its tokens as a client feels them.
package openaiclient

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/baton/baton/services/telemetry"

	"google.golang.org/protobuf/encoding/protojson"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/term/plaintext"
)

// maxReplyBytes bounds a list of models, an error and an event.
const maxReplyBytes = 4 << 20

// ParseURL takes a base URL as an SDK does, or the server's root, or a whole completion route.
func ParseURL(text string) (*url.URL, error) {
	base, err := url.Parse(text)
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, errors.New("must be an http or https URL, such as http://127.0.0.1:8000/v1")
	}
	path := strings.TrimRight(base.Path, "/")
	if short, whole := strings.CutSuffix(path, "/completions"); whole {
		path = strings.TrimSuffix(short, "/chat")
	} else if path == "" {
		path = "/v1"
	}
	base.Path, base.RawPath = path, ""
	return base, nil
}

// Client is safe for concurrent use.
type Client struct {
	base *url.URL
	key  string
	http *http.Client
	// newLimit is set once the endpoint has asked for max_completion_tokens.
	newLimit atomic.Bool
}

// New takes the transport over.
func New(base *url.URL, key string, transport *http.Transport) *Client {
	// Compression would gather tokens into bursts.
	transport.Proxy, transport.DisableCompression, transport.ForceAttemptHTTP2 = http.ProxyFromEnvironment, true, true
	return &Client{base: base, key: key, http: &http.Client{
		Transport: transport,
		// The key goes only where the operator said.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Close ends the idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Explain says why a call failed, in words that are safe to show and to store.
func (c *Client) Explain(ctx context.Context, err error) string {
	// The URL may hold a secret, and a server may repeat the key that it refuses.
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	message := cmp.Or(context.Cause(ctx), err).Error()
	if c.key != "" {
		message = strings.ReplaceAll(message, c.key, "[key]")
	}
	return fmt.Sprintf("%.400s", plaintext.Printable(message))
}

// Refusal is an answer with another status than 200.
type Refusal struct {
	Status  int
	Message string
	// Reason is the server's own words, if it gave any.
	Reason string
}

func (r Refusal) Error() string { return r.Message }

// Send passes on the trace of ctx. The caller closes the reply.
func (c *Client) Send(ctx context.Context, method, route string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.base.JoinPath(route).String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	// The nil header is not sent. It lets Go try again on a kept connection that the server had just closed.
	request.Header["Idempotency-Key"] = nil
	request.Header.Set("Content-Type", "application/json")
	if c.key != "" {
		request.Header.Set("Authorization", "Bearer "+c.key)
	}
	telemetry.LinkTo(ctx).Write(request.Header.Set)
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer func() { _ = response.Body.Close() }()
	var refusal struct {
		Error json.RawMessage
		// SGLang's and FastAPI's forms.
		Message, Detail string
	}
	var said struct{ Message string }
	// The status is enough, if the body is none of these.
	_ = json.NewDecoder(io.LimitReader(response.Body, maxReplyBytes)).Decode(&refusal)
	if json.Unmarshal(refusal.Error, &said) != nil {
		_ = json.Unmarshal(refusal.Error, &said.Message)
	}
	reason := cmp.Or(said.Message, refusal.Message, refusal.Detail)
	advice := reason
	if response.StatusCode < http.StatusTooManyRequests {
		advice = cmp.Or(said.Message, refusal.Message, "check --url")
	}
	return nil, Refusal{response.StatusCode, strings.TrimSuffix(fmt.Sprintf("%s answered %s: %s", route, response.Status, advice), ": "), reason}
}

// Get returns a whole reply.
func (c *Client) Get(ctx context.Context, route string) ([]byte, error) {
	reply, err := c.Send(ctx, http.MethodGet, route, nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = reply.Close() }()
	return io.ReadAll(io.LimitReader(reply, maxReplyBytes))
}

// Models returns their names, and whether the server is Baton.
func (c *Client) Models(ctx context.Context) (names []string, baton bool, err error) {
	content, err := c.Get(ctx, "models")
	if err != nil {
		return nil, false, err
	}
	var list struct {
		Data []struct {
			ID      string
			OwnedBy string `json:"owned_by"`
		}
	}
	if err := json.Unmarshal(content, &list); err != nil {
		return nil, false, fmt.Errorf("read the list of models: %w; check --url, or set --model", err)
	}
	for _, model := range list.Data {
		names, baton = append(names, model.ID), baton || model.OwnedBy == "baton"
	}
	return names, baton, nil
}

// Only returns the one name, or says to choose.
func Only(names []string) (string, error) {
	if len(names) != 1 {
		return "", fmt.Errorf("set --model; the endpoint lists %d: %s", len(names), strings.Join(names, ", "))
	}
	return names[0], nil
}

var lenient = protojson.UnmarshalOptions{DiscardUnknown: true}

// Workers is for Baton only.
func (c *Client) Workers(ctx context.Context) ([]*batonv1.Worker, error) {
	content, err := c.Get(ctx, "../baton/v1/workers")
	list := new(batonv1.ListWorkersResponse)
	if err == nil {
		err = lenient.Unmarshal(content, list)
	}
	return list.GetWorkers(), err
}
