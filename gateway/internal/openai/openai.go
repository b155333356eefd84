// Package openai translates between OpenAI's HTTP API and package api.
//
// As a front end ([Handler]), it reads a client's body into an api.Request (request.go), and writes the events as a reply or as a
// stream of chunks (writer.go). For fallback endpoints, forward.go translates the other way. Both directions share the JSON types of
// body.go, reply.go and logprobs.go.
package openai

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/record"
	"github.com/baton/baton/gateway/internal/sse"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

type frontEnd struct {
	backend api.Backend
	// started stands in for the time at which each model was created.
	started time.Time
}

// Handler serves the routes under /v1/. Each request must have an api.Caller attached, and a body of bounded size.
func Handler(backend api.Backend) http.Handler {
	f := frontEnd{backend: backend, started: time.Now()}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/chat/completions", func(w http.ResponseWriter, r *http.Request) { f.complete(w, r, true) })
	mux.HandleFunc("POST /v1/completions", func(w http.ResponseWriter, r *http.Request) { f.complete(w, r, false) })
	mux.HandleFunc("GET /v1/models", f.listModels)
	mux.HandleFunc("GET /v1/models/{id...}", f.getModel)
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		Fail(w, &api.Error{Code: codes.NotFound, Message: "no such route; use POST /v1/chat/completions, POST /v1/completions or GET /v1/models"})
	})
	return mux
}

// complete serves both completion routes.
func (f frontEnd) complete(w http.ResponseWriter, r *http.Request, chat bool) {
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
		respond(w, http.StatusOK, format.completion(completion))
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
	data, err := io.ReadAll(from)
	if err != nil {
		return body{}, api.Request{}, err
	}
	b, err := parse(data)
	if err != nil {
		return b, api.Request{}, err
	}
	request, err := b.request(chat)
	return b, request, err
}

func (f frontEnd) listModels(w http.ResponseWriter, _ *http.Request) {
	list := modelList{Object: "list", Data: []model{}}
	for _, m := range f.backend.Models() {
		for _, name := range append([]string{m.GetId()}, m.GetAliases()...) {
			list.Data = append(list.Data, f.modelOf(m, name))
		}
	}
	respond(w, http.StatusOK, list)
}

func (f frontEnd) getModel(w http.ResponseWriter, r *http.Request) {
	m, err := f.backend.Model(r.PathValue("id"))
	if err != nil {
		Fail(w, err)
		return
	}
	respond(w, http.StatusOK, f.modelOf(m, cmp.Or(r.PathValue("id"), m.GetId())))
}

func (f frontEnd) modelOf(m *batonv1.Model, name string) model {
	return model{ID: name, Object: "model", Created: f.started.Unix(), OwnedBy: "baton", MaxModelLen: m.GetContextTokens()}
}

// payload is every JSON value that this front end sends.
type payload interface {
	reply | errorReply | model | modelList
}

func respond[P payload](w http.ResponseWriter, status int, p P) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	// If the write fails, the client is gone.
	_ = json.NewEncoder(w).Encode(p)
}

// Fail answers with OpenAI's error body.
func Fail(w http.ResponseWriter, err error) {
	failure := api.AsError(err)
	respond(w, failure.HTTPStatus(w.Header()), errorReplyOf(failure))
}
