//go:build cgo

package e2e

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/baton/baton/e2e/compat"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/servers"
)

// TestCompatRoutesMetricsAndRecords runs a fleet in which every metric has a value, and sends requests that together fill the record.
// The log leaves out counts of 0, so its keys for migrations, preemptions, drafts and the colder caches are not seen here.
// They are the names of the record's proto fields, which the gateway's own tests and `buf breaking` hold in place.
func TestCompatRoutesMetricsAndRecords(t *testing.T) {
	nvml := testkit.BuildNVML(t)
	t.Setenv("LD_LIBRARY_PATH", string(nvml))
	nats := unusedAddress(t)
	gatewayProcess := start(t, "gateway", "--nats-listen", nats, "--http", freePort, "--grpc", freePort, "--log-format=json",
		"--split=always", "--fallback=absent=sim", "--interactive-ttft=1h", "--interactive-itl=1h", "--cold-start-timeout=1h")
	gateway := server{t: t, url: "http://127.0.0.1:" + gatewayProcess.await(`"http":\{[^}]*"Port":(\d+)`)}
	gateway.header = http.Header{"Traceparent": {"00-" + traceID + "-" + callerSpan + "-01"}}
	startSim := func(role, gpu string) *baton {
		return start(t, "worker", "--engine=sim", "--sim-token-bytes=16", "--speculate=off", "--nats=nats://"+nats,
			"--role", role, "--id", role, "--nvml-gpus", gpu, "--kv-disk=8MiB", "--cache-dir", t.TempDir())
	}
	startSim("prefill", "GPU-l40s")
	worker := server{t: t, url: "http://" + startSim("decode", "GPU-h200").await(`metrics=(\S+)\n`)}
	testkit.Eventually(t, "both workers have joined", func() bool { return len(gateway.workers()) == 2 })

	const harmlessXID, thermalThrottle = 13, 0x20
	nvml.Steer(t, "xid", 1, harmlessXID)
	nvml.Steer(t, "throttle", 0, thermalThrottle)
	gateway.awaitMetric(`baton_gpu_throttled{gpu="Stand-in L40S",model="sim",role="prefill",uuid="GPU-l40s",worker="prefill"} 1`)

	records := compat.Inventory{}
	noteRecord := func(kind string, reply []byte) {
		records.Add("replies with a record", kind)
		records.AddFields(t, "baton", jsonField(t, reply, "baton"))
	}
	const completion = `{"model": %q, "prompt": %q, "max_tokens": 8, "ignore_eos": true, "service_tier": %q}`
	const chat = `{"model": %q, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": true, "stream": %t}`
	_, reply := gateway.send(http.MethodPost, "/v1/completions", fmt.Sprintf(completion, "sim", passageOf(2000), "auto"))
	noteRecord("completion", reply)
	// This prompt is cached, its model needs a fallback, and its tier causes a warning.
	_, reply = gateway.send(http.MethodPost, "/v1/completions", fmt.Sprintf(completion, "absent", passageOf(2000), "unheard-of"))
	noteRecord("completion", reply)
	_, reply = gateway.send(http.MethodPost, "/v1/chat/completions", fmt.Sprintf(chat, "sim", true))
	for line := range bytes.Lines(reply) {
		if bytes.Contains(line, []byte(`"baton":`)) {
			noteRecord("chunk", bytes.TrimPrefix(line, []byte("data: ")))
		}
	}
	sendDuringColdStart(gateway, nats, func(model string) {
		_, reply := gateway.send(http.MethodPost, "/v1/chat/completions", fmt.Sprintf(chat, model, false))
		noteRecord("chat", reply)
	})
	gateway.send(http.MethodPost, "/v1/completions", `{"model": "sim", "prompt": "Hi", "max_tokens": -1}`)
	gatewayProcess.await(`("outcome":"invalid.*\n)`)
	for line := range strings.Lines(gatewayProcess.all.String()) {
		if strings.Contains(line, `"msg":"request"`) {
			records.AddFields(t, "log", []byte(line))
		}
	}

	probeProcess := start(t, "probe", "--url", gateway.url, "--model=sim", "--max-tokens=8", "--ttft=1h", "--itl=1h", "--export", freePort)
	probe := server{t: t, url: "http://" + probeProcess.await(`address=(\S+)\n`)}
	probe.awaitMetric("baton_probe_success{")
	// These series appear only after a worker has taken a few readings.
	for _, late := range []string{"baton_gpu_xid_errors_total{", "baton_gpu_sm_ratio{", "baton_worker_joules_per_token{"} {
		gateway.awaitMetric(late)
		worker.awaitMetric(late)
	}
	gateway.awaitMetric("baton_engine_waiting{")
	processes := map[string]server{"gateway": gateway, "worker": worker, "probe": probe}
	metrics := metricsOf(t, processes)

	for _, release := range compat.Releases(t, "compat") {
		release.Check(t, "records", records)
		release.Check(t, "metrics", metrics)
		release.Check(t, "routes", answersTo(release.Read(t, "routes").Subjects(), processes))
	}
}

