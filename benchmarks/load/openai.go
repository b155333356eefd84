package load

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"

	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/openaiclient"
)

type overHTTP struct {
	client *openaiclient.Client
	baton  bool
}

// OpenAI finds out what an endpoint serves. One that lists no models is sent no model's name, unless one is given.
func OpenAI(ctx context.Context, base *url.URL, key string, a Asking) (*Target, error) {
	p := &overHTTP{client: openaiclient.New(base, key, &http.Transport{MaxIdleConnsPerHost: maxInFlight})}
	shown := url.URL{Scheme: base.Scheme, Host: base.Host, Path: base.Path}
	t := &Target{Address: shown.String(), Protocol: "openai", Asking: a, protocol: p}
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	names, baton, err := p.client.Models(ctx)
	_, unreached := errors.AsType[*url.Error](err)
	p.baton = baton
	switch {
	case err == nil && a.Model == "" && len(names) > 0:
		t.Model, err = openaiclient.Only(names)
	case !unreached && openaiclient.StatusOf(err) != http.StatusUnauthorized:
		err = nil
	}
	if err == nil {
		err = t.Survey(ctx)
	}
	if err != nil {
		p.close()
		return nil, fmt.Errorf("ask %s: %s", t.Address, p.client.Explain(ctx, err))
	}
	return t, nil
}

func (p *overHTTP) close() { p.client.Close() }

func (p *overHTTP) workers(ctx context.Context) ([]*batonv1.Worker, error) {
	if !p.baton {
		return nil, nil
	}
	workers, err := p.client.Workers(ctx)
	// A proxy may pass on only OpenAI's routes.
	if openaiclient.StatusOf(err) != 0 {
		return nil, nil
	}
	return workers, err
}

func (p *overHTTP) prepare(a Asking, r workload.Request, salt uint64) call {
	request := openaiclient.Request{Model: a.Model, Temperature: &a.Temperature, IgnoreEOS: a.IgnoreEOS, MaxTokens: r.Output, Usage: true}
	if a.API == Chat {
		request.Messages = r.Chat(salt)
	} else {
		for _, token := range r.Tokens(a.Vocabulary, salt) {
			request.Prompt = strconv.AppendInt(append(request.Prompt, ','), int64(token), 10)
		}
		request.Prompt = append(request.Prompt, ']')
		request.Prompt[0] = '['
	}
	return func(ctx context.Context) (openaiclient.Answer, error) {
		answer, err := p.client.Stream(ctx, request)
		if err == nil {
			return answer, nil
		}
		status := openaiclient.StatusOf(err)
		return answer, failure{
			message: p.client.Explain(ctx, err),
			lasting: openaiclient.IsUnreachable(err) || status > 0 && status < http.StatusTooManyRequests && status != http.StatusRequestTimeout,
			noRoute: status == http.StatusNotFound || status == http.StatusMethodNotAllowed || status == http.StatusNotImplemented,
		}
	}
}
