package engineclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/grpc/codes"

	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/openaiclient"
)

const (
	// queryTimeout bounds a call that does not run the model.
	queryTimeout = 30 * time.Second
	// idleTimeout is below the 5 s after which both engines close an idle connection.
	idleTimeout  = 4 * time.Second
	maxIdleConns = 256

	maxMetricsBytes = 16 << 20
	// maxReplyBytes leaves room for JSON to be twice as large as the largest reply that a worker passes on over gRPC.
	maxReplyBytes = 2 * rpc.MaxReplyBytes
	// maxEventBytes is large because some servers repeat the token ids of the whole prompt in an event.
	maxEventBytes = 16 << 20
)

// connection is the HTTP client of one server. It turns every failure into an *Error that names the engine.
type connection struct {
	engine string
	client *openaiclient.Client
}

func newConnection(c Config) *connection {
	// No proxy is used, so that prompts go to the server and through no other.
	transport := &http.Transport{Proxy: http.ProxyURL(nil), MaxIdleConnsPerHost: maxIdleConns, IdleConnTimeout: idleTimeout}
	return &connection{engine: c.Engine, client: openaiclient.New(c.URL, c.Key, transport)}
}

// send makes a call of which only the status matters, such as a health check or an abort. A nil body makes it a GET.
func (c *connection) send(ctx context.Context, route string, body []byte) error {
	_, err := c.client.Fetch(ctx, openaiclient.Call{Route: route, Body: body})
	return c.classify(ctx, route, err)
}

// call makes a call and decodes its reply. A nil body makes it a GET.
func call[Reply any](ctx context.Context, c *connection, route string, body []byte) (Reply, error) {
	reply, err := openaiclient.FetchJSON[Reply](ctx, c.client, openaiclient.Call{Route: route, Body: body, MaxBytes: maxReplyBytes})
	return reply, c.classify(ctx, route, err)
}

// query is call with a timeout, for the routes that do not run the model.
func query[Reply any](ctx context.Context, c *connection, route string, body []byte) (Reply, error) {
	timedOut := &Error{Code: codes.Unavailable, Message: fmt.Sprintf("%s did not answer /%s within %s", c.engine, route, queryTimeout)}
	ctx, cancel := context.WithTimeoutCause(ctx, queryTimeout, timedOut)
	defer cancel()
	return call[Reply](ctx, c, route, body)
}

// stream posts a body and yields each event of the reply. An error is the last thing that it yields.
// Leaving the loop closes the stream.
func stream[Event any](ctx context.Context, c *connection, route string, body []byte) iter.Seq2[*Event, error] {
	return func(yield func(*Event, error) bool) {
		events, err := c.client.Open(ctx, openaiclient.Call{Route: route, Body: body, MaxBytes: maxEventBytes})
		if err != nil {
			yield(nil, c.classify(ctx, route, err))
			return
		}
		defer events.Close()
		for event, err := range openaiclient.Chunks[Event](events) {
			if !yield(event, c.classify(ctx, route, err)) {
				return
			}
		}
	}
}

// encode marshals one of this package's request bodies. That cannot fail, because their raw JSON parts have been parsed before.
func encode[Body any](body Body) []byte {
	data, _ := json.Marshal(body)
	return data
}

// scrape returns the server's Prometheus metrics, or none if it has them turned off.
func (c *connection) scrape(ctx context.Context) (metrics, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	const route = "metrics"
	reply, err := c.client.Fetch(ctx, openaiclient.Call{Route: route, MaxBytes: maxMetricsBytes})
	if openaiclient.StatusOf(err) == http.StatusNotFound {
		return nil, nil
	}
	if err != nil {
		return nil, c.classify(ctx, route, err)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(reply))
	return families, c.classify(ctx, route, err)
}

// classify turns an error of the HTTP client into an *Error, or into the cause of ctx if ctx ended the call.
func (c *connection) classify(ctx context.Context, route string, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if inline, ok := errors.AsType[*openaiclient.InlineError](err); ok {
		return c.statusError(inline.Status, inline.Message)
	}
	if refused, ok := errors.AsType[*openaiclient.StatusError](err); ok {
		message := refused.Message
		if message == "" || refused.Status == http.StatusNotFound {
			message = "/" + route + " " + http.StatusText(refused.Status)
		}
		return c.statusError(refused.Status, message)
	}
	if openaiclient.IsUnreachable(err) {
		return &Error{Code: codes.Unavailable, Message: fmt.Sprintf("%s cannot be reached: %s", c.engine, c.client.Explain(ctx, err))}
	}
	return c.protocolError("its reply to /" + route + " cannot be read: " + c.client.Explain(ctx, err))
}

// statusError is for a failure that the server reported itself.
func (c *connection) statusError(httpStatus int, message string) error {
	message = c.client.Redact(message)
	e := &Error{Code: codes.Internal, Status: httpStatus, Message: fmt.Sprintf("%s failed with %d: %s", c.engine, httpStatus, message)}
	switch httpStatus {
	case http.StatusBadRequest, http.StatusUnprocessableEntity, http.StatusRequestEntityTooLarge:
		e.Code = codes.InvalidArgument
		e.Message = c.engine + " refuses the request: " + message
	case http.StatusUnauthorized, http.StatusForbidden:
		e.Message += "; check --engine-key"
	case http.StatusNotFound:
		e.Message += "; check --engine and --engine-url"
	case http.StatusTooManyRequests:
		e.Code = codes.ResourceExhausted
	case http.StatusBadGateway, http.StatusServiceUnavailable:
		e.Code = codes.Unavailable
	}
	return e
}

// protocolError is for a reply that breaks the server's own protocol.
func (c *connection) protocolError(problem string) error {
	return &Error{Code: codes.Internal, Message: c.engine + " failed: " + problem}
}

// endedEarly is for a stream that ended without a finish reason.
func (c *connection) endedEarly() error {
	return c.protocolError("its stream ended before the answer did")
}
