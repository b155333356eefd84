package relay

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/policy/route"
)

const (
	// timeoutFactor is how many times a predicted duration is waited for.
	timeoutFactor = 4
	// After maxFailedPrefillers hand-offs have failed, the decode worker computes the prompt itself,
	// in case the prompt is what crashes the prefill workers.
	maxFailedPrefillers = 2
)

// input is what one attempt gives its workers: the prompt, and after a failure or a migration also the output so far.
type input struct {
	// tokens are what a prefill computes: the prompt, followed by the output if exactly one choice is unfinished.
	tokens []int32
	blocks blockKeys
	// contextTokens is the context that the decode worker needs for the longest unfinished choice.
	contextTokens int
	// resume has the output of each unfinished choice. It is empty before the prompt's first token.
	resume []*batonv1.BegunAnswer
	// resumeRules says which decode workers can continue that output.
	resumeRules retry.Stream
	// kvSource, if set, is the worker that the stream is leaving, which still has the KV of all these tokens.
	kvSource *batonv1.Worker
}

// placement is the workers that the router chose for one attempt, and the input that it chose them for.
type placement struct {
	*fleet.Reservation
	input *input
	// standby, if set, is a stream to the decode worker that a live migration has opened, and that waits to take over.
	standby DecodeCall
}

// release ends a placement that no attempt has taken up.
func (p *placement) release() {
	if p.standby != nil {
		p.standby.Close()
	}
	p.Release()
}

func (p *placement) decoder() *batonv1.Worker { return p.Decode.Worker }

// isSplit reports whether a prefill worker computes the prompt. Otherwise the decode worker does.
func (p *placement) isSplit() bool { return p.Prefill.Candidate != nil }

// router chooses the workers for one prompt's attempts. It narrows the fleet to the workers that can serve the prompt, and lets
// package policy/route choose among them.
type router struct {
	config *Config
	gen    *generation
	// failedPrefillers has the incarnations whose hand-offs of this prompt failed.
	failedPrefillers []string
	// migration, if set, is where the next attempt goes. The migrator chose it before the previous attempt was given up.
	migration *placement
	// triedMoveBack is set once a move back has begun. A prompt gets only one, so it can neither flap nor return to a worker that failed.
	triedMoveBack bool
}

// place chooses the workers for the attempt that starts now, leaving out the excluded incarnations. The caller releases the result.
func (r *router) place(excluded []string) (*placement, error) {
	placed := r.migration
	r.migration = nil
	if placed == nil {
		var err error
		placed, err = r.choose(r.gen.input(), constraints{
			allowed:  func(c *route.Candidate) bool { return !slices.Contains(excluded, c.GetIncarnation()) },
			suspects: r.config.Registry.Suspects(),
			// The first prompt decides for the whole request, and only until the client has part of an answer.
			checkObjective: r.gen.prompt.firstChoice == 0 && !r.gen.out.started(),
		})
		if err != nil {
			return nil, err
		}
	}
	r.gen.timeline.Routed(time.Now(), placed.Plan)
	if r.config.StallLimit == 0 {
		p := r.gen.prompt
		predicted := placed.TTFT + cost.LongestCall(placed.decoder(), placed.input.contextTokens)
		p.stall.restart(p.objective.TTFT + cost.Duration(timeoutFactor*predicted))
	}
	return placed, nil
}

// constraints narrow the choice of a decode worker.
type constraints struct {
	allowed func(*route.Candidate) bool
	// suspects are the incarnations that are chosen only if no other worker is left.
	suspects []string
	// checkObjective refuses a plan that would miss the TTFT objective, if the operator has asked for that.
	checkObjective bool
}

// choose plans an attempt, and counts it against the chosen workers in this gateway's own view of their load.
func (r *router) choose(in *input, limits constraints) (*placement, error) {
	reservation, err := r.config.Reservations.Reserve(r.gen.prompt.target.Model, rand.Uint64(), func(view route.View) (route.Plan, error) {
		return r.plan(view, in, limits)
	})
	if err != nil {
		return nil, err
	}
	return &placement{Reservation: reservation, input: in}, nil
}

func (r *router) plan(view route.View, in *input, limits constraints) (route.Plan, error) {
	view = r.lend(view)
	decoders := make([]*batonv1.Worker, 0, len(view.Decoders))
	for _, c := range view.Decoders {
		if limits.allowed(c) && in.resumeRules.CanResumeOn(c.Worker) {
			decoders = append(decoders, c.Worker)
		}
	}
	decoders, err := r.gen.prompt.eligibleDecoders(decoders, in.contextTokens)
	if err != nil {
		return route.Plan{}, err
	}
	decoders = preferUnsuspected(decoders, limits.suspects)
	decoders = prefer(decoders, in.resumeRules.SameWeights)
	decoders = prefer(decoders, in.resumeRules.EnoughContext)
	if len(decoders) < len(view.Decoders) {
		view.Decoders = slices.DeleteFunc(view.Decoders, func(c *route.Candidate) bool { return !slices.Contains(decoders, c.Worker) })
	}
	view.Prefillers = r.usablePrefillers(view.Prefillers, nil)

	split := r.gen.prompt.split
	// A prefill job computes the tokens of only one choice, and a KV source leaves nothing to compute.
	if len(in.resume) > 1 || in.kvSource != nil || len(r.failedPrefillers) >= maxFailedPrefillers {
		split = route.Never
	}
	plan := route.Route(r.config.Router, split, view, r.describe(in))
	if plan.Decode.Candidate == nil {
		return plan, &api.Error{
			Code: codes.Unavailable, Reason: rpc.PrefillUnavailable,
			Message: "this model's decode servers cannot prefill, and " + plan.Obstacle.Error(),
		}
	}
	if limits.checkObjective {
		return plan, r.checkObjective(cost.Duration(plan.SafeTTFT()))
	}
	return plan, nil
}

