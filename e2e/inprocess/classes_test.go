package inprocess

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/sim"
)

func inClass(tier string, request *batonv1.GenerateRequest) *batonv1.GenerateRequest {
	request.ServiceTier = tier
	return request
}

// recordCalls returns the lengths of each later call's spans.
func (s *spy) recordCalls() <-chan []int {
	calls := make(chan []int, 4096)
	s.set(hooks{compute: func(_ context.Context, spans []engine.Span) error {
		var lengths []int
		for _, span := range spans {
			lengths = append(lengths, len(span.Tokens))
		}
		select {
		case calls <- lengths:
		default:
		}
		return nil
	}})
	return calls
}

func TestShortPromptsShareTheNextChunkOfALongOne(t *testing.T) {
	// In the smaller KV space, the long prompt has to be preempted, and waits in the store.
	for _, space := range []int{1 << 18, 130_000} {
		c := newCluster(t, "", gateway.Config{Split: route.Always})
		prefill := c.addSim(workers.Config{Role: roles.Prefill}, sim.Config{Batch: 1024, Context: space})
		c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
		held := prefill.holdAt(1024)
		long := c.begin(greedy(seeded(130_000), 1))
		held.await(t)
		short := []*call{c.begin(greedy(seeded(33), 1)), c.begin(greedy(testkit.Prompt(1, 33), 1))}
		c.awaitLoad(prefill, "has all three", holding(3))
		calls := prefill.recordCalls()
		held.open()
		if next, then := testkit.Receive(
			t,
			"a chunk",
			calls,
		), testkit.Receive(
			t,
			"a chunk",
			calls,
		); !slices.Equal(next, []int{32, 32}) ||
			then[0] != 1024 {
			t.Errorf("the next chunks are %d and %d", next, then)
		}
		held = prefill.holdAt(0)
		held.await(t)
		if counts := prefill.counts(); counts.computed-64 != counts.resident {
			t.Errorf("the long prompt lost work: %+v", counts)
		}
		wantSplit(t, short[0].result())
		wantSplit(t, short[1].result())
		long.leave()
		held.open()
	}
}

func TestLocalChunksFollowTheTightestObjective(t *testing.T) {
	chunk := func(tier string) int {
		c := newCluster(t, "", gateway.Config{Objectives: policy.Objectives{policy.Realtime: {TTFT: time.Second, ITL: time.Microsecond}}})
		w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Batch: 8192})
		held := w.holdAt(12)
		chat := c.begin(inClass(tier, greedy(seeded(10), 10_000)))
		held.await(t)
		long := c.begin(greedy(seeded(20_000), 1))
		defer long.leave()
		defer chat.leave()
		c.awaitLoad(w, "has both requests", holding(2))
		calls := w.recordCalls()
		held.open()
		for {
			if call := testkit.Receive(t, "a chunk", calls); call[0] > 1 {
				return call[0]
			}
		}
	}
	if realtime, batch := chunk("realtime"), chunk("batch"); realtime > 2048 || batch != 8192 {
		t.Errorf("beside a realtime stream a chunk has %d tokens, and beside a batch stream %d", realtime, batch)
	}
}

func TestBatchWorkIsPreemptedIntoTheStore(t *testing.T) {
	want := coldAnswers(t).generate(greedy(seeded(1000), 30))
	for name, store := range map[string]int64{"with room": 1 << 20, "without": 1} {
		c := newCluster(t, "", gateway.Config{})
		w := c.addSim(workers.Config{Role: roles.Decode, Cache: workers.Cache{Bytes: store}}, sim.Config{Slots: 1})
		held := w.holdAt(1010)
		batch := c.begin(inClass("flex", greedy(seeded(1000), 30)))
		held.await(t)
		urgent := c.begin(greedy(seeded(10), 1))
		c.awaitLoad(w, "has both requests", holding(2))
		calls := w.recordCalls()
		held.open()
		urgent.result()
		wantSameAnswer(t, batch.result(), want)
		recomputed := w.counts().computed - 1029 - 10
		if first := <-calls; first[0] != 10 || batch.reply.GetRecord().GetPreemptions() != 1 || (recomputed == 0) != (store > 1) ||
			batch.reply.GetUsage().GetCachedTokens() != 0 {
			t.Errorf(
				"%s: the next call had %d tokens, %d were computed again, and the record is %v",
				name,
				first,
				recomputed,
				batch.reply.GetRecord(),
			)
		}
		c.awaitIdle(w)
	}
}

