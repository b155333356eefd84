// Package relay is the life of a request, the same behind every front: check, find who
// answers, tokenize, reserve on a decode worker, dispatch the prefill, pass tokens on.
package relay

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/observe"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
)

const maxInFlight = 16 << 10

// Config is what a Relay works with.
type Config struct {
	Fleet        *fleet.Fleet
	Bus          *bus.Bus
	Workers      *rpc.Pool
	Keys         *keys.Ring
	Observer     *observe.Observer
	Router       route.Router
	Split        route.Split
	Sharing      Sharing
	Objectives   policy.Objectives
	DefaultClass policy.Class
	// Aliases gives the model that each stands for.
	Aliases   map[string]string
	Fallbacks []Fallback
	// StallLimit is the longest wait for a request's next token, and ColdStartLimit for its model to load.
	// A StallLimit of 0 grows with the predicted wait.
	StallLimit, ColdStartLimit time.Duration
	// KeepAlive is the longest silence of a stream; 0 is no limit.
	KeepAlive time.Duration
	// Migrations is how many decode workers may fail under one prompt. At 0, no stream is resumed.
	Migrations int
}

// Relay is safe for concurrent use. The contexts given to it must have a Caller attached.
type Relay struct {
	Config
	serving  context.Context
	inFlight chan struct{}
	draining atomic.Bool
}

// New returns a relay whose requests fail, as unavailable, once serving is done.
func New(serving context.Context, c Config) *Relay {
	return &Relay{Config: c, serving: serving, inFlight: make(chan struct{}, maxInFlight)}
}

// Drain refuses new requests, and returns how many are left.
func (r *Relay) Drain() int {
	r.draining.Store(true)
	return len(r.inFlight)
}

var errShuttingDown = &Error{Code: codes.Unavailable, Message: "the gateway is shutting down; send the request again"}

// admitted is a request that has passed its checks.
type admitted struct {
	Request
	relay     *Relay
	caller    Caller
	history   history
	objective policy.Objective
	stall     *silence
	split     route.Split
	// only, if set, are the incarnations that may serve it.
	only []string
}

// admit checks a request, settles its model, and runs it within the key's and the gateway's limits.
func (r *Relay) admit(ctx context.Context, request Request, watch *observe.Request, run func(context.Context, *admitted) error) error {
	select {
	case r.inFlight <- struct{}{}:
		defer func() { <-r.inFlight }()
	default:
		return &Error{Code: codes.ResourceExhausted, Message: fmt.Sprintf("the gateway has %d requests in flight; retry later", maxInFlight)}
	}
	if r.draining.Load() {
		return errShuttingDown
	}
	a := &admitted{Request: request, relay: r, caller: CallerOf(ctx), split: r.Split}
	leave, err := a.caller.account.Enter()
	if err != nil {
		return err
	}
	defer leave()
	if err := request.check(); err != nil {
		return err
	}
	a.Model, err = r.resolve(request.Model)
	if err != nil {
		return err
	}
	a.history = history{arrived: a.caller.Arrived, admitted: time.Now(), watch: watch}
	a.settleClass()
	watch.Admitted(r.label(a.Model), a.history.class)

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(r.serving, func() { cancel(errShuttingDown) })()
	a.stall = newStall(cmp.Or(r.StallLimit, leastStallLimit), cancel)
	defer a.stall.stop()
	return run(ctx, a)
}

// Stream passes a request's events to emit, one at a time. Without an error, the last is the last Finish.
func (r *Relay) Stream(ctx context.Context, request Request, emit Emit) (err error) {
	out := &output{emit: emit}
	ctx, watch := r.observe(ctx, request.operation())
	defer func() { watch.End(out.used(), forOperator(ctx, err)) }()
	return r.admit(ctx, request, watch, func(ctx context.Context, a *admitted) error {
		out.request, out.unfinished = a, a.Answers()
		defer out.close()
		return a.tryEach(ctx, a.targets(), out.begun, func(target Fallback) error {
			if target.Endpoint != nil {
				return a.forward(ctx, target, out)
			}
			return a.generate(ctx, target.Model, out)
		})
	})
}

// Tokenize returns the tokens of a request's chat or its one text.
func (r *Relay) Tokenize(ctx context.Context, request Request) (tokens []int32, err error) {
	err = r.admit(CallerOf(ctx).Link.Attach(ctx), request, nil, func(ctx context.Context, a *admitted) error {
		// Another model's tokens would be of no use.
		return a.tryEach(ctx, []Fallback{{Model: a.Model}}, func() bool { return false }, func(Fallback) error {
			prompt, _, err := a.tokenize(ctx, a.Model, a.toTokenize(0))
			tokens = prompt.GetTokenIds()
			return err
		})
	})
	return tokens, err
}
