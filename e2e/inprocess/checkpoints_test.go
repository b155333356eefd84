package inprocess

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

// forgetfulTemplate ends a prompt with markers that it leaves out of the next turn's history, as those of Qwen 3.5 and Gemma 4 do.
const forgetfulTemplate = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"

func checkpointModel(t *testing.T, kind testkit.Kind) llamacpp.Config {
	model := testkit.Tiny{Kind: kind, Context: 2048, Template: forgetfulTemplate}.Write(t)
	return llamacpp.Config{Model: model, Library: testkit.Library(t), CacheDir: t.TempDir(), GPUs: []int{}, Batch: 256, Slots: 2}
}

// addSlow starts a worker whose calls take so long that loading KV always beats computing it, as with a real model.
func (c *cluster) addSlow(config workers.Config, e llamacpp.Config) *worker {
	w, load := c.start(config, func(ctx context.Context) (engine.Engine, func(), error) {
		opened, err := llamacpp.Open(ctx, e)
		return slowCalls{opened, testkit.Must(sim.Open(sim.Config{}))}, func() { opened.Close() }, err
	})
	load()
	return w
}

// chatOf takes a system prompt, and then the texts of the user and the assistant in turn. It asks for the likeliest first tokens.
func chatOf(system string, turns ...string) *batonv1.ChatRequest {
	request := &batonv1.ChatRequest{
		Messages:   []*batonv1.ChatMessage{{Role: "system", Content: system}},
		Parameters: &batonv1.Parameters{Temperature: new(0.0), MaxTokens: new(int32(2)), IgnoreEos: true, Logprobs: true, TopLogprobs: 20},
	}
	for i, text := range turns {
		request.Messages = append(request.Messages, &batonv1.ChatMessage{Role: []string{"user", "assistant"}[i%2], Content: text})
	}
	return request
}

// wantSameLogits compares the log probabilities of the likeliest first tokens. It allows for the rounding of other chunk sizes.
func wantSameLogits(t *testing.T, got, want *batonv1.Completion) {
	t.Helper()
	gotTop, wantTop := got.GetChoices()[0].GetLogprobs()[0].GetTop(), want.GetChoices()[0].GetLogprobs()[0].GetTop()
	for _, w := range wantTop[:5] {
		i := slices.IndexFunc(gotTop, func(g *batonv1.TokenLogprob) bool { return g.GetTokenId() == w.GetTokenId() })
		if i < 0 || math.Abs(gotTop[i].GetLogprob()-w.GetLogprob()) > 0.25 {
			t.Errorf("the likeliest tokens are %v, but after a cold run %v", gotTop, wantTop)
			return
		}
	}
}

// numbered returns a text of about so many tokens, in which no long part repeats.
func numbered(word string, tokens int) string {
	var text strings.Builder
	for i := 0; text.Len() < tokens; i++ {
		fmt.Fprintf(&text, "%s %d. ", word, i)
	}
	return text.String()
}

func TestChatsHitTheCacheOnEveryArchitecture(t *testing.T) {
	system, question := numbered("Rule", 1000), numbered("Why", 400)
	first := chatOf(system, question)
	followUps := map[string]*batonv1.ChatRequest{
		"a second chat":                      chatOf(system, numbered("How", 100)),
		"a next turn after a changed answer": chatOf(system, question, "In other words, no.", numbered("And", 100)),
	}
	for _, kind := range []testkit.Kind{testkit.SlidingWindow, testkit.Recurrent, testkit.Hybrid} {
		e := checkpointModel(t, kind)
		cold := newColocated(t, e)
		for name, request := range followUps {
			want := testkit.Must(cold.Chat(t.Context(), request))
			for _, split := range []route.Split{route.Always, route.Never} {
				for _, tier := range []string{"memory", "peer", "disk"} {
					t.Run(fmt.Sprint(kind, "/", name, "/", split, "/", tier), func(t *testing.T) {
						got := testkit.Must(cachedIn(t, e, tier, split, first).Chat(t.Context(), request))
						record := got.GetRecord()
						hits := record.GetCache()
						fromTier := map[string]int32{"memory": hits.GetMemoryTokens(), "peer": hits.GetPeerTokens(), "disk": hits.GetDiskTokens()}[tier]
						if 5*fromTier < 4*got.GetUsage().GetPromptTokens() || len(record.GetFallbacks()) > 0 {
							t.Errorf("of %d tokens: %v", got.GetUsage().GetPromptTokens(), record)
						}
						if split == route.Always {
							wantSplit(t, got)
						}
						wantSameLogits(t, got, want)
					})
				}
			}
		}
	}
}

