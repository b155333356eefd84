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

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"google.golang.org/protobuf/proto"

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

// linked is a worker that others reach through a link.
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
		config.Role, config.ID = roles.Decode, fmt.Sprint("decode-", i)
		all = append(all, c.addLinked(config))
	}
	return all
}

func undisturbed(t *testing.T, request *batonv1.GenerateRequest) *batonv1.Completion {
	c := newCluster(t, "", gateway.Config{})
	c.addLinked(workers.Config{Role: roles.Decode})
	return c.generate(request)
}

// harm has a worker fail during an engine call, whose result the error replaces.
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

// strikeAtSteps harms whichever worker makes each of those steps, counted over all of them.
func strikeAtSteps(all []linked, strike harm, steps ...int64) {
	var made atomic.Int64
	for _, w := range all {
		w.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
			if spans[0].Logits && slices.Contains(steps, made.Add(1)) {
				return strike(ctx, w)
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
				c := newCluster(t, "", gateway.Config{Split: split})
				prefill, all := c.addLinked(workers.Config{Role: roles.Prefill}), c.addDecoders(3, workers.Config{})
				strikeAtSteps(all, strike, 80)
				got := c.generate(request)
				wantSameAnswer(t, got, want)
				wantMigrations(t, got, 1, "decode on decode-")
				// The prefill worker still has the prompt's blocks, and its job covers the output too.
				if computed := prefill.counts().computed; split == route.Always && (computed > 299+64+80 || got.GetRecord().GetPromptTokensOnDecode() != 1) {
					t.Errorf("prefill computed %d tokens, and the record is %v", computed, got.GetRecord())
				}
				c.awaitMetrics(`baton_fallbacks_total{kind="migration",model="tiny"} 1`)
			})
		}
	}
}

