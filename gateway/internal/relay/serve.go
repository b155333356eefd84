// Package relay serves a request on the workers, the same way for every front end.
//
// Start with serve.go, which has a request's steps in order. Each step's details are in one file:
//
//  1. Admit (serve.go): check the request, and settle its model and class. Its key's limits were checked before its body was read.
//  2. Tokenize (tokenize.go): have a decode worker turn each prompt into tokens.
//  3. Route (route.go): choose a decode worker, and for a split request a prefill worker.
//     Package policy/route makes that choice, by the predicted time that each option costs all requests together.
//  4. Reserve (attempt.go): open a stream to the decode worker, which reserves a slot (a place in its batch) and KV space.
//  5. Hand off (handoff.go): give the prefill worker its job, and pass its lease on to the decode worker.
//     The lease is the prefill worker's address and its promise to keep the KV until the decode worker has pulled it.
//  6. Stream (generation.go): turn the decode worker's tokens into the client's events.
//
// The workers' half of steps 4 to 6 is laid out, goroutine by goroutine, at the top of workers/internal/batch/loop.go.
// A prompt's record is the account of its route and times that the client gets with the last token.
// Workers are identified by their incarnation, a random id that is new at every start of a worker's process.
//
// Steps 3 to 6 are one attempt. When an attempt fails, retry.go starts another on a different decode worker, which resumes after the
// tokens that the client already has. migrate.go moves a prompt off a worker that drains or that it has borrowed, and fallback.go
// asks another model or endpoint when a model cannot answer at all.
// Package policy/retry makes the decisions for the first two, and crashes.go gathers its evidence on which request crashes workers.
//
// ahead.go prefills prompts before their requests arrive: for a client that asks, for a chat that is still being typed (livechat.go),
// and for a chat's next turn (nextturn.go).
package relay

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/gateway/internal/admission"
	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/observe"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/policy/route"
)

// maxChoicesAtOnce keeps one request with a long list of prompts from filling a worker's queue.
const maxChoicesAtOnce = 64

// Config is a Relay's dependencies and settings.
type Config struct {
	Catalog      *Catalog
	Admission    *admission.Controller
	Registry     *fleet.Registry
	Reservations *fleet.Reservations
	Workers      Workers
	Jobs         Jobs
	// Observer may be nil.
	Observer *observe.Observer

	Router       route.Router
	Split        route.Split
	Sharing      Sharing
	Objectives   policy.Objectives
	DefaultClass policy.Class
	Retry        retry.Limits
	// ModelSampling takes the sampling parameters that a request leaves out from its model's recommendations.
	ModelSampling bool
	// StallLimit is the longest wait for a request's next token. At 0, the limit grows with the predicted wait.
	StallLimit time.Duration
	// KeepAlive is the longest silence of a stream before a keep-alive event; 0 sends none.
	KeepAlive time.Duration
	// PrefillNextTurn prefills a chat's next turn ahead, if its template renders the reply otherwise than it was generated.
	PrefillNextTurn bool

	crashes *crashes
}

// Relay implements api.Backend. It is safe for concurrent use.
type Relay struct {
	*Catalog
	config    *Config
	serving   context.Context
	nextTurns nextTurns
}

// New returns a relay whose requests fail, as unavailable, once serving is done. The caller then calls Wait.
func New(serving context.Context, c Config) *Relay {
	c.crashes = newCrashes()
	r := &Relay{Catalog: c.Catalog, config: &c, serving: serving}
	r.nextTurns = nextTurns{relay: r, running: make(chan struct{}, maxNextTurns)}
	return r
}

// Wait returns once the relay's own goroutines have ended.
func (r *Relay) Wait() { r.nextTurns.wait() }

