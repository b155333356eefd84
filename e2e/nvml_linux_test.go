//go:build cgo

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// gpuFleet is a gateway and simulated workers, each of which watches one GPU of a stand-in for NVML.
type gpuFleet struct {
	server
	nvml          testkit.NVML
	grpc, nats    string
	workerMetrics map[string]server
}

func newGPUFleet(t *testing.T, gpus map[string]string) gpuFleet {
	f := gpuFleet{nvml: testkit.BuildNVML(t), nats: unusedAddress(t), workerMetrics: map[string]server{}}
	t.Setenv("LD_LIBRARY_PATH", string(f.nvml))
	var gateway *baton
	gateway, f.server = startGateway(t, "--nats-listen", f.nats, "--split=always")
	f.grpc = "--grpc=" + gateway.await(`grpc=(\S+)\n`)
	started := map[string]*baton{}
	for id, gpu := range gpus {
		role, _, _ := strings.Cut(id, "-")
		started[id] = start(t, "worker", "--engine=sim", "--sim-token-bytes=16",
			"--role", role, "--id", id, "--nats", "nats://"+f.nats, "--nvml-gpus", gpu)
	}
	for id, w := range started {
		f.workerMetrics[id] = server{t: t, url: "http://" + w.await(`metrics=(\S+)\n`)}
	}
	testkit.Eventually(t, "the workers have joined", func() bool { return len(f.workers()) == len(gpus) })
	return f
}

type gpuRecord struct {
	Prefill   string                    `json:"prefill_worker"`
	Decode    string                    `json:"decode_worker"`
	Joules    *float64                  `json:"energy_joules"`
	PerToken  *float64                  `json:"joules_per_token"`
	Throttled []string                  `json:"throttled_workers"`
	Stages    struct{ Prefill float64 } `json:"stages_ms"`
}

func (s server) ask(seed, tokens int) gpuRecord {
	body := fmt.Sprintf(`{"prompt": "%d%s", "max_tokens": %d, "ignore_eos": true}`, seed, passageOf(4000), tokens)
	return fetch[struct{ Baton gpuRecord }](s, http.MethodPost, "/v1/completions", body).Baton
}

func (s server) awaitMetric(line string) {
	s.t.Helper()
	testkit.Eventually(s.t, "the metrics have "+line, func() bool { return strings.Contains(s.text("/metrics"), line) })
}

func TestGPUsAreReadAndCountedInRecords(t *testing.T) {
	f := newGPUFleet(t, map[string]string{"prefill": "GPU-l40s", "decode": "0000:02:00.0"})
	// Nearly all of the prefill stage is an engine call at 300 W.
	if r := f.ask(0, 10); r.Joules == nil || *r.Joules < 0.3*r.Stages.Prefill/2 || *r.PerToken != *r.Joules/10 {
		t.Errorf("the record is %+v", r)
	}
	for _, s := range []server{f.server, f.workerMetrics["decode"]} {
		s.awaitMetric(`baton_gpu_sm_ratio{gpu="Stand-in H200",model="sim",role="decode",uuid="GPU-h200",worker="decode"} 0.02`)
		s.awaitMetric(`baton_worker_joules_per_token{model="sim",role="decode"`)
	}
	own := f.workerMetrics["prefill"].text("/metrics")
	if strings.Contains(own, "baton_gpu_sm_ratio") || !strings.Contains(own, "baton_gpu_busy_ratio") {
		t.Errorf("a GPU without GPM has the metrics\n%s", own)
	}
	testkit.WantText(t, start(t, "status", f.grpc).wantExit(0),
		"L40S (1) suits prefill", "H200 (1) suits decode", "J/TOKEN", "600 W", "Tail TTFT is")

	f.nvml.Steer(t, "throttle", 0, 0x20)
	f.awaitMetric(`baton_gpu_throttled{gpu="Stand-in L40S",model="sim",role="prefill",uuid="GPU-l40s",worker="prefill"} 1`)
	if r := f.ask(1, 1); fmt.Sprint(r.Throttled) != "[prefill]" {
		t.Errorf("the record is %+v", r)
	}
	unknownGPU := start(t, "worker", "--engine=sim", "--role=decode", "--nats=nats://"+unusedAddress(t), "--nvml-gpus=GPU-other")
	testkit.WantText(t, unknownGPU.wantExit(1), "--nvml-gpus", "nvidia-smi -L")
}

