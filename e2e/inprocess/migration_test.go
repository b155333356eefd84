package inprocess

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/llamacpp"
	"github.com/baton/baton/workers/engine/sim"
)

// linked is a worker that others reach through a link, which a test can cut, freeze and read.
type linked struct {
	*worker
	link *testkit.Link
}

func (c *cluster) addLinked(config workers.Config) linked {
	config.Listener = listen(c.t)
	link := testkit.NewLink(c.t, config.Listener.Addr().String())
	config.Advertise = link.Address
	return linked{c.addSim(config, sim.Config{Speed: 20, Batch: 128}), link}
}

func (c *cluster) addDecoders(count int, config workers.Config) (all []linked) {
	for i := range count {
		config.Role = roles.Decode
		config.ID = fmt.Sprint("decode-", i)
		all = append(all, c.addLinked(config))
	}
	return all
}

// awaitLeaving waits until the worker has asked a stream to move. The gateway handles that message before any later token of the stream.
func (w linked) awaitLeaving(t *testing.T) {
	t.Helper()
	leaving := testkit.Must(proto.Marshal(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Leaving{Leaving: new(batonv1.Leaving)}}))
	// gRPC puts a flag byte and a four-byte length before each message.
	onTheWire := string(append([]byte{0, 0, 0, 0, byte(len(leaving))}, leaving...))
	testkit.Eventually(t, w.id+" has asked its stream to move", func() bool { return strings.Contains(w.link.Seen(), onTheWire) })
}

// outlastAFrozenWorker returns after as long as a gateway waits for a worker whose link is frozen.
func outlastAFrozenWorker(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	strikeAtSteps(c.addDecoders(1, workers.Config{}), harms["a frozen link"], 1)
	testkit.WantError(t, c.begin(greedy(seeded(5), 5)).failure(), "decode on decode-0 failed")
}

// undisturbed returns the reply that a request gets when nothing fails.
func undisturbed(t *testing.T, request *batonv1.GenerateRequest) *batonv1.Completion {
	c := newCluster(t, "", gateway.Config{})
	c.addLinked(workers.Config{Role: roles.Decode})
	return c.generate(request)
}

// harm makes a worker fail during an engine call. An error takes the place of that call's result.
type harm func(context.Context, linked) error

var harms = map[string]harm{
	"an engine error": func(context.Context, linked) error { return errors.New("out of order") },
	"a cut link": func(_ context.Context, w linked) error {
		w.link.Set(testkit.Cut)
		return nil
	},
	"a frozen link": func(_ context.Context, w linked) error {
		w.link.Set(testkit.Frozen)
		return nil
	},
	"a crash": func(ctx context.Context, w linked) error {
		w.link.Set(testkit.Cut)
		w.cancel()
		<-ctx.Done()
		return ctx.Err()
	},
}

// strikeAtSteps harms whichever worker makes each of the given decode steps, which are counted over all the workers.
func strikeAtSteps(all []linked, strike harm, steps ...int64) {
	atSteps(all, func(ctx context.Context, w linked, _ engine.Span) error { return strike(ctx, w) }, steps...)
}

func atSteps(all []linked, hook func(context.Context, linked, engine.Span) error, steps ...int64) {
	var made atomic.Int64
	for _, w := range all {
		w.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
			if !spans[0].Logits {
				return nil
			}
			step := made.Add(1)
			if slices.Contains(steps, step) {
				return hook(ctx, w, spans[0])
			}
			return nil
		}})
	}
}

func wantMigrations(t *testing.T, got *batonv1.Completion, count int32, reasons ...string) {
	t.Helper()
	testkit.WantText(t, strings.Join(got.GetRecord().GetFallbacks(), "\n"), reasons...)
	if got.GetRecord().GetMigrations() != count {
		t.Errorf("want %d migrations in %v", count, got.GetRecord())
	}
}

func TestAStreamOutlivesItsWorker(t *testing.T) {
	request := greedy(seeded(300), 200)
	want := undisturbed(t, request)
	for name, strike := range harms {
		for _, split := range []route.Split{route.Always, route.Never} {
			t.Run(fmt.Sprint(name, " ", split), func(t *testing.T) {
				t.Parallel()
				c := newCaching(t, gateway.Config{Split: split})
				prefill := c.addLinked(workers.Config{Role: roles.Prefill})
				all := c.addDecoders(3, workers.Config{})
				strikeAtSteps(all, strike, 80)
				got := c.generate(request)
				wantSameAnswer(t, got, want)
				wantMigrations(t, got, 1, "decode on decode-")
				// The prefill worker still has the prompt's blocks, and its job covers the output too.
				computed := prefill.counts().computed
				if split == route.Always && (computed > 299+64+80 || got.GetRecord().GetPromptTokensOnDecode() != 1) {
					t.Errorf("prefill computed %d tokens, and the record is %v", computed, got.GetRecord())
				}
				c.awaitMetrics(`baton_fallbacks_total{kind="migration",model="tiny"} 1`)
			})
		}
	}
}