// Stream implements api.Backend. It admits the request, and then asks its model and that model's fallbacks until one answers.
func (r *Relay) Stream(ctx context.Context, asked api.Request, emit api.Emit) (err error) {
	var usage *batonv1.Usage
	clientCtx, watch := beginObserving(ctx, r.config.Observer, operationOf(asked))
	defer func() { watch.End(usage, statusForOperator(clientCtx, err)) }()

	// Step 1: admit.
	permit := api.CallerOf(ctx).Permit
	ctx, req, release, err := r.admit(clientCtx, asked, watch)
	if err != nil {
		permit.Leave()
		return err
	}
	defer close(req.left)
	defer permit.Leave()
	defer release()

	out := newOutput(req, emit, r.config.KeepAlive)
	defer func() { usage = out.close() }()
	fallbacks := newFallbackChain(r.config, req, req.targets)
	for {
		if target := fallbacks.current(); target.Endpoint != nil {
			permit.Tokenized(0)
			err = forward(ctx, req, target, out)
		} else {
			err = r.generate(ctx, req, target, out)
		}
		// Once the client has part of an answer, no other model can take over.
		if err == nil || out.started() {
			return err
		}
		if err := fallbacks.advance(ctx, err); err != nil {
			return err
		}
	}
}

// generate has one of the cluster's models answer all the request's prompts.
func (r *Relay) generate(ctx context.Context, req *request, target target, out *output) error {
	// Step 2: tokenize. No prompt runs until all of them are known to fit.
	prompts, promptTokens, err := tokenizeAll(ctx, r.config, req, target)
	if err != nil {
		return err
	}
	longest := slices.MaxFunc(prompts, func(a, b *prompt) int { return len(a.tokens) - len(b.tokens) })
	req.caller.Permit.Tokenized(len(longest.tokens))
	if err := req.caller.Account.Reserve(promptTokens); err != nil {
		return err
	}
	out.open(target.Model, promptTokens)

	if len(prompts) == 1 {
		err = r.servePrompt(ctx, prompts[0], req.caller.Arrived, out)
	} else {
		err = r.serveList(ctx, prompts, out)
	}
	if !out.started() && fallbackMayHelp(err) {
		// The cluster turned the request away, so its prompt does not count against the key.
		req.caller.Account.Spend(-promptTokens)
	}
	return err
}

// serveList serves several prompts side by side, a bounded number at a time.
func (r *Relay) serveList(ctx context.Context, prompts []*prompt, out *output) error {
	atOnce := max(1, maxChoicesAtOnce/prompts[0].ChoicesPerPrompt())
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for i, p := range prompts {
		group.Go(func() error {
			// Workers serve the earliest deadline first. If every prompt's deadline counted from the request's arrival, the rest of a long
			// list would always be overdue, and would stay ahead of every later request. So a prompt that had to wait its turn counts from here.
			since := p.caller.Arrived
			if i >= atOnce {
				since = time.Now()
			}
			return r.servePrompt(ctx, p, since, out)
		})
	}
	return group.Wait()
}

// servePrompt makes attempts until one decode worker has finished the prompt. Its TTFT objective counts from the given time.
func (r *Relay) servePrompt(ctx context.Context, p *prompt, since time.Time, out *output) error {
	// Each choice counts toward the key's concurrency.
	turn, err := p.caller.Account.AwaitTurn(ctx)
	if err != nil {
		return err
	}
	defer turn.End()
	if turn.Waited() {
		since = time.Now()
	}
	gen := newGeneration(p, since, out)
	defer gen.close()
	gen.turn = turn
	if mayRewriteReply(r.config, p) {
		gen.reply = new(api.ChoiceBuilder)
	}
	router := &router{config: r.config, gen: gen}
	defer router.close()
	retries := newRetrier(r.config, p.request, p.target.Model)
	defer retries.endIsolation()
	for {
		// Step 3: route.
		placed, err := router.place(retries.excluded())
		if err != nil {
			// A request that can still go to a fallback does that instead of waiting for a worker.
			mayWait := out.started() || !p.hasFallback()
			if err := retries.afterNoWorker(ctx, err, mayWait); err != nil {
				return err
			}
			continue
		}
		retries.limitIsolation(cost.Duration(timeoutFactor * placed.TTFT))
		err = r.runAttempt(ctx, gen, router, placed, retries.endIsolation)
		placed.Release()
		switch {
		case err == nil:
			r.nextTurns.prepare(gen, placed)
			return nil
		case errors.Is(err, errMovedBack):
			gen.timeline.Moved()
		case errors.Is(err, errPreempted):
			gen.timeline.Preempted()
		default:
			if err := retries.afterFailure(ctx, err, gen.timeline.Timeline); err != nil {
				return err
			}
		}
	}
}

