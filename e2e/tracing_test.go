package e2e

import (
	"context"
	"encoding/hex"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/services/testkit"
)

const traceID, callerSpan = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"

// traceOneRequest sends a request through a gateway and two workers, and then stops them, which flushes their spans.
func traceOneRequest(t *testing.T, endpoint, protocol string) (ttftMS float64) {
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
	t.Setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
	b, s := up(t, "--model", testkit.Tiny{}.Write(t), "--split=always", "--log-format=json", apart())
	s.header = http.Header{"Traceparent": {"00-" + traceID + "-" + callerSpan + "-01"}}
	got := fetch[struct {
		Baton struct {
			TTFT float64 `json:"ttft_ms"`
		}
	}](s, http.MethodPost, "/v1/completions", `{"prompt": "`+passageOf(300)+`", "max_tokens": 3, "ignore_eos": true}`)
	check(t, b.Process.Signal(syscall.SIGTERM))
	said := b.wantExit(0)
	testkit.WantText(t, said, `"msg":"request"`, `"trace_id":"`+traceID)
	wantJSONLines(t, said)
	return got.Baton.TTFT
}

// receiver speaks OTLP over gRPC and HTTP.
type receiver struct {
	collector.UnimplementedTraceServiceServer
	mu      sync.Mutex
	batches []*otlp.ResourceSpans
}

func (r *receiver) Export(_ context.Context, request *collector.ExportTraceServiceRequest) (*collector.ExportTraceServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.batches = append(r.batches, request.GetResourceSpans()...)
	return &collector.ExportTraceServiceResponse{}, nil
}

func (r *receiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	batch := new(collector.ExportTraceServiceRequest)
	err := proto.Unmarshal(testkit.Must(io.ReadAll(request.Body)), batch)
	if err != nil || request.URL.Path != "/v1/traces" {
		w.WriteHeader(http.StatusBadRequest)
	}
	_, _ = r.Export(request.Context(), batch)
}

// span is the part of a received span that the tests look at.
type span struct {
	service, name, parent string
	process               int64
	ms                    float64
}

// wantWholeTrace checks the tree of spans, which are keyed by their ids, and that the stages add up to the TTFT.
func wantWholeTrace(t *testing.T, spans map[string]span, ttftMS float64) {
	var paths []string
	processes := map[int64]bool{}
	stages := 0.0
	for _, s := range spans {
		processes[s.process] = true
		if spans[s.parent].name == "ttft" {
			stages += s.ms
		}
		path := strings.TrimPrefix(s.service, "baton-") + ":" + s.name
		for at := s; at.parent != callerSpan; at = spans[at.parent] {
			if spans[at.parent].name == "" {
				t.Fatalf("%s has no parent", at.name)
			}
			path = spans[at.parent].name + " > " + path
		}
		paths = append(paths, strings.TrimPrefix(path, "text_completion tiny > "))
	}
	slices.Sort(paths)
	want := []string{
		"attempt > decode:baton.v1.DecodeService/Decode", "attempt > decode:pull KV", "attempt > gateway:send prefill job",
		"attempt > prefill:baton.v1.KVService/Pull", "attempt > send prefill job > prefill:prefill job",
		"decode:baton.v1.TokenizerService/Tokenize",
		"gateway:attempt", "gateway:stream", "gateway:text_completion tiny", "gateway:ttft",
		"ttft > gateway:admit", "ttft > gateway:first_step", "ttft > gateway:prefill",
		"ttft > gateway:queue", "ttft > gateway:tokenize", "ttft > gateway:transfer",
	}
	if !slices.Equal(paths, want) || len(processes) != 3 || stages < ttftMS-0.01 || stages > ttftMS+0.01 {
		t.Errorf("the processes are %v, the stages take %.3f of %.3f ms, and the spans are\n%s",
			slices.Collect(maps.Keys(processes)), stages, ttftMS, strings.Join(paths, "\n"))
	}
}

func (r *receiver) spans(t *testing.T) map[string]span {
	r.mu.Lock()
	defer r.mu.Unlock()
	spans := map[string]span{}
	for _, batch := range r.batches {
		var from span
		for _, attribute := range batch.GetResource().GetAttributes() {
			switch attribute.GetKey() {
			case "service.name":
				from.service = attribute.GetValue().GetStringValue()
			case "process.pid":
				from.process = attribute.GetValue().GetIntValue()
			}
		}
		for _, s := range batch.GetScopeSpans()[0].GetSpans() {
			if hex.EncodeToString(s.GetTraceId()) != traceID {
				t.Errorf("%s is in another trace", s.GetName())
			}
			from.name = s.GetName()
			from.parent = hex.EncodeToString(s.GetParentSpanId())
			from.ms = float64(s.GetEndTimeUnixNano()-s.GetStartTimeUnixNano()) / 1e6
			spans[hex.EncodeToString(s.GetSpanId())] = from
		}
	}
	return spans
}

func TestOneTraceRunsThroughThreeProcesses(t *testing.T) {
	overHTTP, overGRPC := new(receiver), new(receiver)
	web := httptest.NewServer(overHTTP)
	defer web.Close()
	ttft := traceOneRequest(t, web.URL, "")
	wantWholeTrace(t, overHTTP.spans(t), ttft)

	server := grpc.NewServer()
	listener := testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", freePort))
	collector.RegisterTraceServiceServer(server, overGRPC)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	t.Setenv("OTEL_TRACES_EXPORTER", "console, otlp")
	t.Setenv("OTEL_EXPORTER_OTLP_INSECURE", "true")
	ttft = traceOneRequest(t, listener.Addr().String(), "grpc")
	wantWholeTrace(t, overGRPC.spans(t), ttft)
}

func TestACollectorThatIsDownOrUnusableCostsNoRequest(t *testing.T) {
	traceOneRequest(t, "http://"+unusedAddress(t), "")
	t.Setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
	b, _ := up(t, "--engine=sim")
	b.await("(serving without traces.*http/protobuf or grpc)")
}