// sendDuringColdStart adds a worker for a stand-in vLLM server, which comes up only once the request that send makes is waiting.
func sendDuringColdStart(gateway server, nats string, send func(model string)) {
	const model = "org/served"
	t := gateway.t
	config := servers.Config{Engine: "vllm", Model: model, OnViolation: t.Errorf}
	config.API = testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", freePort))
	config.Side = testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", freePort))
	start(t, "worker", "--role=decode", "--nats=nats://"+nats,
		"--engine=vllm", "--engine-url=http://"+config.API.Addr().String(), "--model-name", model)
	testkit.Eventually(t, "the model is listed as loading", func() bool { return strings.Contains(gateway.text("/v1/models"), model) })
	gateway.awaitMetric("baton_requests_in_flight 0")

	started := make(chan struct{})
	go func() {
		defer close(started)
		gateway.awaitMetric("baton_requests_in_flight 1")
		t.Cleanup(servers.Start(config).Close)
	}()
	send(model)
	<-started
}

// metricsOf notes each of Baton's metrics with its type, its labels, and the values of the labels that are enumerations.
func metricsOf(t *testing.T, processes map[string]server) compat.Inventory {
	identifying := []string{"worker", "model", "role", "uuid", "gpu", "target", "xid", "gen_ai_request_model", "gen_ai_response_model"}
	metrics := compat.Inventory{}
	for process, s := range processes {
		parser := expfmt.NewTextParser(model.UTF8Validation)
		for name, family := range testkit.Must(parser.TextToMetricFamilies(strings.NewReader(s.text("/metrics")))) {
			if !strings.HasPrefix(name, "baton_") && !strings.HasPrefix(name, "gen_ai_") {
				continue
			}
			subject := process + " " + name
			metrics.Add(subject, family.GetType().String())
			for _, series := range family.GetMetric() {
				for _, label := range series.GetLabel() {
					if slices.Contains(identifying, label.GetName()) {
						metrics.Add(subject, label.GetName())
					} else {
						metrics.Add(subject, label.GetName()+"="+label.GetValue())
					}
				}
			}
		}
	}
	if len(metrics) == 0 {
		t.Fatal("no process has any metric")
	}
	return metrics
}

// answersTo notes the status with which each process answers a route. A route that exists refuses an empty body with 400, not 404.
func answersTo(routes []string, processes map[string]server) compat.Inventory {
	examples := strings.NewReplacer("{$}", "", "{id...}", "sim", "{file}", "icon.svg")
	answers := compat.Inventory{}
	for _, route := range routes {
		method, path, _ := strings.Cut(examples.Replace(route), " ")
		body := ""
		if method == http.MethodPost {
			body = "{}"
		}
		for process, s := range processes {
			if status, _ := s.send(method, path, body); status != http.StatusNotFound && status != http.StatusMethodNotAllowed {
				answers.Add(route, fmt.Sprintf("%s=%d", process, status))
			}
		}
	}
	return answers
}