func TestAMigrationAtAnyTokenChangesNothing(t *testing.T) {
	const schema = `{"type": "object", "properties": {"é": {"type": "string", "minLength": 4, "maxLength": 9}, "b": {"enum": ["ñandú", "été"]}}, "required": ["é", "b"], "additionalProperties": false}`
	c := newCaching(t, gateway.Config{})
	all := c.addDecoders(2, workers.Config{})
	for name, request := range map[string]*batonv1.ChatRequest{
		"penalties": {Parameters: &batonv1.Parameters{FrequencyPenalty: new(0.7), PresencePenalty: new(0.5), RepetitionPenalty: new(1.3), IgnoreEos: true, Logprobs: true}},
		"stops":     {Parameters: &batonv1.Parameters{N: new(int32(4)), Stop: []string{"e ", " a", "  "}, MinTokens: 6, IgnoreEos: true}},
		"an end":    {Parameters: &batonv1.Parameters{N: new(int32(2)), MinTokens: 9, LogitBias: map[int32]float64{testkit.EndToken: 100}}},
		"a schema":  {Parameters: &batonv1.Parameters{N: new(int32(2)), ResponseFormat: &batonv1.ResponseFormat{Type: "json_schema", Schema: schema}}},
		"a call":    {Parameters: &batonv1.Parameters{MaxTokens: new(int32(120))}, Tools: []*batonv1.Tool{{Name: "f", Parameters: schema}}, ToolChoice: "required"},
	} {
		request.Messages, request.Parameters.Seed = []*batonv1.ChatMessage{{Role: "user", Content: strings.Repeat(name, 9)}}, new(int64(7))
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
		N: new(int32(2)), MaxTokens: new(int32(200)), ResponseFormat: &batonv1.ResponseFormat{Type: "json_schema", Schema: `{"const": ` + text + `}`},
	}}
	for _, kind := range testkit.Kinds() {
		c := newCluster(t, testkit.Tiny{Kind: kind}.Write(t), gateway.Config{})
		all := []linked{{worker: c.add(workers.Config{Role: roles.Decode}, llamacpp.Config{})}, {worker: c.add(workers.Config{Role: roles.Decode, ID: "other"}, llamacpp.Config{})}}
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
			strikeAtSteps(all, func(ctx context.Context, w linked) error {
				lost.Add(1)
				// So that a token in flight is not taken for progress on the next worker.
				time.Sleep(100 * time.Millisecond)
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
	testkit.Eventually(t, "the worker has left", func() bool { return c.account(all[0].worker) == nil })
	next := c.addLinked(workers.Config{Role: roles.Decode, ID: "next"})
	wantSameAnswer(t, started.result(), want)

	strikeAtSteps([]linked{next}, harms["a crash"], 100)
	testkit.WantError(t, c.begin(request).failure(), "decode on next failed")
}

func TestAHungEngineEndsItsWorkerAndALongCallDoesNot(t *testing.T) {
	t.Parallel()
	request := greedy(seeded(100), 50)
	c, hung := newCluster(t, "", gateway.Config{}), make(chan error, 2)
	all := c.addDecoders(2, workers.Config{HangLimit: 6 * time.Second, Hung: func(err error) { hung <- err }})
	want := c.generate(request)
	strikeAtSteps(all, func(context.Context, linked) error {
		// Longer than a frozen worker is waited for.
		time.Sleep(4 * time.Second)
		return nil
	}, 10)
	wantMigrations(t, c.generate(request), 0)

	strikeAtSteps(all, func(ctx context.Context, w linked) error {
		w.mayFail.Store(true)
		<-ctx.Done()
		return ctx.Err()
	}, 10)
	got := c.generate(request)
	wantSameAnswer(t, got, want)
	wantMigrations(t, got, 1)
	testkit.WantError(t, testkit.Receive(t, "the hang", hung), "hung for 6s")
}

// pace makes each step slow enough for an answer to outlast what a test does meanwhile, until hurry is called.
func pace(all ...linked) (hurry func()) {
	var hurried atomic.Bool
	for _, w := range all {
		w.set(hooks{compute: func(context.Context, []engine.Span) error {
			if !hurried.Load() {
				time.Sleep(50 * time.Millisecond)
			}
			return nil
		}})
	}
	return func() { hurried.Store(true) }
}

func TestADrainingWorkerHandsItsStreamsOnOrFinishesThem(t *testing.T) {
	request := greedy(seeded(1000), 2000)
	want := undisturbed(t, request)
	c := newCluster(t, "", gateway.Config{})
	old := c.addLinked(workers.Config{Role: roles.Decode, ID: "old", DrainLimit: testkit.Patience})
	pace(old)
	started := c.begin(request)
	testkit.Eventually(t, "tokens flow", func() bool { return old.counts().resident > 1002 })
	next := c.addLinked(workers.Config{Role: roles.Decode, ID: "next", DrainLimit: testkit.Patience})
	hurry := pace(next)
	old.stop()
	testkit.Eventually(t, "they flow again", func() bool { return next.counts().resident > 1010 })
	if seen := next.counts(); seen.imported < 960 {
		t.Errorf("the blocks were not fetched: %+v", seen)
	}

	var stopping sync.WaitGroup
	defer stopping.Wait()
	stopping.Go(next.stop)
	testkit.Eventually(t, "it drains", func() bool { return c.account(next.worker).GetDraining() != "" })
	testkit.WantError(t, c.begin(request).failure(), "no decode worker")
	hurry()
	wantSameAnswer(t, started.result(), want)
	wantMigrations(t, started.result(), 1, "decode on old failed: it is draining")
}

func TestAStreamLeavesADrainingWorkerOnlyForABetterPlace(t *testing.T) {
	request := greedy(seeded(300), 400)
	want := undisturbed(t, request)
	for name, spoil := range map[string]func(*cluster){
		"frozen":  func(c *cluster) { c.addLinked(workers.Config{Role: roles.Decode}).link.Set(testkit.Frozen) },
		"smaller": func(c *cluster) { c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Context: 512}) },
		"full": func(c *cluster) {
			other := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 1})
			held := other.holdAt(0)
			testkit.Eventually(c.t, "its slot is taken", func() bool {
				c.begin(greedy(seeded(5), 1))
				return len(held.reached) > 0
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCluster(t, "", gateway.Config{})
			old := c.addLinked(workers.Config{Role: roles.Decode, ID: "old", DrainLimit: testkit.Patience})
			hurry := pace(old)
			started := c.begin(request)
			testkit.Eventually(t, "tokens flow", func() bool { return old.counts().resident > 302 })
			spoil(c)
			from := old.counts().resident
			old.cancel()
			testkit.Eventually(t, "it has asked its stream to move", func() bool { return old.counts().resident > from+20 })
			hurry()
			wantSameAnswer(t, started.result(), want)
			wantMigrations(t, started.result(), 0)
		})
	}
}

