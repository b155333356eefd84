// Package openai speaks OpenAI's HTTP API: as a front, and to fallback endpoints.
package openai

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

type front struct {
	relay   *relay.Relay
	started time.Time
}

// Handler serves the routes under /v1/. Its requests must have a relay.Caller and a bounded body.
func Handler(r *relay.Relay) http.Handler {
	f := front{relay: r, started: time.Now()}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/chat/completions", func(w http.ResponseWriter, r *http.Request) { f.complete(w, r, true) })
	mux.HandleFunc("POST /v1/completions", func(w http.ResponseWriter, r *http.Request) { f.complete(w, r, false) })
	mux.HandleFunc("GET /v1/models", f.listModels)
	mux.HandleFunc("GET /v1/models/{id...}", f.getModel)
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		Fail(w, &relay.Error{Code: codes.NotFound, Message: "no such route; use POST /v1/chat/completions, POST /v1/completions or GET /v1/models"})
	})
	return mux
}

// payload is what this front sends.
type payload interface {
	reply | failure | model | modelList
}

func respond[P payload](w http.ResponseWriter, status int, p P) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	// If this fails, the client is gone.
	_ = json.NewEncoder(w).Encode(p)
}

// Fail answers with OpenAI's error body.
func Fail(w http.ResponseWriter, err error) {
	known := relay.AsError(err)
	respond(w, known.HTTPStatus(w.Header()), failureOf(known))
}

func (f front) modelOf(m *batonv1.Model, name string) model {
	return model{ID: name, Object: "model", Created: f.started.Unix(), OwnedBy: "baton", MaxModelLen: m.GetContextTokens()}
}

func (f front) listModels(w http.ResponseWriter, _ *http.Request) {
	list := modelList{Object: "list", Data: []model{}}
	for _, m := range f.relay.Models() {
		for _, name := range append([]string{m.GetId()}, m.GetAliases()...) {
			list.Data = append(list.Data, f.modelOf(m, name))
		}
	}
	respond(w, http.StatusOK, list)
}

func (f front) getModel(w http.ResponseWriter, r *http.Request) {
	m, err := f.relay.Model(r.PathValue("id"))
	if err != nil {
		Fail(w, err)
		return
	}
	respond(w, http.StatusOK, f.modelOf(m, cmp.Or(r.PathValue("id"), m.GetId())))
}

func (f front) complete(w http.ResponseWriter, r *http.Request, chat bool) {
	x := exchange{w: w, chat: chat, caller: relay.CallerOf(r.Context()), keepAlive: keepAliveFor(r)}
	var b body
	var request relay.Request
	data, err := io.ReadAll(r.Body)
	if err == nil {
		b, err = parse(data)
	}
	if err == nil {
		request, err = b.request(chat)
	}
	if err == nil {
		err = f.serve(r.Context(), b, request, &x)
	} else {
		f.relay.TurnedAway(r.Context(), r.URL.Path, err)
	}
	if err != nil {
		x.fail(b.ownName(relay.AsError(err), chat))
	}
}

func (f front) serve(ctx context.Context, b body, request relay.Request, x *exchange) error {
	x.includeUsage, x.logprobs = b.StreamOptions.IncludeUsage, request.Parameters.GetLogprobs()
	if b.Stream {
		return f.relay.Stream(ctx, request, x.stream)
	}
	completion, err := f.relay.Complete(ctx, request)
	if err == nil {
		x.whole(completion)
	}
	return err
}