// cachedIn returns a cluster in which the worker that prefills a next chat finds an earlier one only in the given tier.
func cachedIn(t *testing.T, e llamacpp.Config, tier string, split route.Split, earlier *batonv1.ChatRequest) *cluster {
	var cache workers.Cache
	if tier == "disk" {
		cache = workers.Cache{DiskBytes: 64 << 20, DiskDir: t.TempDir()}
	}
	seeding := split
	if tier == "peer" {
		seeding = map[route.Split]route.Split{route.Always: route.Never, route.Never: route.Always}[split]
	}
	c := newCaching(t, gateway.Config{Split: seeding})
	prefill := c.addSlow(workers.Config{Role: roles.Prefill, Cache: cache}, e)
	decode := c.addSlow(workers.Config{Role: roles.Decode, Cache: cache}, e)
	testkit.Must(c.Chat(t.Context(), earlier))
	c.awaitIdle(prefill, decode)

	if tier == "disk" {
		c.remove(prefill)
		prefill = c.addSlow(workers.Config{Role: roles.Prefill, Cache: cache}, e)
	}
	if tier == "disk" || tier == "peer" && split == route.Never {
		c.remove(decode)
		decode = c.addSlow(workers.Config{Role: roles.Decode, Cache: cache}, e)
	}
	next := newCaching(t, gateway.Config{Split: split, NATS: c.nats, Workers: 2})
	testkit.Receive(t, "the gateway to be ready", next.gateway.Ready())
	next.awaitReported(prefill, decode)
	return next
}

func TestCheckpointsAreTakenWherePromptsDivergeAndAtMarks(t *testing.T) {
	c := newCaching(t, gateway.Config{})
	c.addSlow(workers.Config{Role: roles.Decode}, checkpointModel(t, testkit.Hybrid))
	// The second prompt shows where prompts diverge, and the third gains by that.
	for i, want := range []int32{0, 0, 700} {
		wantHits(t, c.generate(greedy(slices.Concat(seeded(700), slices.Repeat([]int32{int32(i)}, 100)), 1)), want, 0, 0)
	}

	document := numbered("Fact", 500)
	marked := chatOf("Be brief.", document, "Read.", numbered("More", 200))
	marked.Messages[1].CacheControl = &batonv1.CacheControl{}
	marked.Messages[3].CacheControl = &batonv1.CacheControl{}
	testkit.Must(c.Chat(t.Context(), marked))
	if got := testkit.Must(c.Chat(t.Context(), chatOf("Be brief.", document, "Seen.", "Well?"))); got.GetUsage().GetCachedTokens() < 500 {
		t.Errorf("after a marked message: %v", got.GetRecord())
	}
}

func TestARefusedCheckpointCostsOnlyTime(t *testing.T) {
	e := checkpointModel(t, testkit.Hybrid)
	want := newColocated(t, e).generate(greedy(seeded(300), 8))
	for _, split := range []route.Split{route.Always, route.Never} {
		c := newCaching(t, gateway.Config{Split: split})
		c.addSlow(workers.Config{Role: roles.Prefill}, e)
		decode := c.addSlow(workers.Config{Role: roles.Decode}, e)
		c.generate(greedy(seeded(300), 1))
		decode.set(hooks{checkpoints: func([]byte) error { return errors.New("out of order") }})
		got := c.generate(greedy(seeded(300), 8))
		wantSameAnswer(t, got, want)
		wantFallback(t, got, 300, "out of order")
	}
}

// wantSameUnlessWindowed compares two answers. An import reorders a sliding window's cells, and the rounding then may change a token.
func wantSameUnlessWindowed(t *testing.T, kind testkit.Kind, got, want *batonv1.Completion) {
	t.Helper()
	if kind != testkit.SlidingWindow {
		wantSameAnswer(t, got, want)
	}
}

