// Package openaiclient is Baton's one HTTP client for servers of OpenAI's API: the gateway's fallback endpoints, the vLLM and
// SGLang servers behind workers, and whatever server the benchmarks and the probe measure.
//
// The package owns what those callers share: the key, the trace headers, the refusal to follow redirects, a bound on every
// reply, server-sent events, and the forms that servers give their errors. A caller brings its own request body and chunk type:
//
//	client := openaiclient.New(base, key, &http.Transport{ResponseHeaderTimeout: time.Minute})
//	defer client.Close()
//
//	events, err := client.Open(ctx, openaiclient.Call{Route: "chat/completions", Body: body})
//	if err != nil {
//		return err // a *StatusError if the server answered, or else the transport's error
//	}
//	defer events.Close()
//	for chunk, err := range openaiclient.Chunks[myChunk](events) {
//		if err != nil {
//			return err // an *InlineError if the server reported it, or else a malformed chunk or a broken stream
//		}
//		use(chunk)
//	}
//
// The loop also ends without an error when the server closes the stream early, so the caller checks that it saw a finish reason.
// [Client.Fetch] and [FetchJSON] read a reply that is not a stream. An error may hold the key or a secret in the URL, so it goes
// through [Client.Explain] before it is shown or logged.
//
// [Client.Stream] builds on Open for callers that only want to know when each token arrived.
package openaiclient

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/services/term/plaintext"
)

// defaultMaxBytes bounds a reply or an event unless the call sets its own bound.
const defaultMaxBytes = 4 << 20

// ParseURL returns the base URL of an API. It accepts a base URL as an SDK takes it, the server's root, or a whole completion route.
func ParseURL(text string) (*url.URL, error) {
	base, err := url.Parse(text)
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, errors.New("must be an http or https URL, such as http://127.0.0.1:8000/v1")
	}
	path := strings.TrimRight(base.Path, "/")
	if parent, isRoute := strings.CutSuffix(path, "/completions"); isRoute {
		path = strings.TrimSuffix(parent, "/chat")
	} else if path == "" {
		path = "/v1"
	}
	base.Path = path
	base.RawPath = ""
	return base, nil
}

// Client sends requests to one server. It is safe for concurrent use.
type Client struct {
	base *url.URL
	key  string
	http *http.Client
	// limitField is the name for the output limit that the server has accepted in a chat. It is nil until a chat succeeds.
	limitField atomic.Pointer[limitField]
}

// New returns a client for the routes under base. The key, if not empty, is sent as a bearer token.
//
// The caller sets the transport's timeouts and pool sizes, and the client owns the transport from then on. A transport without
// a Proxy uses the proxy that the environment names; set Proxy to http.ProxyURL(nil) to use none.
func New(base *url.URL, key string, transport *http.Transport) *Client {
	if transport.Proxy == nil {
		transport.Proxy = http.ProxyFromEnvironment
	}
	// Compression would gather tokens into bursts.
	transport.DisableCompression = true
	transport.ForceAttemptHTTP2 = true
	return &Client{base: base, key: key, http: &http.Client{
		Transport: transport,
		// Redirects are not followed, so that the key and the prompts go only to the address that the operator gave.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Close closes the client's idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Call is one HTTP request. The trace that its context carries is passed on in the headers.
type Call struct {
	// Route is relative to the client's base URL, such as "chat/completions".
	Route string
	// Body is JSON, and is sent with POST. A call without a body is a GET.
	Body []byte
	// RequestID, if set, is sent as X-Request-Id.
	RequestID string
	// MaxBytes bounds the whole reply for Fetch, and each event for Open. The default is 4 MiB.
	MaxBytes int
}

func (c Call) maxBytes() int { return cmp.Or(c.MaxBytes, defaultMaxBytes) }

// Open sends a call whose reply is a stream of server-sent events. The caller reads them with [Chunks], and closes them.
func (c *Client) Open(ctx context.Context, call Call) (*Events, error) {
	body, err := c.send(ctx, call)
	if err != nil {
		return nil, err
	}
	return NewEvents(body, call.maxBytes()), nil
}

// Fetch sends a call and returns the whole reply.
func (c *Client) Fetch(ctx context.Context, call Call) ([]byte, error) {
	body, err := c.send(ctx, call)
	if err != nil {
		return nil, err
	}
	defer func() { _ = body.Close() }()
	reply, err := io.ReadAll(io.LimitReader(body, int64(call.maxBytes())+1))
	if err != nil {
		return nil, err
	}
	if len(reply) > call.maxBytes() {
		return nil, fmt.Errorf("the reply to %s is larger than %d bytes", call.Route, call.maxBytes())
	}
	return reply, nil
}

// FetchJSON sends a call and decodes its reply. A reply that holds an error object gives an [*InlineError].
func FetchJSON[Reply any](ctx context.Context, c *Client, call Call) (Reply, error) {
	var reply Reply
	data, err := c.Fetch(ctx, call)
	if err != nil {
		return reply, err
	}
	err = decode(data, &reply)
	return reply, err
}

// send returns the body of a reply with status 200, which the caller closes. Any other status gives a *StatusError.
func (c *Client) send(ctx context.Context, call Call) (io.ReadCloser, error) {
	method := http.MethodPost
	if call.Body == nil {
		method = http.MethodGet
	}
	request, err := http.NewRequestWithContext(ctx, method, c.base.JoinPath(call.Route).String(), bytes.NewReader(call.Body))
	if err != nil {
		return nil, err
	}
	// A nil header is not sent, but it lets net/http repeat a POST whose pooled connection the server had just closed.
	request.Header["Idempotency-Key"] = nil
	request.Header.Set("Content-Type", "application/json")
	if c.key != "" {
		request.Header.Set("Authorization", "Bearer "+c.key)
	}
	if call.RequestID != "" {
		request.Header.Set("X-Request-Id", call.RequestID)
	}
	telemetry.TraceContextOf(ctx).Write(request.Header.Set)

	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer func() { _ = response.Body.Close() }()
		return nil, readStatusError(call.Route, response)
	}
	return response.Body, nil
}

// Explain says why a call failed, in words that are safe to show and to store. If ctx has ended, its cause is the reason.
func (c *Client) Explain(ctx context.Context, err error) string {
	// The URL is left out, because it may hold a secret.
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	return c.Redact(cmp.Or(context.Cause(ctx), err).Error())
}

// Redact makes a server's words safe to show and to store. It hides the key, which a server may repeat when it refuses it,
// replaces control characters, and keeps the first 400 characters.
func (c *Client) Redact(text string) string {
	if c.key != "" {
		text = strings.ReplaceAll(text, c.key, "[key]")
	}
	return fmt.Sprintf("%.400s", plaintext.Printable(text))
}
