package relay

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/baton/baton/gateway/internal/observe"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// EveryModel stands for any model in Fallback.For.
const EveryModel = "*"

// Fallback says who else may answer for a model.
type Fallback struct {
	For string
	// Model is another of the gateway's, or the Endpoint's name for it. At an endpoint it may be empty, for the same name.
	Model    string
	Endpoint Endpoint
}

// Endpoint is a server outside the cluster.
type Endpoint interface {
	Host() string
	// Stream emits deltas that are not empty, and then each answer's finish. It sets their model and the usage.
	Stream(ctx context.Context, request Request, emit func(*batonv1.Event) error) error
}

func (f Fallback) name() string {
	if f.Endpoint != nil {
		return f.Endpoint.Host()
	}
	return cmp.Or(f.Model, "the cluster")
}

// targets returns the request's own model, and then its fallbacks.
func (a *admitted) targets() []Fallback {
	targets := []Fallback{{Model: a.Model}}
	for _, f := range a.relay.Fallbacks {
		if f.Endpoint == nil {
			f.Model = a.relay.canonical(f.Model)
		}
		f.Model = cmp.Or(f.Model, a.Model)
		same := f.Model == a.Model
		// Token ids mean something else to another model.
		if (f.For == EveryModel || a.relay.canonical(f.For) == a.Model) && (same && f.Endpoint != nil || !same && !a.namesTokens()) {
			targets = append(targets, f)
		}
	}
	return targets
}

func (a *admitted) hasNoFallback() bool { return len(a.targets()) == 1 }

// tryEach asks the targets in order, until one has begun to answer. If none does and some are
// loading, it waits for the first of those and goes round once more.
func (a *admitted) tryEach(ctx context.Context, targets []Fallback, begun func() bool, try func(Fallback) error) error {
	var loading []string
	for _, target := range targets {
		if target.Endpoint == nil && a.relay.Fleet.Loading(target.Model) {
			loading = append(loading, target.Model)
		}
	}
	settled, err := a.tryRound(ctx, targets, begun, try)
	if settled || len(loading) == 0 {
		return err
	}
	started := time.Now()
	waiting, cancel := context.WithTimeout(ctx, a.relay.ColdStartLimit)
	defer cancel()
	if !a.relay.Fleet.AwaitLoaded(waiting, loading) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return &Error{
			Code: errNoDecoder.Code, Reason: "model_loading",
			Message: fmt.Sprintf("%s is still loading after %s; retry, or raise --cold-start-timeout", loading[0], a.relay.ColdStartLimit),
		}
	}
	a.history.coldStart = time.Since(started)
	_, err = a.tryRound(ctx, targets, begun, try)
	return err
}

// tryRound returns the first target's error if all fail, since that is the model that was asked for.
func (a *admitted) tryRound(ctx context.Context, targets []Fallback, begun func() bool, try func(Fallback) error) (settled bool, err error) {
	var first *Error
	var said []string
	a.history.fallbacks = nil
	for i, target := range targets {
		err := try(target)
		refused := missesObjective(err) && a.objective.OnMiss == policy.Refuse
		if err == nil || begun() || ctx.Err() != nil || i == 0 && (refused || !anotherMayServe(ctx, err)) {
			return true, err
		}
		first = cmp.Or(first, AsError(err))
		said = append(said, fmt.Sprintf("%s did not answer: %v", target.name(), err))
		reason := target.name() + " did not answer: " + AsError(err).withoutText()
		a.history.fallbacks = append(a.history.fallbacks, reason)
		if i+1 < len(targets) {
			a.history.watch.FellBack(observe.OfModel, reason)
		}
	}
	if missesObjective(first) {
		a.objective.OnMiss = policy.Serve
		return true, try(targets[0])
	}
	first.Unquoted = strings.Join(slices.Concat([]string{first.withoutText()}, a.history.fallbacks[1:]), "; ")
	first.Message = strings.Join(slices.Concat([]string{first.Message}, said[1:]), "; ")
	return false, first
}

// forward has an endpoint answer. It tells neither stages nor tokens, so a delta counts as a token until the usage comes.
func (a *admitted) forward(ctx context.Context, target Fallback, out *output) error {
	request, times, deltas := a.Request, newTimeline(a.history, target.Endpoint.Host()), 0
	request.Model, times.remote = target.Model, true
	defer times.observeEnd()
	out.open(target.Model, 0)
	err := target.Endpoint.Stream(ctx, request, func(event *batonv1.Event) error {
		defer times.observeFirst(0)
		if delta := event.GetDelta(); delta != nil {
			delta.ElapsedMs = times.addToken(delta.GetIndex())
			deltas++
			return out.send(event, false)
		}
		if !times.begun() {
			times.addToken(0)
		}
		finish := event.GetFinish()
		finish.Record = times.record()
		if usage := finish.GetUsage(); usage != nil {
			used := int(usage.GetPromptTokens() + usage.GetCompletionTokens())
			a.caller.account.Spend(max(0, used-deltas))
			deltas = max(deltas, used)
		}
		return out.send(event, false)
	})
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
