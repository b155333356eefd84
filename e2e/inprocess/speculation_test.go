package inprocess

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

// copying returns a profile whose likeliest answer to the prompt is a copy of it with some edits.
func copying(t *testing.T, prompt []int32, more string) sim.Profile {
	edited, dir := slices.Clone(prompt), t.TempDir()
	for i := 20; i < len(edited); i += 23 {
		edited[i] = '#'
	}
	check(t, os.WriteFile(filepath.Join(dir, "replay"), testkit.Must(json.Marshal(slices.Concat(prompt, edited))), 0o600))
	check(t, os.WriteFile(filepath.Join(dir, "profile"), []byte("version: 1\nreplay: replay\n"+more), 0o600))
	return testkit.Must(sim.LoadProfile(filepath.Join(dir, "profile")))
}

func letters(length int) []int32 {
	tokens := seeded(length)
	for i := range tokens {
		tokens[i] = 'a' + tokens[i]%26
	}
	return tokens
}

func TestSpeculationChangesNoToken(t *testing.T) {
	prompt := letters(200)
	profile := copying(t, prompt, "base: h100-8b")
	plain, speculating := newCluster(t, "", gateway.Config{}), newCaching(t, gateway.Config{})
	plain.addSim(workers.Config{Role: roles.Decode}, sim.Config{Profile: profile, Speed: 1000})
	w := speculating.addSim(workers.Config{Role: roles.Decode, Speculate: true}, sim.Config{Profile: profile, Speed: 0.5})
	for name, p := range map[string]*batonv1.Parameters{
		"greedy":    {Temperature: new(0.0)},
		"sampled":   {Temperature: new(0.4), N: new(int32(3)), Logprobs: true, TopLogprobs: 2},
		"penalized": {Temperature: new(0.0), FrequencyPenalty: new(0.1)},
		"stopped":   {Temperature: new(0.0), Stop: []string{string(prompt[50:55])}},
		"cut short": {Temperature: new(0.0), MaxTokens: new(int32(15))},
	} {
		p.Seed = new(int64(1))
		p.IgnoreEos = true
		if p.MaxTokens == nil {
			p.MaxTokens = new(int32(100))
		}
		request := &batonv1.GenerateRequest{PromptTokenIds: prompt, Parameters: p}
		got, want := speculating.generate(request), plain.generate(request)
		if !slices.EqualFunc(got.GetChoices(), want.GetChoices(), func(a, b *batonv1.Choice) bool { return proto.Equal(a, b) }) ||
			got.GetRecord().GetAcceptedTokens() == 0 {
			t.Errorf("%s: got %v\nwant %v", name, got, want)
		}
		if r := got.GetRecord(); name == "greedy" && (r.GetAcceptedTokens() < 50 || r.GetDraftedTokens() <= r.GetAcceptedTokens()) {
			t.Errorf("a copy with edits gave %v", r)
		}
		// No rejected draft is left in what the next turn finds.
		next := greedy(slices.Concat(prompt, tokensOf(got), []int32{'?'}), 3)
		wantSameAnswer(t, speculating.generate(next), plain.generate(next))
		speculating.awaitIdle(w)
	}
}

// slowCalls makes an engine look like a GPU, whose calls cost the same for a few tokens as for one.
type slowCalls struct {
	engine.Engine
	pause engine.Engine
}

func (s slowCalls) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	_, _ = s.pause.Compute(ctx, []engine.Span{{Tokens: []int32{0}}})
	s.pause.Clear(0)
	return s.Engine.Compute(ctx, spans)
}

func TestADraftModelChangesNoTokenOfARealEngine(t *testing.T) {
	e := tiny(t)
	e.Library = testkit.Library(t)
	e.CacheDir = t.TempDir()
	e.GPUs = []int{}
	c := newCluster(t, e.Model, gateway.Config{})
	var small *llamacpp.Engine
	draft := &spy{}
	w, load := c.start(workers.Config{Role: roles.Decode, Speculate: true, OpenDraft: func(engine.Info) (_ engine.Engine, err error) {
		small, err = llamacpp.Open(t.Context(), e)
		draft.Engine = small
		return draft, err
	}}, func(ctx context.Context) (engine.Engine, func(), error) {
		large, err := llamacpp.Open(ctx, e)
		return slowCalls{large, testkit.Must(sim.Open(sim.Config{Speed: 0.2}))}, func() {
			small.Close()
			large.Close()
		}, err
	})
	load()
	draft.forgetWarmUp()
	plain := newColocated(t, e)

	held := w.holdAt(299)
	started := c.begin(greedy(seeded(300), 60))
	held.await(t)
	if draft.counts().calls > 0 {
		t.Error("the draft model ran before the first token")
	}
	held.open()
	wantSameAnswer(t, started.result(), plain.generate(greedy(seeded(300), 60)))
	if r := started.reply.GetRecord(); r.GetAcceptedTokens() < 20 {
		t.Errorf("a model that drafts for itself gave %v", r)
	}

	draft.set(hooks{logits: func(span engine.Span, logits []float32) { logits[span.Start%200] += 1000 }})
	wrong := c.generate(greedy(seeded(301), 60))
	wantSameAnswer(t, wrong, plain.generate(greedy(seeded(301), 60)))
	if wrong.GetRecord().GetDraftedTokens() == 0 {
		t.Errorf("no wrong draft was tried: %v", wrong.GetRecord())
	}
	draft.set(hooks{compute: func(context.Context, []engine.Span) error { return errors.New("out of order") }})
	wantSameAnswer(t, c.generate(greedy(seeded(302), 10)), plain.generate(greedy(seeded(302), 10)))
	c.awaitIdle(w)
	testkit.Eventually(t, "the draft model has cleared its slots", func() bool { return draft.counts().resident == 0 })
}

func TestADraftModelThatIsNeverRightIsLeftAlone(t *testing.T) {
	c, draft := newCluster(t, "", gateway.Config{}), &spy{}
	c.addSim(workers.Config{Role: roles.Decode, Speculate: true, OpenDraft: func(engine.Info) (_ engine.Engine, err error) {
		draft.Engine, err = sim.Open(sim.Config{Profile: copying(t, letters(5), "base: h100-1b\nagreement: 0"), TokenBytes: 4})
		return draft, err
	}}, sim.Config{})
	c.generate(greedy(seeded(100), 100))
	if r := c.generate(greedy(seeded(101), 200)).GetRecord(); r.GetDraftedTokens() > 60 {
		t.Errorf("it still drafted %d tokens", r.GetDraftedTokens())
	}
}
