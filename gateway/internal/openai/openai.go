// Package openai translates between OpenAI's completion APIs and package api.
//
// As a front end ([FrontEnd]), it reads a client's body into an api.Request (request.go), and writes the events as a reply or as a
// stream of chunks (writer.go). For fallback endpoints, forward.go translates the other way. Both directions share the JSON types of
// body.go, reply.go and logprobs.go. tokenize.go has the bodies of vLLM's /tokenize and /detokenize.
package openai

import (
	"cmp"
	"io"
	"net/http"
	"time"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/jsonbody"
	"github.com/baton/baton/gateway/internal/record"
	"github.com/baton/baton/gateway/internal/sse"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// FrontEnd has a handler for each route. Every request must have an api.Caller attached, and a body of bounded size.
type FrontEnd struct {
	backend api.Backend
	// started stands in for the time at which each model was created.
	started time.Time
}

// New returns the front end of a backend.
func New(backend api.Backend) FrontEnd { return FrontEnd{backend: backend, started: time.Now()} }

// Chat serves /v1/chat/completions.
func (f FrontEnd) Chat(w http.ResponseWriter, r *http.Request) { f.complete(w, r, true) }

// Complete serves /v1/completions.
func (f FrontEnd) Complete(w http.ResponseWriter, r *http.Request) { f.complete(w, r, false) }

// complete serves both completion routes.
func (f FrontEnd) complete(w http.ResponseWriter, r *http.Request, chat bool) {
	ctx := r.Context()
	b, request, err := readRequest(r.Body, chat)
	if err != nil {
		f.backend.Rejected(ctx, r.URL.Path, err)
		Fail(w, b.renameField(err, chat))
		return
	}
	format := replyFormat{caller: api.CallerOf(ctx), chat: chat, logprobs: request.Parameters.GetLogprobs()}

	if !b.Stream {
		completion, err := api.Complete(ctx, f.backend, request)
		if err != nil {
			Fail(w, b.renameField(err, chat))
			return
		}
		record.SetTimingHeaders(w.Header(), completion.GetRecord())
		jsonbody.Respond(w, http.StatusOK, format.completion(completion))
		return
	}

	stream := newStreamWriter(sse.NewWriter(w, r), format, b.StreamOptions.IncludeUsage)
	err = f.backend.Stream(ctx, request, stream.write)
	switch {
	case err != nil && stream.events.Started():
		stream.fail(b.renameField(err, chat))
	case err != nil:
		Fail(w, b.renameField(err, chat))
	}
}

// readRequest returns as much of the body as it could read even after an error, so that the error can use the body's field names.
func readRequest(from io.Reader, chat bool) (body, api.Request, error) {
	var b body
	if err := jsonbody.Read(from, &b, checkFields); err != nil {
		return b, api.Request{}, err
	}
	request, err := b.request(chat)
	return b, request, err
}

// Tokenize serves /tokenize.
func (f FrontEnd) Tokenize(w http.ResponseWriter, r *http.Request) {
	reply, err := tokenize(r.Context(), f.backend, r.Body)
	if err != nil {
		Fail(w, err)
		return
	}
	jsonbody.Respond(w, http.StatusOK, reply)
}

// Detokenize serves /detokenize.
func (f FrontEnd) Detokenize(w http.ResponseWriter, r *http.Request) {
	reply, err := detokenize(r.Context(), f.backend, r.Body)
	if err != nil {
		Fail(w, err)
		return
	}
	jsonbody.Respond(w, http.StatusOK, reply)
}

// ListModels serves /v1/models.
func (f FrontEnd) ListModels(w http.ResponseWriter, _ *http.Request) {
	list := modelList{Object: "list", Data: []model{}}
	for _, m := range f.backend.Models() {
		for _, name := range append([]string{m.GetId()}, m.GetAliases()...) {
			list.Data = append(list.Data, f.modelOf(m, name))
		}
	}
	jsonbody.Respond(w, http.StatusOK, list)
}

// GetModel serves /v1/models/{id...}.
func (f FrontEnd) GetModel(w http.ResponseWriter, r *http.Request) {
	m, err := f.backend.Model(r.PathValue("id"))
	if err != nil {
		Fail(w, err)
		return
	}
	jsonbody.Respond(w, http.StatusOK, f.modelOf(m, cmp.Or(r.PathValue("id"), m.GetId())))
}

func (f FrontEnd) modelOf(m *batonv1.Model, name string) model {
	return model{ID: name, Object: "model", Created: f.started.Unix(), OwnedBy: "baton", MaxModelLen: m.GetContextTokens()}
}

// Fail answers with OpenAI's error body.
func Fail(w http.ResponseWriter, err error) {
	failure := api.AsError(err)
	jsonbody.Respond(w, failure.HTTPStatus(w.Header()), errorReplyOf(failure))
}
