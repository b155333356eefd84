package inprocess

import (
	"bytes"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc/metadata"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/sim"
)

func (c *cluster) awaitMetrics(lines ...string) {
	c.t.Helper()
	for _, line := range lines {
		testkit.Eventually(c.t, "the metrics have "+line, func() bool { return strings.Contains(c.get("/metrics").body, "\n"+line+"\n") })
	}
}

func TestMetricsCountWhatHappened(t *testing.T) {
	c := newCaching(t, gateway.Config{
		Split: route.Always, Objectives: policy.Objectives{policy.Interactive: {TTFT: testkit.Patience}, policy.Realtime: {TTFT: 1}},
	})
	// While the gateway knows no worker, it accepts any model name.
	for i := range 3 {
		c.post("/v1/completions", fmt.Sprintf(`{"model": "made-up-%d", "prompt": "a"}`, i))
	}
	prefill := c.addSim(workers.Config{Role: roles.Prefill}, sim.Config{})
	c.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	request := greedy(seeded(129), 5)
	kvBytes := c.generate(request).GetRecord().GetKvBytes()
	c.awaitMetrics(fmt.Sprint(`baton_kv_transfer_bytes_total{model="tiny",role="decode",source="hand_off",worker="decode"} `, kvBytes),
		`baton_worker_tokens_total{kind="prompt",model="tiny",role="prefill",worker="prefill"} 128`)
	c.remove(prefill)
	c.generate(inClass("realtime", request))
	c.post("/v1/completions", `{"prompt": 1`)
	c.awaitMetrics(
		`baton_requests_total{class="interactive",model="other",outcome="unavailable"} 3`,
		`baton_requests_total{class="",model="",outcome="invalid_argument"} 1`,
		`baton_requests_total{class="interactive",model="tiny",outcome="ok"} 1`,
		`baton_requests_in_flight 0`,
		`baton_attainment_total{class="interactive",model="other",result="failed"} 3`,
		`baton_attainment_total{class="interactive",model="tiny",result="met"} 1`,
		`baton_attainment_total{class="realtime",model="tiny",result="missed_ttft"} 1`,
		`baton_ttft_seconds_count{class="interactive",model="tiny",route="split"} 1`,
		`baton_itl_seconds_count{class="realtime",model="tiny",route="local"} 4`,
		`baton_tpot_seconds_count{class="realtime",model="tiny",route="local"} 1`,
		`baton_stage_seconds_count{class="interactive",model="tiny",route="split",stage="transfer"} 1`,
		`gen_ai_server_time_to_first_token_seconds_count{gen_ai_operation_name="text_completion",`+
			`gen_ai_provider_name="baton",gen_ai_request_model="tiny"} 2`,
		`baton_cache_tokens_total{model="tiny",result="memory"} 128`,
		`baton_cache_tokens_total{model="tiny",result="miss"} 130`,
		`baton_tokens_total{kind="generated",model="tiny"} 10`,
		`baton_fallbacks_total{kind="prefill",model="tiny"} 1`,
		`baton_worker_tokens_total{kind="generated",model="tiny",role="decode",worker="decode"} 10`,
	)
	all := c.get("/metrics").body
	if strings.Contains(all, "made-up") || strings.Contains(all, "baton_gpu_") || strings.Contains(all, "joules") ||
		!strings.Contains(all, "\nbaton_ready_seconds ") {
		t.Errorf("the metrics are\n%s", all)
	}
}

