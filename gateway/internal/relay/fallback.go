package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry/stats"
)

// EveryModel stands for any model in Fallback.For.
const EveryModel = "*"

// Fallback says who else may answer for a model.
type Fallback struct {
	For string
	// Model is another of the gateway's models, or the name to ask for at Endpoint. At an endpoint, empty means the request's model.
	Model    string
	Endpoint Endpoint
}

// Endpoint is a server outside the cluster. Package upstream implements it.
type Endpoint interface {
	Host() string
	// Stream emits deltas that are not empty, and then each choice's finish. It sets the events' model and the finishes' usage.
	Stream(ctx context.Context, request api.Request, emit func(*api.Event) error) error
}

// name is for errors and the record.
func (f Fallback) name() string {
	if f.Endpoint != nil {
		return f.Endpoint.Host()
	}
	return cmp.Or(f.Model, "the cluster")
}

// target is the model or endpoint that is asked to answer a request, with what happened before it was asked.
type target struct {
	Fallback
	// earlierFailures say why the targets before this one did not answer. They hold nothing of the prompt.
	earlierFailures []string
	// coldStart is how long the request waited for a model to load.
	coldStart time.Duration
	// serveLate is set on the last resort, which serves the request even if it will miss its TTFT objective.
	serveLate bool
}

// fallbackChain decides whom to ask next when a target does not answer. It goes through the request's own model and its fallbacks in
// order. If none answers and some are loading, it waits for the first of those, and goes through them once more.
type fallbackChain struct {
	config  *Config
	request *request
	targets []Fallback
	// loading are the models that were found loading. It is emptied by the one wait for them.
	loading   []string
	coldStart time.Duration
	// failures has the errors of this round's targets, so its length is the index of the current target.
	failures []*api.Error
	// lastResort is set when every target has failed, and the request's own model only because the request would be late.
	lastResort bool
}

func newFallbackChain(config *Config, req *request, targets []Fallback) *fallbackChain {
	c := &fallbackChain{config: config, request: req, targets: targets}
	c.findLoading()
	return c
}

// findLoading is called when the request comes, and again when every target has failed: a model
// may have finished loading meanwhile, or its only worker may have just ended and be restarting.
func (c *fallbackChain) findLoading() {
	for _, t := range c.targets {
		if t.Endpoint == nil && c.config.Registry.Loading(t.Model) && !slices.Contains(c.loading, t.Model) {
			c.loading = append(c.loading, t.Model)
		}
	}
}

// current returns the target to ask now.
func (c *fallbackChain) current() target {
	t := target{earlierFailures: c.redactedFailures(), coldStart: c.coldStart, serveLate: c.lastResort}
	if c.lastResort {
		t.Fallback = c.targets[0]
	} else {
		t.Fallback = c.targets[len(c.failures)]
	}
	return t
}

// advance follows the current target's failure. It returns nil if there is another target to ask, and otherwise the request's error.
func (c *fallbackChain) advance(ctx context.Context, err error) error {
	if c.lastResort || ctx.Err() != nil {
		return err
	}
	// Only the request's own model decides that the request itself is at fault. A fallback that refuses it is just skipped.
	refusedAsLate := missesObjective(err) && c.request.objective.OnMiss == policy.Refuse
	if len(c.failures) == 0 && (refusedAsLate || !fallbackMayHelp(err)) {
		return err
	}

	c.failures = append(c.failures, api.AsError(err))
	if len(c.failures) == len(c.targets) && c.coldStart == 0 {
		c.findLoading()
	}
	switch {
	case len(c.failures) < len(c.targets):
		c.request.watch.FellBack(record.ModelFallback, c.redactedFailures()[len(c.failures)-1])
		return nil
	case missesObjective(c.failures[0]):
		c.lastResort = true
		return nil
	case len(c.loading) > 0:
		return c.awaitLoading(ctx)
	default:
		return c.combinedError()
	}
}

// awaitLoading waits for one of the loading models, and starts the second round.
func (c *fallbackChain) awaitLoading(ctx context.Context) error {
	started := time.Now()
	limit := c.config.Retry.ColdStart
	if !c.config.Registry.AwaitLoaded(ctx, limit, c.loading...) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return &api.Error{
			Code: codes.Unavailable, Reason: "model_loading",
			Message: fmt.Sprintf("%s is still loading after %s; retry, or raise --cold-start-timeout", c.loading[0], limit),
		}
	}
	c.coldStart = time.Since(started)
	c.loading = nil
	c.failures = nil
	return nil
}

func (c *fallbackChain) redactedFailures() (reasons []string) {
	for i, failure := range c.failures {
		reasons = append(reasons, c.targets[i].name()+" did not answer: "+failure.Redacted())
	}
	return reasons
}

// combinedError is the error of the request's own model, since that is what the client asked for, followed by the fallbacks' messages.
func (c *fallbackChain) combinedError() error {
	combined := *c.failures[0]
	combined.SafeMessage = strings.Join(slices.Concat([]string{combined.Redacted()}, c.redactedFailures()[1:]), "; ")
	for i := 1; i < len(c.failures); i++ {
		combined.Message += fmt.Sprintf("; %s did not answer: %v", c.targets[i].name(), c.failures[i])
	}
	return &combined
}

// fallbackMayHelp reports whether an error is about the target that was asked, and not about the request or its key.
func fallbackMayHelp(err error) bool {
	if _, limited := errors.AsType[*keys.LimitError](err); limited || err == nil {
		return false
	}
	code := api.AsError(err).Code
	return code == codes.Unavailable || code == codes.ResourceExhausted
}

// forward has a fallback endpoint answer a request. An endpoint reveals neither stages nor tokens, so each delta counts as one token
// until the endpoint tells its usage.
func forward(ctx context.Context, req *request, target target, out *output) error {
	timeline := newObservedTimeline(originOf(req, target), req.watch)
	defer timeline.observeEnd()
	forwarded := req.Request
	forwarded.Model = target.Model
	out.open(target.Model, 0)

	// charged counts the tokens that the key has paid for. The output charges one for each delta.
	charged := 0
	err := target.Endpoint.Stream(ctx, forwarded, func(event *api.Event) error {
		defer timeline.observeFirstTokenOnce(0)
		now := time.Now()
		if delta := event.GetDelta(); delta != nil {
			timeline.addToken(now, delta.GetIndex())
			timeline.AddDelta(now, delta)
			delta.ElapsedMs = stats.Milliseconds(now.Sub(req.caller.Arrived))
			charged++
			defer out.pace(ctx)
			return out.send(event, false)
		}
		// An empty answer still needs a TTFT in its record.
		if timeline.Tokens() == 0 {
			timeline.addToken(now, 0)
		}
		finish := event.GetFinish()
		finish.Record = timeline.Record()
		if used := totalTokens(finish.GetUsage()); used > charged {
			req.caller.Account.Spend(used - charged)
			charged = used
		}
		return out.send(event, false)
	})
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func totalTokens(usage *batonv1.Usage) int {
	return int(usage.GetPromptTokens() + usage.GetCompletionTokens())
}