func TestAMigrationAtAnyTokenChangesNothing(t *testing.T) {
	const schema = `{"type": "object", "required": ["é", "b"], "additionalProperties": false,
		"properties": {"é": {"type": "string", "minLength": 4, "maxLength": 9}, "b": {"enum": ["ñandú", "été"]}}}`
	c := newCaching(t, gateway.Config{})
	all := c.addDecoders(2, workers.Config{})
	for name, request := range map[string]*batonv1.ChatRequest{
		"penalties": {Parameters: &batonv1.Parameters{
			FrequencyPenalty: new(0.7), PresencePenalty: new(0.5), RepetitionPenalty: new(1.3), IgnoreEos: true, Logprobs: true,
		}},
		"stops":  {Parameters: &batonv1.Parameters{N: new(int32(4)), Stop: []string{"e ", " a", "  "}, MinTokens: 6, IgnoreEos: true}},
		"an end": {Parameters: &batonv1.Parameters{N: new(int32(2)), MinTokens: 9, LogitBias: map[int32]float64{testkit.EndToken: 100}}},
		"a schema": {Parameters: &batonv1.Parameters{
			N: new(int32(2)), ResponseFormat: &batonv1.ResponseFormat{Type: "json_schema", Schema: schema},
		}},
		"a call": {Parameters: &batonv1.Parameters{MaxTokens: new(int32(120))}, Tools: []*batonv1.Tool{{Name: "f", Parameters: schema}},
			ToolChoice: "required"},
	} {
		request.Messages = []*batonv1.ChatMessage{{Role: "user", Content: strings.Repeat(name, 9)}}
		request.Parameters.Seed = new(int64(7))
		if request.Parameters.MaxTokens == nil {
			request.Parameters.MaxTokens = new(int32(40))
		}
		answer := func(steps ...int64) *batonv1.Completion {
			strikeAtSteps(all, harms["an engine error"], steps...)
			got := testkit.Must(c.Chat(t.Context(), request))
			c.awaitIdle(all[0].worker, all[1].worker)
			for _, choice := range got.GetChoices() {
				for _, call := range choice.GetToolCalls() {
					call.Id = ""
				}
			}
			return &batonv1.Completion{Choices: got.GetChoices(), Usage: &batonv1.Usage{CompletionTokens: got.GetUsage().GetCompletionTokens()}}
		}
		want := answer()
		for step := range int64(len(tokensOf(want))) {
			if got := answer(step + 1); !proto.Equal(got, want) {
				t.Fatalf("%s, broken at step %d:\ngot  %v\nwant %v", name, step+1, got, want)
			}
		}
	}
}

func TestARealEngineResumesEveryKindOfModel(t *testing.T) {
	// The schema leaves one text, so that any lost or repeated token would show.
	const text = `"The quick brown fox jumps over the lazy dog, and does so only once."`
	request := &batonv1.GenerateRequest{PromptTokenIds: seeded(150), Parameters: &batonv1.Parameters{
		N: new(int32(2)), MaxTokens: new(int32(200)), ResponseFormat: &batonv1.ResponseFormat{
			Type: "json_schema", Schema: `{"const": ` + text + `}`,
		},
	}}
	for _, kind := range testkit.Kinds() {
		c := newCluster(t, testkit.Tiny{Kind: kind}.Write(t), gateway.Config{})
		all := []linked{{worker: c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{})},
			{worker: c.add(workers.Config{Role: roles.Decode, ID: "other"}, llamacpp.Config{})}}
		strikeAtSteps(all, harms["an engine error"], 30)
		got := c.generate(request)
		wantMigrations(t, got, 1, "out of order")
		for _, choice := range got.GetChoices() {
			if strings.TrimSpace(choice.GetText()) != text {
				t.Errorf("%v wrote %s", kind, choice.GetText())
			}
		}
	}
}

