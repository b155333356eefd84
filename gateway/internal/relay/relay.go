// Package relay is the life of a request, the same behind every front: check,
// tokenize, reserve on a decode worker, dispatch the prefill, pass tokens on.
package relay

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/fleet"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/bus"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/rpc"
)

const (
	maxInFlight = 16 << 10
	// attempts is how many workers are tried for each stage before the first token.
	attempts = 3
)

// Config is what a Relay works with.
type Config struct {
	Fleet   *fleet.Fleet
	Bus     *bus.Bus
	Workers *rpc.Pool
	Split   policy.Split
	// StallLimit is the longest wait for a request's next token.
	StallLimit time.Duration
}

// Relay is safe for concurrent use.
type Relay struct {
	Config
	serving  context.Context
	inFlight chan struct{}
}

// New returns a relay whose requests fail, as unavailable, once serving is done.
func New(serving context.Context, c Config) *Relay {
	return &Relay{Config: c, serving: serving, inFlight: make(chan struct{}, maxInFlight)}
}

// admit checks a request, settles its model, and runs it within the gateway's limits.
// progress puts off the stall limit.
func (r *Relay) admit(ctx context.Context, request *Request, run func(ctx context.Context, progress func()) error) (err error) {
	select {
	case r.inFlight <- struct{}{}:
		defer func() { <-r.inFlight }()
	default:
		return &Error{Code: codes.ResourceExhausted, Message: fmt.Sprintf("the gateway has %d requests in flight; retry later", maxInFlight)}
	}
	if err := request.check(); err != nil {
		return err
	}
	model, err := r.Model(request.Model)
	if err != nil {
		return err
	}
	request.Model = model.GetId()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(r.serving, func() {
		cancel(&Error{Code: codes.Unavailable, Message: "the gateway is shutting down; send the request again"})
	})()
	stall := time.AfterFunc(r.StallLimit, func() {
		cancel(&Error{Code: codes.DeadlineExceeded, Message: fmt.Sprintf("no token came for %s; add workers, or raise --stall-timeout", r.StallLimit)})
	})
	defer stall.Stop()
	return run(ctx, func() { stall.Reset(r.StallLimit) })
}

// Model finds a model by its name, which may be empty while there is only one.
func (r *Relay) Model(name string) (*batonv1.Model, error) {
	models := r.Fleet.Models()
	var names []string
	for _, model := range models {
		if model.GetId() == name || name == "" && len(models) == 1 {
			return model, nil
		}
		names = append(names, model.GetId())
	}
	served := strings.Join(names, ", ")
	switch {
	case len(models) == 0 || slices.ContainsFunc(r.Fleet.Workers(), func(w *batonv1.Worker) bool { return w.GetModel() == name }):
		return nil, errNoDecoder
	case name == "":
		return nil, Invalid("model", "must be one of: "+served)
	default:
		return nil, &Error{
			Code: codes.NotFound, Field: "model", Reason: "model_not_found",
			Message: fmt.Sprintf("the model %.100q is not served here; use one of: %s", name, served),
		}
	}
}

var errNoDecoder = &Error{
	Code:    codes.Unavailable,
	Message: "no decode worker is ready for this model; wait for one to load, or start `baton worker --role decode`",
}

// onDecoder runs call on the decode worker that choose picks, and on another if call
// asks for that. It returns the last worker's error when none is left.
func (r *Relay) onDecoder(model string, choose func(fleet.View) (policy.Candidate, error), call func(policy.Candidate) (again bool, err error)) error {
	var tried []string
	var failure error
	for range attempts {
		decoder, release, err := r.Fleet.Claim(model, 0, func(view fleet.View) (policy.Candidate, error) {
			if view.Decoders = without(view.Decoders, tried); len(view.Decoders) == 0 {
				return policy.Candidate{}, errNoDecoder
			}
			return choose(view)
		})
		if err != nil {
			return cmp.Or(failure, err)
		}
		var again bool
		again, failure = call(decoder)
		release()
		if !again {
			break
		}
		tried = append(tried, decoder.GetIncarnation())
	}
	return failure
}

func without(candidates []policy.Candidate, incarnations []string) []policy.Candidate {
	return slices.DeleteFunc(candidates, func(c policy.Candidate) bool { return slices.Contains(incarnations, c.GetIncarnation()) })
}

// anotherMayServe reports whether err is about one worker, not about the request.
func anotherMayServe(ctx context.Context, err error) bool {
	if err == nil || ctx.Err() != nil {
		return false
	}
	code := AsError(err).Code
	return code == codes.Unavailable || code == codes.ResourceExhausted
}

func peer(c policy.Candidate) rpc.Peer {
	return rpc.Peer{Address: c.GetAddress(), Incarnation: c.GetIncarnation()}
}

// Tokenize returns the tokens of a request's prompt or messages.
func (r *Relay) Tokenize(ctx context.Context, request Request) (tokens []int32, err error) {
	err = r.admit(ctx, &request, func(ctx context.Context, _ func()) error {
		tokens, _, err = r.tokenize(ctx, request)
		return err
	})
	return tokens, err
}

// tokenize asks a decode worker, since the request needs one anyway. It also says whose tokens they are.
func (r *Relay) tokenize(ctx context.Context, request Request) (tokens []int32, tokenizer string, err error) {
	choose := func(view fleet.View) (policy.Candidate, error) {
		decoder, _ := policy.Decoder(view.Decoders, 0)
		return decoder, nil
	}
	err = r.onDecoder(request.Model, choose, func(decoder policy.Candidate) (bool, error) {
		conn, release, err := r.Workers.Get(peer(decoder))
		if err != nil {
			return true, err
		}
		defer release()
		response, err := batonv1.NewTokenizerServiceClient(conn).Tokenize(ctx, &batonv1.TokenizeRequest{Prompt: request.Prompt, Messages: request.Messages})
		if err != nil {
			failure := workerError(ctx, "tokenizing", decoder.GetId(), err)
			return anotherMayServe(ctx, failure), failure
		}
		tokens, tokenizer = response.GetTokenIds(), decoder.GetFingerprint().GetTokenizer()
		return false, nil
	})
	return tokens, tokenizer, err
}