func TestAStreamMigratesLiveWithItsCheckpoint(t *testing.T) {
	const output = 400
	request := greedy(seeded(300), output)
	for _, kind := range []testkit.Kind{testkit.SlidingWindow, testkit.Hybrid} {
		e := checkpointModel(t, kind)
		c := newCluster(t, "", gateway.Config{})
		source := c.addSlow(workers.Config{Role: roles.Decode, ID: "source", DrainLimit: testkit.Patience}, e)
		held := source.holdAt(310)
		started := c.begin(request)
		held.await(t)
		target := c.add(workers.Config{Role: roles.Decode, ID: "target"}, e)
		source.cancel()
		held.open()
		got := started.result()
		wantMigrations(t, got, 1, "draining")
		if computed := source.counts().computed + target.counts().computed; computed != 300+output-1 {
			t.Errorf("%s: the two workers computed %d tokens for %v", kind, computed, got.GetRecord())
		}
		wantSameUnlessWindowed(t, kind, got, newColocated(t, e).generate(request))
	}
}

func TestAPreemptedStreamGoesOnFromItsCheckpoint(t *testing.T) {
	request := inClass("batch", greedy(seeded(300), 100))
	for _, kind := range []testkit.Kind{testkit.SlidingWindow, testkit.Recurrent, testkit.Hybrid} {
		e := checkpointModel(t, kind)
		e.Slots = 1
		c := newCluster(t, e.Model, gateway.Config{})
		w := c.add(workers.Config{Role: roles.Decode}, e)
		want := c.generate(request)
		c.awaitIdle(w)
		w.forgetWarmUp()
		held := w.holdAt(330)
		started := c.begin(request)
		held.await(t)
		urgent := c.begin(greedy(seeded(10), 1))
		c.awaitLoad(w, "has both requests", func(load *batonv1.Load) bool { return load.GetWaiting() == 1 })
		held.open()
		urgent.result()
		got := started.result()
		if got.GetRecord().GetPreemptions() != 1 || w.counts().computed != 300+99+10 {
			t.Errorf("%s: %d tokens were computed for %v", kind, w.counts().computed, got.GetRecord())
		}
		wantSameUnlessWindowed(t, kind, got, want)
	}
}

func TestAModelThatCanRollBackSpeculates(t *testing.T) {
	for kind, speculates := range map[testkit.Kind]bool{testkit.SlidingWindow: true, testkit.Convolutional: true, testkit.Hybrid: false} {
		e := checkpointModel(t, kind)
		e.Speculate = true
		c := newCluster(t, "", gateway.Config{})
		w := c.addSlow(workers.Config{Role: roles.Decode, Speculate: true}, e)
		// The model repeats four letters, but for every ninth token, so that some drafts are wrong.
		letterAt := func(position int) int32 { return 'a' + int32(position%4) + 4*int32(position%9/8) }
		w.set(hooks{logits: func(span engine.Span, logits []float32) {
			for row := range span.Drafts + 1 {
				logits[row*testkit.VocabularySize+int(letterAt(span.Start+len(span.Tokens)-span.Drafts+row))] += 1000
			}
		}})
		got := c.generate(greedy(seeded(100), 120))
		record := got.GetRecord()
		drafted, accepted := int(record.GetDraftedTokens()), int(record.GetAcceptedTokens())
		// Nothing was computed twice, as it would be after a rollback that lost the checkpoint.
		if speculates != (accepted > 0 && accepted < drafted) || w.counts().computed != 100+119+drafted-accepted {
			t.Errorf("%s: %d tokens were computed for %v", kind, w.counts().computed, record)
		}
		for i, token := range tokensOf(got) {
			if token != letterAt(100+i) {
				t.Fatalf("%s: token %d is %c", kind, i, token)
			}
		}
	}
}

func TestChoicesShareAPulledPromptInAFullStore(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.Dense, testkit.Hybrid} {
		e := checkpointModel(t, kind)
		e.Slots = 1
		c := newCaching(t, gateway.Config{Split: route.Never})
		prefill := c.add(workers.Config{Role: roles.Prefill}, e)
		decode := c.add(workers.Config{Role: roles.Decode, Cache: workers.Cache{Bytes: 2 << 20}}, e)
		for i := range 10 {
			c.generate(greedy(testkit.Prompt(100+i, 1000), 2))
		}
		split := newCaching(t, gateway.Config{Split: route.Always, NATS: c.nats, Workers: 2})
		testkit.Receive(t, "the second gateway", split.gateway.Ready())
		request := greedy(testkit.Prompt(1, 1000), 100)
		request.Parameters.N = new(int32(4))
		before := decode.counts().computed
		split.generate(request)
		split.awaitIdle(prefill, decode)
		if computed := decode.counts().computed - before; computed > 4*100 {
			t.Errorf("%v: the decode worker computed %d tokens for four answers of 100", kind, computed)
		}
	}
}
