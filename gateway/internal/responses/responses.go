// Package responses translates between OpenAI's Responses API and package api. It stores nothing between two requests.
//
// request.go, input.go and tools.go read a body into an api.Request. writer.go builds the response from the backend's events,
// and for a stream also sends each step of that. The JSON types are in body.go and reply.go.
package responses

import (
	"net/http"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	"github.com/baton/baton/gateway/internal/openai"
	"github.com/baton/baton/gateway/internal/record"
	"github.com/baton/baton/gateway/internal/sse"
)

// FrontEnd has a handler for each route. Every request must have an api.Caller attached, and a body of bounded size.
type FrontEnd struct{ Backend api.Backend }

// Create serves /v1/responses.
func (f FrontEnd) Create(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	t, err := translate(r.Body)
	if err != nil {
		f.Backend.Rejected(ctx, r.URL.Path, err)
		openai.Fail(w, err)
		return
	}
	out := newWriter(api.CallerOf(ctx), t)
	if t.body.Stream {
		out.events = sse.NewWriter(w, r)
	}
	// A stream's last event repeats the whole response, so a stream is kept in memory too.
	err = f.Backend.Stream(ctx, t.request, api.Buffered(ctx, out.write))
	switch {
	case err != nil && t.body.Stream && out.events.Started():
		out.fail(t.renameField(err))
	case err != nil:
		openai.Fail(w, t.renameField(err))
	case !t.body.Stream:
		record.SetTimingHeaders(w.Header(), out.response.Baton.Record)
		jsonbody.Respond(w, http.StatusOK, out.response)
	}
}

// CountTokens serves /v1/responses/input_tokens.
func (f FrontEnd) CountTokens(w http.ResponseWriter, r *http.Request) {
	t, err := translate(r.Body)
	if err != nil {
		openai.Fail(w, err)
		return
	}
	tokens, err := f.Backend.Tokenize(r.Context(), t.request)
	if err != nil {
		openai.Fail(w, t.renameField(err))
		return
	}
	jsonbody.Respond(w, http.StatusOK, tokenCount{Object: "response.input_tokens", InputTokens: len(tokens)})
}
