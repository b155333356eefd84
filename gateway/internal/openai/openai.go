// Package openai is the front that speaks OpenAI's HTTP API.
package openai

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

type front struct {
	relay   *relay.Relay
	started time.Time
}

// Handler serves the routes under /v1/. The caller bounds the request's body.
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
	if known.Code == codes.ResourceExhausted || known.Code == codes.Unavailable {
		w.Header().Set("Retry-After", "1")
	}
	respond(w, runtime.HTTPStatusFromCode(known.Code), failureOf(known))
}

func (f front) modelOf(m *batonv1.Model) model {
	return model{ID: m.GetId(), Object: "model", Created: f.started.Unix(), OwnedBy: "baton", MaxModelLen: m.GetContextTokens()}
}

func (f front) listModels(w http.ResponseWriter, _ *http.Request) {
	list := modelList{Object: "list", Data: []model{}}
	for _, m := range f.relay.Fleet.Models() {
		list.Data = append(list.Data, f.modelOf(m))
	}
	respond(w, http.StatusOK, list)
}

func (f front) getModel(w http.ResponseWriter, r *http.Request) {
	m, err := f.relay.Model(r.PathValue("id"))
	if err != nil {
		Fail(w, err)
		return
	}
	respond(w, http.StatusOK, f.modelOf(m))
}

func (f front) complete(w http.ResponseWriter, r *http.Request, chat bool) {
	x := exchange{w: w, chat: chat, arrived: time.Now()}
	if err := f.serve(r, &x); err != nil {
		x.fail(err)
	}
}

func (f front) serve(r *http.Request, x *exchange) error {
	data, err := io.ReadAll(r.Body)
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		err = fmt.Errorf("it is larger than %d MiB", tooLarge.Limit>>20)
	}
	if err != nil {
		return &relay.Error{Code: codes.InvalidArgument, Message: "cannot read the body: " + err.Error()}
	}
	b, err := parse(data)
	if err != nil {
		return err
	}
	request, err := b.request(x.chat)
	if err != nil {
		return err
	}
	request.Arrived, x.includeUsage = x.arrived, b.StreamOptions.IncludeUsage
	if b.Stream {
		return f.relay.Stream(r.Context(), request, x.stream)
	}
	completion, err := f.relay.Complete(r.Context(), request)
	if err == nil {
		x.whole(completion)
	}
	return err
}

// exchange writes one reply.
type exchange struct {
	w            http.ResponseWriter
	chat         bool
	includeUsage bool
	arrived      time.Time
	// streaming is set once the status has gone out, which is not before the first token.
	streaming bool
}

func (x *exchange) reply(requestID, model, chatObject string, choices ...choice) reply {
	r := reply{ID: "cmpl-" + requestID, Object: "text_completion", Created: x.arrived.Unix(), Model: model, Choices: choices}
	if x.chat {
		r.ID, r.Object = "chat"+r.ID, chatObject
	}
	return r
}

func (x *exchange) whole(completion *batonv1.Completion) {
	answer := completion.GetChoices()[0]
	c := choice{FinishReason: finishReason(answer.GetFinishReason())}
	if x.chat {
		c.Message = &turn{Role: "assistant", Content: answer.GetText()}
	} else {
		c.Text = new(answer.GetText())
	}
	r := x.reply(completion.GetRequestId(), completion.GetModel(), "chat.completion", c)
	r.Usage, r.Baton = usageOf(completion.GetUsage()), recordOf(completion.GetRecord())
	x.w.Header().Set("X-Request-Id", completion.GetRequestId())
	respond(x.w, http.StatusOK, r)
}

func (x *exchange) stream(event *batonv1.Event) error {
	var c choice
	if x.chat {
		c.Delta = &turn{Content: event.GetDelta().GetText()}
	} else {
		c.Text = new(event.GetDelta().GetText())
	}
	if !x.streaming {
		x.streaming = true
		x.w.Header().Set("Content-Type", "text/event-stream")
		x.w.Header().Set("Cache-Control", "no-cache")
		x.w.Header().Set("X-Accel-Buffering", "no")
		x.w.Header().Set("X-Request-Id", event.GetRequestId())
		if x.chat {
			c.Delta.Role = "assistant"
		}
	}
	chunk := x.reply(event.GetRequestId(), event.GetModel(), "chat.completion.chunk", c)
	finish := event.GetFinish()
	if finish == nil {
		return sendEvent(x.w, chunk)
	}

	chunk.Choices[0].FinishReason, chunk.Baton = finishReason(finish.GetReason()), recordOf(finish.GetRecord())
	if err := sendEvent(x.w, chunk); err != nil {
		return err
	}
	if x.includeUsage {
		chunk.Choices, chunk.Baton, chunk.Usage = []choice{}, nil, usageOf(finish.GetUsage())
		if err := sendEvent(x.w, chunk); err != nil {
			return err
		}
	}
	return sendData(x.w, []byte("[DONE]"))
}

// fail ends a stream without [DONE], so that a cut-off answer never looks complete.
func (x *exchange) fail(err error) {
	if x.streaming {
		_ = sendEvent(x.w, failureOf(relay.AsError(err)))
	} else {
		Fail(x.w, err)
	}
}

func sendEvent[P payload](w http.ResponseWriter, p P) error {
	data, err := json.Marshal(p)
	if err != nil {
		return err
	}
	return sendData(w, data)
}

func sendData(w http.ResponseWriter, data []byte) error {
	if _, err := fmt.Fprintf(w, "data: %s\n\n", data); err != nil {
		return err
	}
	return http.NewResponseController(w).Flush()
}
