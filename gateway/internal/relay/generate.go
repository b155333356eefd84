package relay

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/text"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// answersAtOnce keeps one list of prompts from filling a worker's queue.
const answersAtOnce = 64

// generation is the whole state of one prompt and its answers.
type generation struct {
	*admitted
	out   *output
	model string
	// id names its prefill jobs. A request's id will not do, since clients may choose that.
	id   string
	jobs int32
	// seeded is the request's parameters, always with a seed.
	seeded *batonv1.Parameters
	tokens []int32
	form   *batonv1.AnswerForm
	caching
	place
	// failedPrefillers are the incarnations whose hand-offs broke.
	failedPrefillers []string
	// ticket stands for its present attempt in workers' reports.
	ticket uint64
	// tokenizer is the fingerprint of whatever made the tokens; empty if the client did.
	tokenizer  string
	firstIndex int32
	choices    []*choice
	timeline   *timeline
}

// generate has one of the gateway's models answer. No prompt runs until all are known to fit.
func (a *admitted) generate(ctx context.Context, model string, out *output) error {
	generations, promptTokens := make([]*generation, max(1, len(a.Prompts))), 0
	parameters := cmp.Or(proto.CloneOf(a.Parameters), &batonv1.Parameters{})
	parameters.Seed = cmp.Or(parameters.Seed, new(rand.Int64()))
	for i := range generations {
		g := &generation{
			admitted: a, out: out, model: model, id: newID(), seeded: parameters,
			firstIndex: int32(i * a.perPrompt()), timeline: newTimeline(a.history, model),
		}
		if err := g.prepare(ctx, i); err != nil {
			return err
		}
		generations[i], promptTokens = g, promptTokens+len(g.tokens)
	}
	if err := a.caller.account.Reserve(promptTokens); err != nil {
		return err
	}
	out.open(model, promptTokens)

	err := runAll(ctx, generations, max(1, answersAtOnce/a.perPrompt()))
	if !out.begun() && anotherMayServe(context.WithoutCancel(ctx), err) {
		a.caller.account.Spend(-promptTokens)
	}
	return err
}

func runAll(ctx context.Context, generations []*generation, atOnce int) error {
	// The usual request is spared a second stack.
	if len(generations) == 1 {
		return generations[0].run(ctx)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for _, g := range generations {
		group.Go(func() error { return g.run(ctx) })
	}
	return group.Wait()
}

func (g *generation) prepare(ctx context.Context, index int) (err error) {
	if g.Chat == nil {
		g.tokens = g.Prompts[index].GetTokenIds()
	}
	var prompt *batonv1.TokenizedPrompt
	if len(g.tokens) == 0 {
		started := time.Now()
		prompt, g.tokenizer, err = g.tokenize(ctx, g.model, g.toTokenize(index))
		if err != nil {
			return err
		}
		g.tokens, g.form, g.timeline.tokenizing = prompt.GetTokenIds(), prompt.GetForm(), time.Since(started)
	}
	for range g.perPrompt() {
		g.choices = append(g.choices, &choice{stage: text.NewStage(g.form, g.Parameters.GetStop()), minTokens: g.Parameters.GetMinTokens()})
	}
	g.routed, g.longest = g.tokens, len(g.tokens)
	decoders, err := g.able(g.relay.Fleet.Decoders(g.model))
	if err != nil {
		return err
	}
	g.settleCaching(prompt.GetMarks())
	if len(g.retentions) > 0 && besideServer(decoders[0]) {
		g.timeline.warn("cache_control and prompt_cache_retention have no effect on %s, which evicts by its own rules", decoders[0].GetEngine())
	}
	size := decoders[0].GetVocabularySize()
	if index == 0 {
		err = checkVocabulary("logit_bias", maps.Keys(g.Parameters.GetLogitBias()), size)
	}
	// Hashed here, so that routing holds the fleet's lock only briefly.
	g.chain(decoders[0].GetFingerprint())
	return cmp.Or(err, checkVocabulary("prompt", slices.Values(g.tokens), size))
}

func (g *generation) run(ctx context.Context) error {
	defer g.timeline.observeEnd()
	t := attempts{
		admitted: g.admitted, model: g.model, progress: g.timeline.tokens, fellBack: g.timeline.leaveDecoder,
		mayWait: func() bool { return g.out.begun() || g.hasNoFallback() },
	}
	defer func() {
		if g.next != nil {
			g.next.Release()
		}
	}()
	return t.run(ctx, func(choose chooser) (*batonv1.Worker, error) {
		booking, err := g.bookAttempt(choose)
		if err != nil {
			return nil, err
		}
		defer booking.Release()
		return booking.Decode.Worker, g.decodeOn(ctx, booking)
	})
}
