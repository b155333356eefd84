// Package api is the language between the gateway's front ends and its relay: one [Request], one [Event] and one [Error].
//
// A front end (gRPC, or one of OpenAI's and Anthropic's APIs) only translates. It turns what its client sent into a Request, gives that
// to a [Backend], and writes the events or the error in its client's format. Keys, limits, validation, routing and retries are the
// backend's work, so they are the same on every front end.
package api

import (
	"context"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Event is one message of a stream: a delta of one choice, the finish of one choice, or a keep-alive. It is the gRPC API's message,
// so that front end sends it as it is.
type Event = batonv1.Event

// Emit passes an event to the client. If more is set, another event follows at once, so this one need not be flushed yet.
// A backend never makes two calls at the same time, and ends the request at the first error.
type Emit func(event *Event, more bool) error

// Backend serves requests for the front ends. Every context that it is given must have a [Caller] attached.
type Backend interface {
	// Stream validates and serves a request. Without an error, the last event is the Finish that has Last set.
	Stream(ctx context.Context, request Request, emit Emit) error
	// Tokenize returns the tokens of a request's chat or its one prompt.
	Tokenize(ctx context.Context, request Request) ([]int32, error)
	// Detokenize returns the text of tokens.
	Detokenize(ctx context.Context, request *batonv1.DetokenizeRequest) (*batonv1.DetokenizeResponse, error)
	// CheckLength refuses a prompt of so many tokens if it is too long for a model, before a front end spends memory on those tokens.
	CheckLength(model string, tokens int) error
	// Rejected counts and logs a request that a front end refused before it could build a Request.
	Rejected(ctx context.Context, path string, err error)
	// Models returns the models that have a decode worker or are loading one, with their aliases.
	Models() []*batonv1.Model
	// Model finds one of Models by its name or an alias.
	Model(name string) (*batonv1.Model, error)
}