// lend offers elastic workers to the other role, if the operator's settings allow that.
// A request that is pinned tests the link between two workers, and so needs each in its role.
func (r *router) lend(view route.View) route.View {
	if !r.config.Registry.Lends || r.gen.prompt.pinnedTo != nil {
		return view
	}
	return view.Lend(r.gen.prompt.targetLength())
}

// choosePrefiller chooses another prefill worker for an attempt whose decode worker has already reserved its slot.
func (r *router) choosePrefiller(placed *placement, excluded []string) (*fleet.Reservation, error) {
	return r.config.Reservations.Reserve(r.gen.prompt.target.Model, placed.Ticket, func(view route.View) (route.Plan, error) {
		view = r.lend(view)
		view.Decoders = []*route.Candidate{{Worker: placed.decoder()}}
		view.Prefillers = r.usablePrefillers(view.Prefillers, append(excluded, placed.decoder().GetIncarnation()))
		plan := route.Route(r.config.Router, route.Always, view, r.describe(placed.input))
		return route.Plan{Prefill: plan.Prefill}, plan.Obstacle
	})
}

func (r *router) usablePrefillers(prefillers []*route.Candidate, excluded []string) []*route.Candidate {
	return slices.DeleteFunc(prefillers, func(c *route.Candidate) bool {
		incarnation := c.GetIncarnation()
		return slices.Contains(excluded, incarnation) || slices.Contains(r.failedPrefillers, incarnation) || !r.gen.prompt.mayUse(c.Worker)
	})
}

// describe puts an attempt's input into the routing policy's terms.
func (r *router) describe(in *input) route.Request {
	p := r.gen.prompt
	generated := len(in.tokens) - len(p.tokens)
	return route.Request{
		Tokens:    len(in.tokens),
		MaxTokens: p.maxTokens() - generated,
		Chain:     in.blocks.chain,
		Class:     p.class,
		Tenant:    p.caller.Account.Share,
		TTFTLeft:  r.gen.untilNextToken().Seconds(),
		ITL:       p.objective.ITL.Seconds(),
		Seed:      p.cache.routingSeed,
		Sticky:    p.cache.sticky,
	}
}

// chooseMoveBack returns a place for a stream that should leave the worker that it has borrowed, or else nil.
// The placement has no input yet.
func (r *router) chooseMoveBack(from *batonv1.Worker) *placement {
	if !route.MayMoveBack(from, r.config.Registry.Work(from.GetIncarnation())) {
		return nil
	}
	p := r.gen.prompt
	generated := r.gen.timeline.Tokens()
	stream := route.Request{
		Tokens: len(p.tokens) + generated, MaxTokens: p.maxTokens() - generated, Class: p.class, ITL: p.objective.ITL.Seconds(),
	}
	rules := r.gen.resumeRules()
	suspects := r.config.Registry.Suspects()
	reservation, err := r.config.Reservations.Reserve(p.target.Model, rand.Uint64(), func(view route.View) (route.Plan, error) {
		view = r.lend(view)
		view.Decoders = slices.DeleteFunc(view.Decoders, func(c *route.Candidate) bool {
			return !rules.CanMigrateLiveTo(c.Worker) || slices.Contains(suspects, c.GetIncarnation())
		})
		to := route.MoveBack(view, from.GetIncarnation(), stream)
		if to == nil {
			return route.Plan{}, errStay
		}
		return route.PlanMove(to, stream), nil
	})
	if err != nil {
		return nil
	}
	r.triedMoveBack = true
	return &placement{Reservation: reservation}
}

var errStay = errors.New("the stream stays where it is")

// objectiveMissed is the reason of the error that checkObjective returns.
const objectiveMissed = "objective_missed"

// checkObjective fails if the predicted TTFT is too late for the request's class, unless late requests are to be served.
func (r *router) checkObjective(predicted time.Duration) error {
	p := r.gen.prompt
	late := predicted - r.gen.untilNextToken()
	servesLate := p.target.serveLate || cmp.Or(p.objective.OnMiss, policy.Serve) == policy.Serve
	if late <= 0 || servesLate {
		return nil
	}
	return &api.Error{Code: codes.ResourceExhausted, Reason: objectiveMissed, Message: fmt.Sprintf(
		"the first token could take %s, and the %s class allows %s; retry later, shorten the prompt, or choose a lower service_tier",
		(p.objective.TTFT + late).Round(time.Millisecond), p.class, p.objective.TTFT)}
}

func missesObjective(err error) bool {
	known, ok := errors.AsType[*api.Error](err)
	return ok && known.Reason == objectiveMissed
}

// close releases a migration that no attempt took up.
func (r *router) close() {
	if r.migration != nil {
		r.migration.release()
	}
}

// without drops the workers that have one of the incarnations.
func without(workers []*batonv1.Worker, incarnations []string) []*batonv1.Worker {
	return slices.DeleteFunc(workers, func(w *batonv1.Worker) bool { return slices.Contains(incarnations, w.GetIncarnation()) })
}

// prefer keeps only the good workers, unless there are none.
func prefer(workers []*batonv1.Worker, good func(*batonv1.Worker) bool) []*batonv1.Worker {
	if !slices.ContainsFunc(workers, good) {
		return workers
	}
	return slices.DeleteFunc(workers, func(w *batonv1.Worker) bool { return !good(w) })
}

func preferUnsuspected(workers []*batonv1.Worker, suspects []string) []*batonv1.Worker {
	return prefer(workers, func(w *batonv1.Worker) bool { return !slices.Contains(suspects, w.GetIncarnation()) })
}

func hasDecodeRole(w *batonv1.Worker) bool { return w.GetRole() == roles.Decode }