func TestEachRequestHasOneLineAndOneTraceWithoutItsText(t *testing.T) {
	const traceID = "4bf92f3577b34da6a3ce929d0e0e4736"
	var log bytes.Buffer
	spans := tracetest.NewSpanRecorder()
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("")
	c := newCluster(t, "", gateway.Config{Split: route.Always, Tracer: tracer, RequestLog: slog.New(slog.NewJSONHandler(&log, nil))})
	all := []*worker{c.addSim(workers.Config{Role: roles.Prefill, Tracer: tracer}, sim.Config{}),
		c.addSim(workers.Config{Role: roles.Decode, Tracer: tracer}, sim.Config{})}
	c.header = http.Header{"Traceparent": {"00-" + traceID + "-00f067aa0ba902b7-01"}}
	const messages = `"messages": [{"role": "user", "content": "confidential"}]`
	testkit.WantText(t, c.post("/v1/chat/completions", `{`+messages+`, "max_tokens": 3, "ignore_eos": true}`).body, `"trace_id":"`+traceID)
	testkit.WantText(t, c.post("/baton/v1/chat/stream", `{`+messages+`, "parameters": {"max_tokens": 3, "ignore_eos": true}}`).body, traceID)
	ctx := metadata.AppendToOutgoingContext(t.Context(), "traceparent", c.header.Get("Traceparent"), "baton-elapsed", "99000000000000")
	if record := testkit.Must(c.Generate(ctx, greedy(seeded(9), 3))).GetRecord(); record.GetTraceId() != traceID || record.GetTtftMs() > 99e6 {
		t.Errorf("the record is %v", record)
	}
	c.awaitIdle(all...)
	testkit.Eventually(t, "every span has ended", func() bool { return len(spans.Started()) == len(spans.Ended()) })
	for _, span := range spans.Ended() {
		if span.SpanContext().TraceID().String() != traceID || span.Status().Code == codes.Error {
			t.Errorf("%s is in the trace %s, with the status %v", span.Name(), span.SpanContext().TraceID(), span.Status())
		}
	}

	c.header = http.Header{"Traceparent": {"caf\xe9"}, "Accept": {"application/openmetrics-text"}}
	testkit.WantText(t, c.get("/metrics").body, `trace_id="`+traceID)
	refused := []string{`{"model": "confidential", ` + messages + `}`, `{"messages": [{"role": "confidential"}]}`, `{"confidential`}
	for _, body := range refused {
		c.post("/v1/chat/completions", body)
		c.post("/baton/v1/chat", body)
		c.post("/baton/v1/tokenize", body)
	}
	seen := fmt.Sprint(c.get("/baton/v1/activity").body, tracetest.SpanStubsFromReadOnlySpans(spans.Ended()))
	c.stop()
	lines := strings.Split(strings.TrimSpace(log.String()), "\n")
	if len(lines) != 3+2*len(refused) || strings.Contains(seen+log.String(), "confidential") {
		t.Fatalf("the log is\n%s\nand the rest\n%s", &log, seen)
	}
	for _, line := range lines[:3] {
		testkit.WantText(t, line, `"outcome":"ok"`, `"route":"split"`, `"completion_tokens":3`, `"stages_ms":{"admit":`, `"itl_ms":{"p50":`,
			traceID)
	}
}

func TestAnEndpointThatQuotesAPromptDoesSoOnlyToTheClient(t *testing.T) {
	refusing, _ := scripted(t, http.StatusBadRequest, `{"error": {"message": "confidential"}}`)
	failing, _ := scripted(t, http.StatusOK, `data: {"error": {"message": "confidential"}}`)
	answering, _ := scripted(t, http.StatusOK, `data: {"choices": [{"text": "a", "finish_reason": "stop"}]}`)
	for want, last := range map[string]gateway.Fallback{"confidential": refusing, `"text":"a"`: answering} {
		var log bytes.Buffer
		spans := tracetest.NewSpanRecorder()
		c := newCluster(t, "", gateway.Config{
			Fallbacks: []gateway.Fallback{refusing, failing, last}, RequestLog: slog.New(slog.NewJSONHandler(&log, nil)),
			Tracer: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer(""),
		})
		testkit.WantText(t, c.post("/v1/completions", `{"model": "m", "prompt": "confidential"}`).body, want)
		seen := fmt.Sprint(c.get("/baton/v1/activity").body, tracetest.SpanStubsFromReadOnlySpans(spans.Ended()))
		c.stop()
		if strings.Contains(seen+log.String(), "confidential") ||
			strings.Contains(log.String(), `"completion_tokens":1`) != (last.URL == answering.URL) {
			t.Errorf("the log is\n%s\nand the rest\n%s", &log, seen)
		}
		testkit.WantText(t, log.String(), "status 400")
	}
}

func TestActivityNeedsAnOperatorKey(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Keys: []gateway.Key{{Secret: "client"}, {Secret: "operator", Operator: true}}})
	for key, want := range map[string]int{"": http.StatusUnauthorized, "client": http.StatusForbidden, "operator": http.StatusOK} {
		_, err := c.activity(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+key))
		if got := c.send(http.MethodGet, "/baton/v1/activity", "", key); got.status != want || (err == nil) != (want == http.StatusOK) {
			t.Errorf("%q gets %d %s, and over gRPC %v", key, got.status, got.body, err)
		}
		if got := c.send(http.MethodGet, "/baton/v1/requests", "", key); got.status != want {
			t.Errorf("%q gets the requests with %d %s", key, got.status, got.body)
		}
	}
	for _, query := range []string{
		"activity?class=gold", "activity?window_seconds=901", "activity?window_seconds=-1",
		"requests?class=gold", "requests?result=good", "requests?limit=501", "requests?limit=-1",
	} {
		if got := c.send(http.MethodGet, "/baton/v1/"+query, "", "operator"); got.status != http.StatusBadRequest {
			t.Errorf("%s gives %d", query, got.status)
		}
	}
	off := newCluster(t, "", gateway.Config{Unobserved: true})
	off.addSim(workers.Config{Role: roles.Decode}, sim.Config{})
	off.generate(greedy(seeded(5), 3))
	testkit.WantText(t, off.get("/baton/v1/activity").body, "--telemetry off")
	testkit.WantText(t, off.get("/baton/v1/requests").body, "--telemetry off")
}
