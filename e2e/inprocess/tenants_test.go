package inprocess

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/servers"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/sim"
)

var twoTenants = []gateway.Key{{Secret: "flood", Name: "flooder"}, {Secret: "light", Name: "a <light> one"}}

func withKey(ctx context.Context, key string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
}

// endless asks for choices that outlast any test.
func endless(choices int32) *batonv1.GenerateRequest {
	request := greedy(seeded(10), 100_000)
	request.Parameters.N = &choices
	return request
}

// keepReading reads a stream in the background, and returns the channel that gets the stream's error.
func keepReading(stream grpc.ServerStreamingClient[batonv1.Event]) <-chan error {
	ended := make(chan error, 1)
	go func() {
		for {
			if _, err := stream.Recv(); err != nil {
				ended <- err
				return
			}
		}
	}()
	return ended
}

func (c *cluster) usageOf(name, operatorKey string) *batonv1.KeyUsage {
	report := testkit.Must(batonv1.NewOperatorServiceClient(c.conn).GetUsage(withKey(c.t.Context(), operatorKey), &batonv1.GetUsageRequest{}))
	for _, usage := range report.GetKeys() {
		if usage.GetKey() == name {
			return usage
		}
	}
	c.t.Fatalf("%s is not in %v", name, report)
	return nil
}

func TestAFloodShutsNoOtherTenantOut(t *testing.T) {
	for name, flood := range map[string]struct{ requests, choices int32 }{"many choices": {3, 128}, "many streams": {400, 1}} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, "", gateway.Config{Keys: twoTenants, Split: route.Always})
			c.addSim(workers.Config{Role: roles.Prefill}, sim.Config{})
			w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 4})
			ctx, stop := context.WithCancel(withKey(t.Context(), "flood"))
			defer stop()
			for range flood.requests {
				keepReading(testkit.Must(c.GenerateStream(ctx, endless(flood.choices))))
			}
			c.awaitLoad(w, "is full", func(load *batonv1.Load) bool {
				return load.GetRunning() == 4 && load.GetWaiting() >= sched.MaxWaiting-4
			})
			light := ask{both: hello, parameters: `"max_tokens": 3, "ignore_eos": true`, key: "light"}
			onEveryFront(t, c, light, nil, func(t *testing.T, got outcome) { got.want(t, `\d+\+3 .*`) })
			stop()
			c.awaitIdle(w)
		})
	}
}

func TestRealtimePreemptsAnInteractiveStreamAndChangesNoToken(t *testing.T) {
	want := undisturbed(t, greedy(seeded(100), 300))
	c := newCluster(t, "", gateway.Config{})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Slots: 1, Speed: 4})
	held := w.holdAt(110)
	chat := c.begin(greedy(seeded(100), 300))
	held.await(t)
	voice := c.begin(inClass("realtime", greedy(seeded(10), 1)))
	c.awaitLoad(w, "has both requests", holding(2))
	held.open()
	voice.result()
	wantSameAnswer(t, chat.result(), want)
	if chat.reply.GetRecord().GetPreemptions() != 1 {
		t.Errorf("the record is %v", chat.reply.GetRecord())
	}
}

func TestATenantGetsItsShareOfAServerToo(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Keys: twoTenants})
	s := standIn(t, servers.Config{Engine: workers.VLLM})
	w := c.attach(workers.Config{Role: roles.Decode}, workers.External{Engine: workers.VLLM, Slots: 1}, s.URL())
	s.Set(servers.Faults{HoldAt: 2})
	stream := testkit.Must(c.GenerateStream(withKey(t.Context(), "flood"), question))
	text := testkit.Must(stream.Recv()).GetDelta().GetText()
	s.Set(servers.Faults{})
	wantScript(t, testkit.Must(c.Generate(withKey(t.Context(), "light"), question)), "local")
	var finish *batonv1.Finish
	for finish == nil {
		event := testkit.Must(stream.Recv())
		text += event.GetDelta().GetText()
		finish = event.GetFinish()
	}
	if r := finish.GetRecord(); text != servers.Script || r.GetPreemptions() != 1 || r.GetMigrations() != 0 || len(r.GetFallbacks()) > 0 {
		t.Errorf("the preempted stream has %q and %v", text, r)
	}
	c.awaitIdle(w)
}

func TestAnswersAndPromptsWaitTheirTurnWithinAKeysConcurrency(t *testing.T) {
	several := greedy(seeded(70), 20)
	several.Parameters.N = new(int32(9))
	several.Parameters.Temperature = new(1.0)
	several.Parameters.Seed = new(int64(1))
	list := greedy(nil, 20)
	for i := range 9 {
		list.Prompts = append(list.Prompts, &batonv1.Prompt{TokenIds: testkit.Prompt(i, 10)})
	}
	for _, request := range []*batonv1.GenerateRequest{several, list} {
		want := undisturbed(t, request)
		c := newCluster(t, "", gateway.Config{OpenLimits: gateway.Limits{Concurrency: 2}})
		w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Speed: 20})
		got := c.generate(request)
		if fmt.Sprint(got.GetChoices()) != fmt.Sprint(want.GetChoices()) || w.counts().widestBatch != 2 {
			t.Errorf("%d ran at once, and gave\n%v\nin place of\n%v", w.counts().widestBatch, got.GetChoices(), want.GetChoices())
		}
	}
}

