package load

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/openaiclient"
)

type httpTransport struct {
	client  *openaiclient.Client
	isBaton bool
}

// OpenAI returns a target for an OpenAI endpoint. If no model is given, it takes the endpoint's only one.
// If the endpoint lists no models either, requests name none.
func OpenAI(ctx context.Context, base *url.URL, key string, a RequestOptions) (*Target, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	client := openaiclient.New(base, key, &http.Transport{MaxIdleConnsPerHost: maxInFlight})
	names, isBaton, err := client.Models(ctx)
	// Not every server lists its models. Only one that cannot be reached, or that refuses the key, would fail every request too.
	_, unreachable := errors.AsType[*url.Error](err)
	if !unreachable && openaiclient.StatusOf(err) != http.StatusUnauthorized {
		err = nil
	}
	if a.Model == "" && len(names) > 0 {
		a.Model, err = openaiclient.Only(names)
	}
	address := url.URL{Scheme: base.Scheme, Host: base.Host, Path: base.Path}
	t := &Target{Address: address.String(), Protocol: "openai", RequestOptions: a, transport: httpTransport{client, isBaton}}
	if err == nil {
		err = t.RefreshWorkers(ctx)
	}
	if err != nil {
		t.Close()
		return nil, fmt.Errorf("ask %s: %s", t.Address, client.Explain(ctx, err))
	}
	return t, nil
}

func (h httpTransport) close() { h.client.Close() }

func (h httpTransport) listWorkers(ctx context.Context) ([]*batonv1.Worker, error) {
	if !h.isBaton {
		return nil, nil
	}
	workers, err := h.client.Workers(ctx)
	// A proxy in front of Baton may pass on only OpenAI's routes.
	if openaiclient.StatusOf(err) != 0 {
		return nil, nil
	}
	return workers, err
}

func (h httpTransport) prepare(a RequestOptions, r workload.Request, salt uint64) call {
	request := openaiclient.Request{
		Model: a.Model, Temperature: &a.Temperature, IgnoreEOS: a.IgnoreEOS, MaxTokens: r.Output, Usage: true, PromptCacheKey: r.CacheKey,
	}
	if a.API == Chat {
		request.Messages = r.Chat(salt)
	} else {
		request.Prompt = openaiclient.TokenPrompt(r.Tokens(a.Vocabulary, salt))
	}
	return func(ctx context.Context) (openaiclient.Answer, error) {
		answer, err := h.client.Stream(ctx, request)
		if err == nil {
			return answer, nil
		}
		status := openaiclient.StatusOf(err)
		refusedForGood := status > 0 && status < http.StatusTooManyRequests && status != http.StatusRequestTimeout
		return answer, requestError{
			message:   h.client.Explain(ctx, err),
			permanent: refusedForGood || openaiclient.IsUnreachable(err),
			noRoute:   status == http.StatusNotFound || status == http.StatusMethodNotAllowed || status == http.StatusNotImplemented,
		}
	}
}
