// Package anthropic translates between Anthropic's Messages API and package api.
//
// request.go reads a body into an api.Request. writer.go builds the message from the backend's events, and for a stream also sends
// each step of that. The JSON types are in body.go and reply.go.
package anthropic

import (
	"cmp"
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
func New(backend api.Backend) FrontEnd {
	return FrontEnd{backend: backend, started: time.Now().UTC().Truncate(time.Second)}
}

// Create serves /v1/messages.
func (f FrontEnd) Create(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	t, err := translate(r.Body)
	if err != nil {
		f.backend.Rejected(ctx, r.URL.Path, err)
		Fail(w, err)
		return
	}
	id := setRequestID(w)
	out := &writer{message: message{ID: "msg_" + id, Type: "message", Role: "assistant", Content: []block{}}}
	emit := api.Buffered(ctx, out.write)
	if t.stream {
		out.events = sse.NewWriter(w, r)
		emit = out.write
	}
	err = f.backend.Stream(ctx, t.request, emit)
	switch {
	case err != nil && t.stream && out.events.Started():
		out.fail(errorReplyOf(t.renameField(err), id))
	case err != nil:
		Fail(w, t.renameField(err))
	case !t.stream:
		record.SetTimingHeaders(w.Header(), out.message.Baton.Record)
		jsonbody.Respond(w, http.StatusOK, out.message)
	}
}

// CountTokens serves /v1/messages/count_tokens.
func (f FrontEnd) CountTokens(w http.ResponseWriter, r *http.Request) {
	t, err := translate(r.Body)
	if err != nil {
		Fail(w, err)
		return
	}
	tokens, err := f.backend.Tokenize(r.Context(), t.request)
	if err != nil {
		Fail(w, t.renameField(err))
		return
	}
	setRequestID(w)
	jsonbody.Respond(w, http.StatusOK, tokenCount{InputTokens: len(tokens)})
}

// ListModels serves /v1/models, always as one page.
func (f FrontEnd) ListModels(w http.ResponseWriter, _ *http.Request) {
	list := modelList{Data: []model{}}
	for _, m := range f.backend.Models() {
		for _, name := range append([]string{m.GetId()}, m.GetAliases()...) {
			list.Data = append(list.Data, f.modelOf(m, name))
			list.FirstID = cmp.Or(list.FirstID, &name)
			list.LastID = &name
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
	return model{Type: "model", ID: name, DisplayName: name, CreatedAt: f.started, Lifecycle: "active", MaxInputTokens: m.GetContextTokens()}
}

// setRequestID repeats the request's id in the header in which Anthropic's SDKs look for it, and returns it.
func setRequestID(w http.ResponseWriter) string {
	id := w.Header().Get(api.RequestIDHeader)
	w.Header().Set("Request-Id", id)
	return id
}

// Fail answers with Anthropic's error body.
func Fail(w http.ResponseWriter, err error) {
	failure := api.AsError(err)
	jsonbody.Respond(w, failure.HTTPStatus(w.Header()), errorReplyOf(failure, setRequestID(w)))
}