func TestARequestThatEndsWorkersEndsOnlySoMany(t *testing.T) {
	for name, c := range map[string]struct {
		migrations, lost int
		steps            []int64
	}{
		"at once":          {3, 2, []int64{1, 2, 3, 4, 5}},
		"at one token":     {3, 2, []int64{100, 101, 102, 103, 104}},
		"again and again":  {3, 4, []int64{100, 200, 300, 400, 500}},
		"without resuming": {-1, 1, []int64{100, 200}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fleet := newCluster(t, "", gateway.Config{Migrations: c.migrations})
			all := fleet.addDecoders(5, workers.Config{})
			var lost atomic.Int32
			atSteps(all, func(ctx context.Context, w linked, step engine.Span) error {
				lost.Add(1)
				// A crash loses the tokens in flight, and the gateway judges by the tokens that it has.
				const promptTokens = 2
				length := step.Start + len(step.Tokens)
				if gaps := length - promptTokens - 1; gaps > 0 {
					fleet.awaitMetrics(fmt.Sprint(`baton_itl_seconds_count{class="interactive",model="tiny",route="local"} `, gaps))
				}
				// The gateway excuses a worker that dies sooner than its recomputation was predicted to take. Waiting out that
				// prediction is safe on any machine, because a longer wait gives the same result.
				time.Sleep(cost.Duration(cost.LongestCall(fleet.presenceOf(w.worker), length)))
				return harms["a crash"](ctx, w)
			}, c.steps...)
			reply := fleet.post("/v1/completions", `{"prompt": [1, 2], "max_tokens": 900, "ignore_eos": true}`)
			if int(lost.Load()) != c.lost || reply.status == http.StatusOK || (reply.header.Get("X-Should-Retry") == "false") != (c.migrations > 0) {
				t.Errorf("%d workers were lost, and the reply is %d %s", lost.Load(), reply.status, reply.body)
			}
			strikeAtSteps(all, nil)
			fleet.generate(greedy(seeded(5), 5))
		})
	}
}

func TestTheOnlyWorkerIsTriedAgainOrAwaited(t *testing.T) {
	request := greedy(seeded(100), 900)
	want := undisturbed(t, request)
	c := newCluster(t, "", gateway.Config{Migrations: 1, ColdStartLimit: testkit.Patience})
	all := c.addDecoders(1, workers.Config{})
	strikeAtSteps(all, func(_ context.Context, w linked) error {
		w.link.Set(testkit.Cut)
		w.link.Set(testkit.Sound)
		return nil
	}, 100, 300, 500, 700)
	wantSameAnswer(t, c.generate(request), want)

	c.gateway.Expect("tiny", true)
	strikeAtSteps(all, harms["a crash"], 100)
	started := c.begin(request)
	testkit.Eventually(t, "the worker has left", func() bool { return c.presenceOf(all[0].worker) == nil })
	next := c.addLinked(workers.Config{Role: roles.Decode, ID: "next"})
	wantSameAnswer(t, started.result(), want)

	strikeAtSteps([]linked{next}, harms["a crash"], 100)
	testkit.WantError(t, c.begin(request).failure(), "decode on next failed")
}

func TestALongEngineCallIsNoFailure(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "", gateway.Config{})
	held := c.addLinked(workers.Config{Role: roles.Decode, HangLimit: testkit.Patience}).holdAt(110)
	started := c.begin(greedy(seeded(100), 50))
	held.await(t)
	c.addDecoders(1, workers.Config{})
	outlastAFrozenWorker(t)
	held.open()
	wantMigrations(t, started.result(), 0)
}

func TestAHungEngineEndsItsWorker(t *testing.T) {
	t.Parallel()
	request := greedy(seeded(100), 50)
	want := undisturbed(t, request)
	c := newCluster(t, "", gateway.Config{ColdStartLimit: testkit.Patience})
	hung := make(chan error, 1)
	// Only the worker that hangs has a short limit, so a slow machine cannot end the other.
	w := c.addLinked(workers.Config{Role: roles.Decode, HangLimit: 6 * time.Second, Hung: func(err error) { hung <- err }})
	w.mayFail.Store(true)
	hanging := make(chan struct{})
	strikeAtSteps([]linked{w}, func(ctx context.Context, _ linked) error {
		close(hanging)
		<-ctx.Done()
		return ctx.Err()
	}, 10)
	// If the hang ends before the second worker has joined, the request waits for that worker.
	c.gateway.Expect("tiny", true)
	started := c.begin(request)
	testkit.Receive(t, "the hanging call", hanging)
	c.addDecoders(1, workers.Config{})
	wantSameAnswer(t, started.result(), want)
	wantMigrations(t, started.result(), 1)
	testkit.WantError(t, testkit.Receive(t, "the hang", hung), "hung for 6s")
}

func TestADrainingWorkerHandsItsStreamsOnOrFinishesThem(t *testing.T) {
	request := greedy(seeded(1000), 2000)
	want := undisturbed(t, request)
	c := newCluster(t, "", gateway.Config{})
	old := c.addLinked(workers.Config{Role: roles.Decode, ID: "old", DrainLimit: testkit.Patience})
	onOld := old.holdAt(1020)
	started := c.begin(request)
	onOld.await(t)
	next := c.addLinked(workers.Config{Role: roles.Decode, ID: "next", DrainLimit: testkit.Patience})
	onNext := next.holdAt(1040)
	old.cancel()
	old.awaitLeaving(t)
	onOld.open()
	onNext.await(t)
	if seen := next.counts(); seen.imported < 960 {
		t.Errorf("the blocks were not fetched: %+v", seen)
	}
	old.stop()

	next.cancel()
	next.awaitLeaving(t)
	testkit.Eventually(t, "the gateway knows of the drain", func() bool { return c.presenceOf(next.worker).GetDraining() != "" })
	testkit.WantError(t, c.begin(request).failure(), "no decode worker")
	onNext.open()
	wantSameAnswer(t, started.result(), want)
	wantMigrations(t, started.result(), 1, "decode on old failed: it is draining")
}