func TestAPreemptedHandOffIsWithdrawnAndAskedForAgain(t *testing.T) {
	want := coldAnswers(t).generate(greedy(seeded(5000), 3))
	c := newCaching(t, gateway.Config{Split: route.Always})
	prefill := c.addSim(workers.Config{Role: roles.Prefill}, sim.Config{Batch: 256})
	decode := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 1})
	held := prefill.holdAt(1024)
	batch := c.begin(inClass("batch", greedy(seeded(5000), 3)))
	job := held.await(t)
	c.generate(greedy(seeded(1), 1))
	testkit.Receive(t, "the first job to be withdrawn", job.Done())
	held.open()
	wantSameAnswer(t, batch.result(), want)
	if r := batch.reply.GetRecord(); r.GetRoute() != "split" || r.GetPreemptions() != 1 || decode.counts().computed != 4 ||
		batch.reply.GetUsage().GetCachedTokens() != 0 {
		t.Errorf("decode did %+v, the usage is %v, and the record %v", decode.counts(), batch.reply.GetUsage(), r)
	}
	c.awaitIdle(prefill, decode)
}

// The test plays the gateway, so that the preemption comes before the lease does.
func TestALeaseThatCameTooLateIsReleased(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	w := c.presenceOf(c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 1}))
	conn := testkit.Must(grpc.NewClient(w.GetAddress(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer func() { _ = conn.Close() }()
	stream := testkit.Must(batonv1.NewDecodeServiceClient(conn).Decode(t.Context()))
	_ = stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: &batonv1.DecodeStart{
		Incarnation: w.GetIncarnation(), Prompt: seeded(100), AwaitKv: true, Parameters: greedy(nil, 1).GetParameters(),
		Urgency: &batonv1.Urgency{Class: batonv1.Class_CLASS_BATCH, TtftLeft: durationpb.New(time.Hour)},
	}}})
	// After four tries the worker computes the prompt itself.
	for range 4 {
		reserved := testkit.Must(stream.Recv())
		c.generate(greedy(seeded(1), 1))
		_ = stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Source{Source: &batonv1.KVSource{}}})
		if next := testkit.Must(stream.Recv()); reserved.GetReserved() == nil || next.GetReleased() == nil {
			t.Fatalf("the worker sent %v and %v", reserved, next)
		}
	}
	testkit.WantText(t, testkit.Must(stream.Recv()).GetToken().GetReport().GetFallback(), "during 4 hand-offs")
}

func TestOverdueBatchWorkLeavesSlotsToOtherClasses(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Objectives: policy.Objectives{policy.Batch: {TTFT: time.Nanosecond}}})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 2})
	for i := range 6 {
		defer c.begin(inClass("batch", greedy(testkit.Prompt(i, 20), 100_000))).leave()
	}
	c.awaitLoad(w, "has the backlog", holding(6))
	c.generate(greedy(seeded(10), 100))
}

func TestAFullQueueRefusesTheLowestClassFirst(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 1, Speed: 1000})
	held := w.holdAt(0)
	calls := []*call{c.begin(greedy(seeded(2), 1))}
	held.await(t)
	batch := c.begin(inClass("batch", greedy(seeded(2), 1)))
	for range 255 {
		calls = append(calls, c.begin(greedy(seeded(2), 1)))
	}
	c.awaitLoad(w, "is full", holding(257))
	testkit.WantError(t, c.begin(inClass("batch", greedy(seeded(2), 1))).failure(), "ResourceExhausted", "retry later")
	calls = append(calls, c.begin(greedy(seeded(2), 1)))
	testkit.WantError(t, batch.failure(), "ResourceExhausted", "more urgent")
	held.open()
	for _, one := range calls {
		one.result()
	}
}

func TestAClassComesFromTheRequestWithinItsKey(t *testing.T) {
	c := newCluster(
		t,
		"",
		gateway.Config{Keys: []gateway.Key{{Secret: "any"}, {Secret: "low", Class: policy.Batch}, {Secret: "high", Class: policy.Realtime}}},
	)
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	for _, ask := range [][]string{
		{"any", "auto", `"class":"interactive"`, `"service_tier":"default"`, `"simulated":true`, `"predicted_ttft_ms":`, `"reason":"local: `},
		{"any", "priority", `"class":"realtime"`, `"service_tier":"priority"`},
		{"any", "flex", `"class":"batch"`, `"service_tier":"flex"`},
		{"any", "gold", `"class":"interactive"`, `"warnings":["service_tier \"gold\" is not`},
		{"low", "default", `"class":"batch"`},
		{"low", "realtime", `"class":"batch"`, "allows no class above batch"},
		{"high", "", `"class":"realtime"`},
		{"high", "batch", `"class":"batch"`},
	} {
		testkit.WantText(
			t,
			c.send(http.MethodPost, "/v1/completions", `{"prompt": "a", "max_tokens": 1, "service_tier": "`+ask[1]+`"}`, ask[0]).body,
			ask[2:]...)
	}
	testkit.WantText(
		t,
		c.send(
			http.MethodPost,
			"/baton/v1/chat",
			`{"messages": [{"role": "user"}], "parameters": {"max_tokens": 1}, "service_tier": "batch"}`,
			"any",
		).body,
		`"batch"`,
	)
}