func TestWorkAvoidsAThrottledGPUAndLeavesAFailedOne(t *testing.T) {
	f := newGPUFleet(t, map[string]string{"prefill": "GPU-bare", "decode-0": "GPU-l40s", "decode-1": "GPU-h200"})
	wantAllOn := func(decode string) {
		t.Helper()
		for seed := range 6 {
			if r := f.ask(seed, 20); r.Decode != decode {
				t.Errorf("the record is %+v", r)
			}
		}
	}
	f.nvml.Steer(t, "throttle", 0, 0x40)
	f.awaitMetric(`uuid="GPU-l40s",worker="decode-0"} 6.3e+08`)
	wantAllOn("decode-1")

	running := start(t, "chat", f.grpc, "--max-tokens=500", "--temperature=0", "Go on.")
	f.awaitMetric(`baton_worker_running{model="sim",role="decode",worker="decode-1"} 1`)
	f.nvml.Steer(t, "xid", 1, 79)
	f.awaitMetric(`baton_worker_draining{model="sim",role="decode",worker="decode-1"} 1`)
	wantAllOn("decode-0")
	running.wantExit(0)
	if r := f.ask(9, 1); r.Joules != nil {
		t.Errorf("prefill's power is not known, and the record is %+v", r)
	}
	testkit.WantText(t, start(t, "status", f.grpc).wantExit(0), "DRAINING, since GPU-h200 had the fatal error XID 79", "hardware_thermal")

	f.nvml.Steer(t, "xid", 0, 48)
	testkit.Eventually(t, "the gateway is not ready", func() bool { return strings.Contains(f.text("/readyz"), "waiting") })
}

func TestUpSaysOnceThatThereIsNoDriver(t *testing.T) {
	// A file that is not a library hides any real NVML of this machine.
	t.Setenv("LD_LIBRARY_PATH", testkit.Files{"libnvidia-ml.so.1": []byte(strings.Repeat("none", 100))}.Write(t, t.TempDir()))
	b, s := up(t, "--engine=sim", "--sim-token-bytes=16", "--log-level=info", "--decode-nvml-gpus=GPU-0")
	r := s.ask(0, 1)
	check(t, b.Process.Signal(syscall.SIGTERM))
	said := b.wantExit(0)
	if strings.Count(said, "no GPU telemetry") != 1 || r.Joules != nil {
		t.Errorf("the record is %+v, and it said\n%s", r, said)
	}
}

func TestTheDoctorComparesNVMLWithNvidiaSMI(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	tools := t.TempDir()
	t.Setenv("LD_LIBRARY_PATH", string(testkit.BuildNVML(t)))
	t.Setenv("PATH", tools+":"+os.Getenv("PATH"))
	const others = "GPU-h200, 49152, 12000, 700.00, 580.12, 61, 1980\nGPU-bare, [N/A], [N/A], [N/A], [N/A], [N/A], [N/A]\n"
	for want, rows := range map[string]string{
		"of 3 GPUs agree with nvidia-smi":                      "GPU-l40s, 49152, 12288, 700.00, 300.00, 60, 2520\n" + others,
		"power.draw of GPU-l40s is 300, and 0.3 in nvidia-smi": "GPU-l40s, 49152, 12288, 700.00, 0.30, 60, 2520\n" + others,
		"Baton sees 3 GPUs, and nvidia-smi 2":                  others,
	} {
		check(t, os.WriteFile(filepath.Join(tools, "nvidia-smi"), []byte("#!/bin/sh\nprintf '"+rows+"'"), 0o700))
		code := 1
		if strings.Contains(want, "agree") {
			code = 0
		}
		testkit.WantText(t, start(t, "doctor", "--model", model).wantExit(code), want)
	}
}