func TestAStreamLeavesADrainingWorkerOnlyForABetterPlace(t *testing.T) {
	request := greedy(seeded(300), 400)
	want := undisturbed(t, request)
	// Each case adds a second decode worker that is no place to move to, before or after the stream has started on the first.
	for name, other := range map[string]struct{ before, after func(*cluster) }{
		"frozen":  {after: func(c *cluster) { c.addLinked(workers.Config{Role: roles.Decode}).link.Set(testkit.Frozen) }},
		"smaller": {after: func(c *cluster) { c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Context: 512}) }},
		"full": {before: func(c *cluster) {
			held := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 1}).holdAt(0)
			c.begin(greedy(seeded(5), 10_000))
			held.await(c.t)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t, "", gateway.Config{})
			if other.before != nil {
				other.before(c)
			}
			old := c.addLinked(workers.Config{Role: roles.Decode, ID: "old", DrainLimit: testkit.Patience})
			held := old.holdAt(310)
			started := c.begin(request)
			held.await(t)
			if other.after != nil {
				other.after(c)
			}
			old.cancel()
			old.awaitLeaving(t)
			held.open()
			wantSameAnswer(t, started.result(), want)
			wantMigrations(t, started.result(), 0)
		})
	}
}

func TestADrainWaitsForASlowReader(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "", gateway.Config{})
	w := c.addDecoders(1, workers.Config{DrainLimit: testkit.Patience})[0]
	stream := testkit.Must(c.narrowClient().GenerateStream(t.Context(), bulky(greedy(seeded(10), 1000), 8)))
	testkit.Eventually(t, "the stream has given up its slots", func() bool { return w.counts().calls > 0 && w.counts().resident == 0 })
	w.cancel()
	// That is also longer than a worker with no streams left takes to exit.
	outlastAFrozenWorker(t)
	for {
		event, err := stream.Recv()
		check(t, err)
		if event.GetFinish().GetLast() {
			return
		}
	}
}

func TestADrainingGatewayFinishesItsStreams(t *testing.T) {
	c := newCluster(t, "", gateway.Config{DrainLimit: testkit.Patience, Split: route.Always})
	prefill := c.addLinked(workers.Config{Role: roles.Prefill, DrainLimit: testkit.Patience})
	decode := c.addLinked(workers.Config{Role: roles.Decode})
	held := prefill.holdAt(128)
	started := c.begin(greedy(seeded(300), 20))
	held.await(t)
	var stopping sync.WaitGroup
	defer stopping.Wait()
	stopping.Go(c.stop)
	stopping.Go(prefill.stop)
	testkit.Eventually(t, "both drain", func() bool {
		return c.get("/readyz").status == http.StatusServiceUnavailable && c.presenceOf(prefill.worker).GetDraining() != ""
	})
	testkit.WantError(t, c.begin(greedy(seeded(5), 1)).failure(), "shutting down")
	held.open()
	wantSplit(t, started.result())
	if decode.counts().imported != 299 {
		t.Errorf("decode has had %+v", decode.counts())
	}
}

func TestAStreamStaysWithItsWeightsWhileItCan(t *testing.T) {
	c := newCluster(t, testkit.Tiny{}.Write(t), gateway.Config{})
	add := func(id string, model testkit.Tiny) linked {
		return linked{worker: c.add(workers.Config{Role: roles.Decode, ID: id}, llamacpp.Config{Model: model.Write(t)})}
	}
	first := add("first", testkit.Tiny{})
	held := first.holdAt(110)
	started := c.begin(greedy(seeded(100), 100))
	held.await(t)
	foreign := add("a-foreign", testkit.Tiny{Splitter: "qwen2"})
	newer := add("newer", testkit.Tiny{Seed: 1})
	same := add("same", testkit.Tiny{})
	first.set(failAt(0))
	later := same.holdAt(150)
	held.open()
	later.await(t)
	first.stop()
	same.set(failAt(0))
	later.open()
	got := started.result()
	wantMigrations(t, got, 2, "decode on first failed", "decode on same failed")
	r := got.GetRecord()
	if r.GetDecodeWorker() != newer.id || len(r.GetWarnings()) != 1 || foreign.counts().calls > 0 || len(tokensOf(got)) != 100 {
		t.Errorf("the record is %v", r)
	}
}
