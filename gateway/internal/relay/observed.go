package relay

import (
	"context"
	"regexp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway/internal/observe"
)

func (r *Relay) observe(ctx context.Context, operation string) (context.Context, *observe.Request) {
	caller := CallerOf(ctx)
	return r.Observer.Begin(ctx, observe.Arrival{ID: caller.RequestID, At: caller.Arrived, Link: caller.Link, Operation: operation})
}

// generating matches the ends of the HTTP paths and gRPC methods that ask for an answer.
var generating = regexp.MustCompile(`(?i)/(completions|(generate|chat)(/?stream)?)$`)

// TurnedAway counts and logs a request for an answer that a front refused before the relay had it.
func (r *Relay) TurnedAway(ctx context.Context, path string, err error) {
	if !generating.MatchString(path) {
		return
	}
	_, watch := r.observe(ctx, "")
	watch.End(nil, forOperator(ctx, err))
}

func (r Request) operation() string {
	if r.Chat != nil {
		return "chat"
	}
	return "text_completion"
}

// label keeps clients from making up labels: while no worker is there, or under a fallback for every model, any name is taken.
func (r *Relay) label(model string) string {
	named := func(f Fallback) bool { return r.canonical(f.For) == model }
	if r.Fleet.Knows(model) || slices.ContainsFunc(r.Fallbacks, named) {
		return model
	}
	return observe.OtherModel
}

// forOperator leaves out a message that may quote the request. It is nil without an error.
func forOperator(ctx context.Context, err error) *status.Status {
	if err == nil {
		return nil
	}
	failure := AsError(err)
	if failure.Code != codes.InvalidArgument && context.Cause(ctx) == context.Canceled { //nolint:errorlint // Any other cause is not the client's.
		return status.New(codes.Canceled, "the client left")
	}
	return status.New(failure.Code, failure.withoutText())
}