// runAttempt serves a prompt on the workers that the router chose, until its last token or a failure.
// It calls progressed whenever tokens arrive.
func (r *Relay) runAttempt(ctx context.Context, gen *generation, router *router, placed *placement, progressed func()) (err error) {
	ctx, endSpan := traceAttempt(ctx, placed)
	defer func() { endSpan(err) }()

	// Step 4: reserve.
	attempt, err := startAttempt(ctx, r.config.Workers, gen, placed)
	if err != nil {
		return err
	}
	defer attempt.close()
	handOff := &handOff{config: r.config, gen: gen, router: router, placed: placed}
	defer handOff.endJob()
	migrator := &migrator{config: r.config, router: router, attempt: attempt}
	defer migrator.abandon()

	for {
		message, err := attempt.receive(ctx)
		if err != nil {
			handOff.decoderFailed(err)
			return err
		}
		switch kind := message.GetKind().(type) {
		case *batonv1.DecodeResponse_Reserved:
			// Step 5: hand off. The decode worker has room for the KV, so the prefill may start.
			if !placed.isSplit() {
				continue
			}
			lease := handOff.dispatch(ctx)
			if lease == nil && gen.prompt.ahead {
				return errPrefillBusy
			}
			attempt.sendLease(lease)

		case *batonv1.DecodeResponse_Token, *batonv1.DecodeResponse_Tokens:
			// Step 6: stream.
			progressed()
			for _, token := range tokensIn(message) {
				finished, err := attempt.passOn(token)
				handOff.tokenArrived(token.GetReport())
				if finished || err != nil {
					return err
				}
				gen.out.pace(ctx)
			}
			attempt.updateFlow()
			migrator.afterToken()

		case *batonv1.DecodeResponse_Released:
			// The decode worker gave the lease up. It sends Reserved again if it wants another.
			if gen.prompt.ahead {
				return errPrefillBusy
			}
			handOff.released(kind.Released.GetFailure())

		case *batonv1.DecodeResponse_Leaving:
			// The decode worker is draining. It goes on serving the prompt, and asks again, until there is a better place.
			if err := migrator.leaving(ctx); err != nil {
				return err
			}

		case *batonv1.DecodeResponse_Saved:
			// A live migration goes a step further, or has reached the point at which its target takes over.
			if err := migrator.saved(ctx); err != nil {
				return err
			}
		}
	}
}

// request is an admitted request. Its fields never change after admit, so all its prompts share it without a lock.
type request struct {
	// Request has the model's own name in place of an alias or an empty name.
	api.Request
	caller api.Caller
	// number tells the request from others in the crash log. Its id will not do, because clients may choose that.
	number    uint64
	admitted  time.Time
	class     policy.Class
	objective policy.Objective
	warnings  []string
	// targets are the request's own model, and then its fallbacks.
	targets []Fallback
	split   route.Split
	// pinnedTo, if set, has the only incarnations that may serve the request. The link check uses it.
	pinnedTo []string
	// ahead is set for a prefill ahead.
	ahead bool
	// left is closed once the request no longer counts against its key.
	left chan struct{}

	// watch is nil for a request that is not observed.
	watch *observe.Request
	// stall ends the request if no token comes for too long.
	stall *idleTimer
}

func (r *request) hasFallback() bool { return len(r.targets) > 1 }

