package relay

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// A prefill ahead is an ordinary request for one token, which nobody reads. It is routed as the real request would be, gets one
// attempt, and has no fallback. The workers give it only idle capacity; see ahead.go in package policy/sched.

// aheadLimit is the longest that a prefill ahead may take.
const aheadLimit = time.Minute

var (
	errNoCache      = errors.New("the prefix cache is off")
	errOlderWorkers = errors.New("this model has workers of an older release, which would not let it yield")
	errLowAllowance = errors.New("the key has used over half of its tokens a minute")
	errAheadTooSlow = errors.New("the workers' idle capacity was not enough within " + aheadLimit.String())
	// errPrefillBusy keeps a split prefill ahead from going to the decode worker instead, as a real prompt would.
	errPrefillBusy = &api.Error{Code: codes.ResourceExhausted, Message: "the prefill workers have no idle capacity"}
)

// Prefiller serves the clients that ask for a prefill ahead.
type Prefiller struct{ Relay *Relay }

// Prefill puts a request's prompts into the prefix cache. It fails only for a fault of the request or a limit of its key.
func (p Prefiller) Prefill(ctx context.Context, asked api.Request) (*batonv1.PrefillResponse, error) {
	caller := api.CallerOf(ctx)
	defer caller.Permit.Leave()
	a := &aheadPrefill{relay: p.Relay}
	response, err := a.run(caller.Link.Attach(ctx), asked)
	if response == nil || errors.Is(err, context.Canceled) || isClientsFault(err) {
		return nil, err
	}
	if err != nil {
		response.Dropped = api.AsError(err).Message
	}
	return response, nil
}

func isClientsFault(err error) bool {
	_, limited := errors.AsType[*keys.LimitError](err)
	return limited || errors.Is(err, keys.ErrRevoked) || err != nil && api.AsError(err).Code == codes.InvalidArgument
}

// aheadPrefill prefills the successive versions of one prompt. It is for one goroutine.
type aheadPrefill struct {
	relay *Relay
	// known are tokens that the key has paid for. It pays again only for those that follow the prefix which a prompt shares with them.
	known []int32
	// unasked is set if the client did not ask for each prefill, which must then not use up the allowance that its requests need.
	unasked bool
	// placed is where the latest prefill ran, if it was completed.
	placed *placement
	// isWorthwhile, if set, is asked for each prompt, with the length of that prefix.
	isWorthwhile func(p *prompt, shared int) bool
}

// run returns a response unless the request was not admitted. The error says why a prompt is not in the cache.
func (a *aheadPrefill) run(ctx context.Context, asked api.Request) (_ *batonv1.PrefillResponse, err error) {
	config := a.relay.config
	a.placed = nil
	defer func() {
		if err != nil || a.placed != nil {
			model, _ := a.relay.resolve(asked.Model)
			config.Observer.PrefilledAhead(a.relay.metricLabel(model), err == nil)
		}
	}()
	ctx, cancel := context.WithTimeoutCause(ctx, aheadLimit, errAheadTooSlow)
	defer cancel()
	ctx, req, release, err := a.relay.admit(ctx, asked, nil)
	if err != nil {
		return nil, err
	}
	defer release()
	req.ahead = true
	// The router needs only the real request's max_tokens. The other parameters would shape an output that nobody reads.
	req.Parameters = &batonv1.Parameters{}
	if asked.Parameters != nil {
		req.Parameters.MaxTokens = asked.Parameters.MaxTokens
	}

	// The generation prompt is left out, so that these tokens are a prefix of the real request's. The router sees a cached
	// partial block only if the request has all of its tokens.
	if req.Chat != nil && len(lastMessage(req.Chat).GetToolCalls()) == 0 {
		req.Chat = proto.CloneOf(req.Chat)
		req.Chat.ContinueFinalMessage = true
	}

	response := &batonv1.PrefillResponse{RequestId: req.caller.RequestID, Model: req.Model}
	if config.Sharing == NoSharing {
		return response, errNoCache
	}
	if commonFormatVersion(config.Registry.Decoders(req.Model)) < 2 {
		return response, errOlderWorkers
	}
	prompts, tokens, err := tokenizeAll(ctx, config, req, target{Fallback: req.targets[0], serveLate: true})
	if err != nil {
		return response, err
	}
	response.PromptTokens = int32(tokens)
	// A live chat stays in memory between its prefills, and no worker's queue bounds that.
	if !a.unasked {
		req.caller.Permit.Tokenized(len(prompts[0].tokens))
	}
	for _, p := range prompts {
		cached, err := a.prefill(ctx, p)
		if err != nil {
			return response, err
		}
		response.CachedTokens += cached
	}
	response.Prefilled = true
	return response, nil
}

// prefill makes the one attempt for a prompt, and returns how many of its tokens were cached before.
func (a *aheadPrefill) prefill(ctx context.Context, p *prompt) (cached int32, err error) {
	shared := kvtransfer.CommonPrefixLen(p.tokens, a.known)
	if a.isWorthwhile != nil && !a.isWorthwhile(p, shared) {
		return 0, nil
	}
	if a.unasked && !p.caller.Account.CanSpare(len(p.tokens)-shared) {
		return 0, errLowAllowance
	}
	if err := p.caller.Account.Reserve(len(p.tokens) - shared); err != nil {
		return 0, err
	}

	p.format = nil
	p.sampling = &batonv1.Parameters{MaxTokens: new(int32(1)), Seed: p.sampling.Seed}
	out := newOutput(p.request, func(*api.Event, bool) error { return nil }, 0)
	out.open(p.Model, len(p.tokens))
	err = a.attempt(ctx, newGeneration(p, time.Now(), out))
	if fallbackMayHelp(err) {
		// The cluster turned the prompt away, so it does not count against the key.
		p.caller.Account.Spend(shared - len(p.tokens))
	} else {
		a.known = p.tokens
	}
	return out.close().GetCachedTokens(), err
}

func (a *aheadPrefill) attempt(ctx context.Context, gen *generation) error {
	router := &router{config: a.relay.config, gen: gen}
	defer router.close()
	placed, err := router.place(nil)
	if err != nil {
		return err
	}
	defer placed.Release()
	err = a.relay.runAttempt(ctx, gen, router, placed, func() {})
	if err == nil {
		a.placed = placed
	}
	return err
}