func TestADrainWaitsForASlowReader(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "", gateway.Config{})
	w := c.addLinked(workers.Config{Role: roles.Decode, DrainLimit: testkit.Patience})
	request := greedy(seeded(10), 1000)
	request.Parameters.N, request.Parameters.Logprobs, request.Parameters.TopLogprobs = new(int32(8)), true, 20
	conn := testkit.Must(grpc.NewClient(c.conn.Target(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithStaticStreamWindowSize(64<<10)))
	defer func() { _ = conn.Close() }()
	stream := testkit.Must(batonv1.NewInferenceServiceClient(conn).GenerateStream(t.Context(), request))
	testkit.Eventually(t, "all is generated", func() bool { return c.account(w.worker).GetCounters().GetGeneratedTokens() == 8000 })
	w.cancel()
	// Longer than a drain lingers and a silent worker is waited for.
	time.Sleep(5 * time.Second)
	for {
		event, err := stream.Recv()
		check(t, err)
		if event.GetFinish().GetLast() {
			return
		}
	}
}

func TestAStreamOutlivesTwoWorkersThatDieTogether(t *testing.T) {
	c, request := newCluster(t, "", gateway.Config{}), greedy(seeded(20_000), 50)
	var calls atomic.Int32
	for i := range 3 {
		config := workers.Config{Role: roles.Decode, ID: fmt.Sprint(i), Listener: listen(t)}
		link := testkit.NewLink(t, config.Listener.Addr().String())
		config.Advertise = link.Address
		w := linked{c.addSim(config, sim.Config{Speed: 0.5}), link}
		w.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
			if spans[0].Start == 20_020 && calls.CompareAndSwap(0, 1) || spans[0].Start == 0 && calls.CompareAndSwap(1, 2) {
				return harms["a crash"](ctx, w)
			}
			return nil
		}})
	}
	wantMigrations(t, c.generate(request), 1)
}

func TestADrainingGatewayFinishesItsStreams(t *testing.T) {
	c := newCluster(t, "", gateway.Config{DrainLimit: testkit.Patience, Split: route.Always})
	prefill, decode := c.addLinked(workers.Config{Role: roles.Prefill, DrainLimit: testkit.Patience}), c.addLinked(workers.Config{Role: roles.Decode})
	held := prefill.holdAt(128)
	started := c.begin(greedy(seeded(300), 20))
	held.await(t)
	var stopping sync.WaitGroup
	defer stopping.Wait()
	stopping.Go(c.stop)
	stopping.Go(prefill.stop)
	testkit.Eventually(t, "both drain", func() bool {
		return c.get("/readyz").status == http.StatusServiceUnavailable && c.account(prefill.worker).GetDraining() != ""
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
	foreign, newer, same := add("a-foreign", testkit.Tiny{Splitter: "qwen2"}), add("newer", testkit.Tiny{Seed: 1}), add("same", testkit.Tiny{})
	first.set(failAt(0))
	later := same.holdAt(150)
	held.open()
	later.await(t)
	first.stop()
	same.set(failAt(0))
	later.open()
	got := started.result()
	wantMigrations(t, got, 2, "decode on first failed", "decode on same failed")
	if r := got.GetRecord(); r.GetDecodeWorker() != newer.id || len(r.GetWarnings()) != 1 || foreign.counts().calls > 0 || len(tokensOf(got)) != 100 {
		t.Errorf("the record is %v", r)
	}
}