// admit validates a request, and settles its model and class. The returned context also ends when the request stalls, when it loses its
// permit, or when the gateway stops. Unless admit fails, the caller must call release.
func (r *Relay) admit(ctx context.Context, asked api.Request, watch *observe.Request) (context.Context, *request, func(), error) {
	caller := api.CallerOf(ctx)
	err := asked.Validate()
	if err == nil {
		asked.Model, err = r.resolve(asked.Model)
	}
	if err != nil {
		return nil, nil, nil, err
	}

	asked.CacheHints = withSession(asked.CacheHints, caller.Session)

	ctx, cancel := context.WithCancelCause(ctx)
	stopWatching := context.AfterFunc(r.serving, func() { cancel(admission.ErrShuttingDown) })
	stopWatchingPermit := caller.Permit.OnWithdrawal(cancel)
	class, warnings := chooseClass(asked.ServiceTier, caller.Account.Class, r.config.DefaultClass)
	req := &request{
		Request:   asked,
		caller:    caller,
		number:    rand.Uint64(),
		admitted:  time.Now(),
		class:     class,
		objective: r.config.Objectives.Of(class),
		warnings:  slices.Concat(asked.Warnings, warnings),
		left:      make(chan struct{}),
		targets:   r.targetsFor(asked),
		split:     r.config.Split,
		watch:     watch,
		stall:     newStallTimer(cmp.Or(r.config.StallLimit, defaultStallLimit), cancel),
	}
	watch.Admitted(r.metricLabel(req.Model), class)
	release := func() {
		req.stall.stop()
		stopWatching()
		stopWatchingPermit()
		cancel(nil)
	}
	return ctx, req, release, nil
}

// CheckLength implements api.Backend. It leaves a model without workers to its fallbacks.
func (r *Relay) CheckLength(model string, tokens int) error {
	model, err := r.resolve(model)
	if err != nil {
		return err
	}
	if limit := largestContext(r.config.Registry.Decoders(model)); limit > 0 && tokens > limit {
		return errTooLong("prompt", strconv.Itoa(tokens), limit)
	}
	return nil
}

// Tokenize implements api.Backend.
func (r *Relay) Tokenize(ctx context.Context, asked api.Request) ([]int32, error) {
	var tokenized *batonv1.TokenizedPrompt
	err := r.withTokenizer(ctx, asked, func(ctx context.Context, req *request) (err error) {
		tokenized, _, err = tokenize(ctx, r.config, req, req.Model, 0, 0)
		return err
	})
	return tokenized.GetTokenIds(), err
}

// Detokenize implements api.Backend.
func (r *Relay) Detokenize(ctx context.Context, asked *batonv1.DetokenizeRequest) (text *batonv1.DetokenizeResponse, err error) {
	if len(asked.GetTokenIds()) == 0 {
		_, err := r.resolve(asked.GetModel())
		return new(batonv1.DetokenizeResponse), err
	}
	asPrompt := api.Request{Model: asked.GetModel(), Prompts: []*batonv1.Prompt{{TokenIds: asked.GetTokenIds()}}}
	err = r.withTokenizer(ctx, asPrompt, func(ctx context.Context, req *request) error {
		return askTokenizer(ctx, r.config, req, req.Model, "tokens", func(w *batonv1.Worker, _ int32) (connected bool, err error) {
			if err := api.ValidateTokenIDs("tokens", slices.Values(asked.GetTokenIds()), w.GetVocabularySize()); err != nil {
				return false, err
			}
			text, connected, err = r.config.Workers.Detokenize(ctx, w, asked)
			return connected, err
		})
	})
	return text, err
}

// withTokenizer admits a request that needs only its model's tokenizer, and calls use.
func (r *Relay) withTokenizer(ctx context.Context, asked api.Request, use func(context.Context, *request) error) error {
	caller := api.CallerOf(ctx)
	defer caller.Permit.Leave()
	ctx, req, release, err := r.admit(caller.Link.Attach(ctx), asked, nil)
	if err != nil {
		return err
	}
	defer release()
	// Another model's tokens would be of no use, so this chain has no fallback. It only waits for a model that is loading.
	fallbacks := newFallbackChain(r.config, req, req.targets[:1])
	for {
		err := use(ctx, req)
		if err == nil {
			return nil
		}
		if err := fallbacks.advance(ctx, err); err != nil {
			return err
		}
	}
}

// Rejected implements api.Backend.
func (r *Relay) Rejected(ctx context.Context, path string, err error) {
	if generatingPath.MatchString(path) {
		_, watch := beginObserving(ctx, r.config.Observer, "")
		watch.End(nil, statusForOperator(ctx, err))
	}
}
