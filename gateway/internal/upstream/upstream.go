// Package upstream calls fallback endpoints: servers of OpenAI's API outside the cluster, which answer when a model cannot.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/openai"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/openaiclient"
)

const (
	connectLimit = 5 * time.Second
	// headerLimit is long, because many servers send their status only with the first token.
	headerLimit = 2 * time.Minute
)

// Endpoint implements relay.Endpoint. It is safe for concurrent use.
type Endpoint struct {
	host   string
	client *openaiclient.Client
}

// New takes the base URL that an SDK would, which usually ends in /v1. The key may be empty.
func New(base *url.URL, key string) *Endpoint {
	return &Endpoint{host: base.Host, client: openaiclient.New(base, key, &http.Transport{
		DialContext:           (&net.Dialer{Timeout: connectLimit}).DialContext,
		TLSHandshakeTimeout:   connectLimit,
		ResponseHeaderTimeout: headerLimit,
		IdleConnTimeout:       time.Minute,
		MaxIdleConnsPerHost:   64,
	})}
}

// Close closes the idle connections.
func (e *Endpoint) Close() { e.client.Close() }

// Host implements relay.Endpoint.
func (e *Endpoint) Host() string { return e.host }

// Stream implements relay.Endpoint.
func (e *Endpoint) Stream(ctx context.Context, request api.Request, emit func(*api.Event) error) error {
	route, body, err := openai.EncodeRequest(request)
	if err != nil {
		return e.explain(ctx, err)
	}
	call := openaiclient.Call{Route: route, Body: body, RequestID: api.CallerOf(ctx).RequestID, MaxBytes: rpc.MaxMessageBytes}
	events, err := e.client.Open(ctx, call)
	if err != nil {
		return e.explain(ctx, err)
	}
	defer events.Close()
	if err := read(events, openai.NewChunkReader(request.Choices(), emit)); err != nil {
		return e.explain(ctx, err)
	}
	return nil
}

// read emits either every choice's finish, or none and returns an error.
func read(events *openaiclient.Events, reader *openai.ChunkReader) error {
	for chunk, err := range openaiclient.Chunks[openai.Chunk](events) {
		// A connection that breaks after the last finish reason has lost only the usage.
		if events.Err() != nil && reader.Complete() {
			break
		}
		if err != nil {
			return err
		}
		if err := reader.Add(chunk); err != nil {
			return err
		}
	}
	if !reader.Complete() {
		return errors.New("its stream ended before the answer did")
	}
	return reader.Finish()
}

// explain returns the error for the client, which may quote the endpoint. Those words may in turn quote the prompt,
// so the error also has a message without them, for the log.
func (e *Endpoint) explain(ctx context.Context, err error) *api.Error {
	const prefix = "the fallback endpoint failed: "
	failure := &api.Error{Code: codes.Unavailable}
	if refused, ok := errors.AsType[*openaiclient.StatusError](err); ok {
		failure.SafeMessage = fmt.Sprintf("%sstatus %d", prefix, refused.Status)
		failure.Message = failure.SafeMessage + " " + e.client.Redact(cmp.Or(refused.Message, http.StatusText(refused.Status)))
	} else if reported, ok := errors.AsType[*openaiclient.InlineError](err); ok {
		failure.SafeMessage = prefix + "it sent an error"
		failure.Message = fmt.Sprintf("%s %q", failure.SafeMessage, e.client.Redact(reported.Message))
	} else {
		failure.Message = prefix + e.client.Explain(ctx, err)
	}
	return failure
}