func TestAnObjectiveRefusesOnlyWhereAsked(t *testing.T) {
	endpoint := coldAnswers(t)
	for _, c := range []struct {
		onMiss    policy.OnMiss
		reachable bool
		status    int
		want      string
	}{
		{policy.Serve, true, http.StatusOK, `"route":"local"`},
		{policy.Refuse, true, http.StatusTooManyRequests, `"code":"objective_missed"`},
		{policy.Fallback, true, http.StatusOK, `"route":"remote"`},
		{policy.Fallback, false, http.StatusOK, `"route":"local"`},
	} {
		fallback := gateway.Fallback{For: gateway.EveryModel, Model: "absent"}
		if c.reachable {
			fallback = endpoint.asEndpoint()
		}
		cluster := newCluster(t, "", gateway.Config{
			Fallbacks: []gateway.Fallback{fallback},
			Objectives: policy.Objectives{
				policy.Realtime:    {TTFT: time.Microsecond, OnMiss: c.onMiss},
				policy.Interactive: {TTFT: time.Hour, OnMiss: c.onMiss},
			},
		})
		cluster.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
		late := cluster.post("/v1/completions", `{"prompt": "abc", "max_tokens": 1, "service_tier": "realtime"}`)
		if late.status != c.status || !strings.Contains(late.body, c.want) {
			t.Errorf("%+v gave %d %s", c, late.status, late.body)
		}
		testkit.WantText(t, cluster.post("/v1/completions", `{"prompt": "abc", "max_tokens": 1}`).body, `"route":"local"`, `"fallbacks":[]`)
	}
}

func (c *cluster) asEndpoint() gateway.Fallback {
	return gateway.Fallback{For: gateway.EveryModel, URL: testkit.Must(url.Parse(c.url + "/v1"))}
}

func TestPrefillSpillsOntoAnIdleDecodeWorkerAndTheAdviceRises(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	prefill := c.addSim(workers.Config{Role: roles.Prefill, CalibrationTime: time.Second}, sim.Config{})
	c.addSim(workers.Config{Role: roles.Decode, CalibrationTime: time.Second}, sim.Config{Context: 1 << 21})
	// Another gateway makes a backlog of about ten seconds.
	other := newCluster(
		t,
		"",
		gateway.Config{
			NATS:       c.nats,
			Split:      route.Always,
			Workers:    2,
			Objectives: policy.Objectives{policy.Interactive: {TTFT: time.Microsecond}},
		},
	)
	testkit.Receive(t, "the gateway to be ready", other.gateway.Ready())
	held := prefill.holdAt(0)
	defer held.open()
	for i := range 100 {
		defer other.begin(greedy(testkit.Prompt(i, 4000), 1)).leave()
	}
	c.awaitLoad(prefill, "has the backlog", holding(100))
	if r := c.generate(greedy(seeded(4000), 1)).
		GetRecord(); r.GetRoute() != "local" || !strings.Contains(r.GetReason(), "through prefill") ||
		len(r.GetFallbacks()) > 0 {
		t.Errorf("the record is %v", r)
	}
	for i := range 20 {
		defer other.begin(greedy(testkit.Prompt(100+i, 70_000), 1)).leave()
	}
	testkit.Eventually(t, "more prefill workers are advised", func() bool {
		return testkit.Must(c.GetStatus(t.Context(), &batonv1.GetStatusRequest{})).GetReplicas()[0].GetDesired() > 1
	})
	testkit.WantText(
		t,
		c.get("/metrics").body,
		`baton_desired_replicas{model="tiny",role="decode"} 1`,
		`baton_ready_replicas{model="tiny",role="prefill"} 1`,
	)
}

func TestHowLongAPromptHoldsUpAStream(t *testing.T) {
	const prompt = 4097
	// The most prompt tokens that are computed between two of the stream's steps.
	stall := func(split route.Split, chunk int) (most int) {
		c := newCluster(t, "", gateway.Config{Split: split})
		c.addSim(workers.Config{Role: roles.Prefill}, sim.Config{})
		w := c.addSim(workers.Config{Role: roles.Decode, Chunk: chunk}, sim.Config{Batch: 1024})
		held := w.holdAt(12)
		chat := c.begin(greedy(seeded(10), 40))
		held.await(t)
		long := c.begin(greedy(testkit.Prompt(1, prompt), 1))
		c.awaitLoad(w, "has both requests", holding(2))
		calls := w.recordCalls()
		held.open()
		long.result()
		chat.result()
		for steps, since := 0, 0; steps < 20; {
			if call := testkit.Receive(t, "a call", calls); call[0] > 1 {
				since += call[0]
			} else {
				most = max(most, since)
				since = 0
				steps++
			}
		}
		return most
	}
	got := []int{stall(route.Always, 0), stall(route.Never, 64), stall(route.Never, 256), stall(route.Never, sched.Unchunked)}
	if !slices.Equal(got, []int{0, 64, 256, prompt}) {
		t.Errorf("split, in chunks of 64 and 256, and unchunked: %d", got)
	}
}