func TestAKeyDeepInDebtIsSlowedAndNotCutOff(t *testing.T) {
	const perMinute = 600
	c := newCluster(t, "", gateway.Config{OpenLimits: gateway.Limits{TokensPerMinute: perMinute}})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Speed: 1000})
	// The prompt alone takes the key deep into debt.
	testkit.WantText(t, strings.Join(c.generate(greedy(seeded(2000), 4)).GetRecord().GetWarnings(), ""), "was slowed")

	c = newCluster(t, "", gateway.Config{OpenLimits: gateway.Limits{TokensPerMinute: perMinute}})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{Speed: 1000})
	ended := keepReading(testkit.Must(c.GenerateStream(t.Context(), endless(128))))
	testkit.Eventually(t, "the worker has paused the request, and freed its slots", func() bool {
		return w.counts().calls > 0 && w.counts().resident == 0
	})
	delivered := c.usageOf("anonymous", "").GetGeneratedTokens()
	testkit.Eventually(t, "the stream goes on", func() bool { return c.usageOf("anonymous", "").GetGeneratedTokens() > delivered })
	if computed := w.counts().computed; computed > 5000 || len(ended) > 0 {
		t.Errorf("the worker computed %d tokens, or the stream has ended", computed)
	}
}

func TestARevokedKeysStreamsEndAndTheOthersGoOn(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Keys: twoTenants})
	w := c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	flooding := keepReading(testkit.Must(c.GenerateStream(withKey(t.Context(), "flood"), endless(1))))
	overHTTP := make(chan reply, 1)
	go func() {
		const body = `{"prompt": "a", "parameters": {"max_tokens": 99999, "ignore_eos": true}}`
		r, _ := c.try(t.Context(), http.MethodPost, "/baton/v1/generate", body, "flood")
		overHTTP <- r
	}()
	light := testkit.Must(c.GenerateStream(withKey(t.Context(), "light"), endless(1)))
	c.awaitLoad(w, "has all three", holding(3))
	if _, _, err := c.gateway.SetKeys(nil); err == nil {
		t.Error("a reload opened the gateway")
	}
	_, _, err := c.gateway.SetKeys(twoTenants[1:])
	check(t, err)
	if err := testkit.Receive(t, "the end", flooding); status.Code(err) != codes.Unauthenticated {
		t.Errorf("the stream ended with %v", err)
	}
	if r := testkit.Receive(t, "the reply", overHTTP); r.status != http.StatusUnauthorized || !strings.Contains(r.body, "revoked") {
		t.Errorf("the reply is %d %s", r.status, r.body)
	}
	c.awaitLoad(w, "has only the other key's request", holding(1))
	testkit.Must(light.Recv())
}

func TestUsageIsCountedByKeyAndShownOnlyToItsOwnerAndOperators(t *testing.T) {
	var log strings.Builder
	spans := tracetest.NewSpanRecorder()
	c := newCluster(t, "", gateway.Config{
		Keys: []gateway.Key{
			{Secret: "sk-search", Name: `search "team"`, Limits: gateway.Limits{RequestsPerMinute: 2}},
			{Secret: "sk-other"}, {Secret: "sk-operator", Operator: true},
		},
		Split: route.Always, Sharing: "tenant", RequestLog: slog.New(slog.NewJSONHandler(&log, nil)),
		Tracer: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer(""),
	})
	c.addSim(workers.Config{Role: roles.Prefill}, sim.Config{})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	var cached, deviceMS float64
	for range 3 {
		got, _ := c.Generate(withKey(t.Context(), "sk-search"), greedy(seeded(1000), 5))
		cached += float64(got.GetUsage().GetCachedTokens())
		deviceMS += got.GetRecord().GetDeviceMs()
	}
	u := c.usageOf(`search "team"`, "sk-operator")
	if u.GetRequests() != 2 || u.GetLimitedRequests() != 1 || u.GetPromptTokens() != 2000 || u.GetGeneratedTokens() != 10 ||
		u.GetCachedTokens() != cached || cached < 900 {
		t.Errorf("the usage is %v", u)
	}
	// The sim's calls take at least their profile's time: 25 ms for the prefill, and 5 ms for each step.
	if seconds := u.GetDeviceSeconds(); seconds < 0.06 || seconds < deviceMS/1000-0.001 || seconds > deviceMS/1000+0.001 {
		t.Errorf("the key has %g s of device time, and its records %g ms", seconds, deviceMS)
	}

	const series = `baton_key_tokens_total{key="search \"team\"",kind="generated"} 10`
	for key, sees := range map[string]bool{"sk-operator": true, "sk-search": true, "sk-other": false} {
		metrics := c.send(http.MethodGet, "/metrics", "", key).body
		if strings.Contains(metrics, series) != sees || strings.Contains(metrics, "sk-") {
			t.Errorf("%s sees\n%s", key, metrics)
		}
	}
	testkit.WantText(t, c.send(http.MethodGet, "/baton/v1/usage", "", "sk-operator").body, `"prompt_tokens":2000`, `"key":"key-`)
	testkit.WantText(t, c.send(http.MethodGet, "/baton/v1/usage", "", "sk-search").body, "needs an operator key")
	c.stop()
	traced := fmt.Sprint(tracetest.SpanStubsFromReadOnlySpans(spans.Ended()))
	testkit.WantText(t, traced, fmt.Sprint(attribute.String("baton.key", `search "team"`)), "baton.device_ms")
	if strings.Count(log.String(), `"key":"search \"team\""`) != 3 || strings.Contains(log.String()+traced, "sk-") {
		t.Errorf("the log is\n%s", &log)
	}
}
