//go:build clients && cgo

package e2e

import (
	"os/exec"
	"strings"
	"testing"
)

func TestClientPromtoolFindsNothing(t *testing.T) {
	f := newGPUFleet(t, map[string]string{"prefill": "GPU-l40s", "decode": "GPU-h200"})
	probe := server{t: t, url: "http://" + start(t, "probe", "--url", f.url, "--export", freePort).await(`address=(\S+)\n`)}
	f.nvml.Steer(t, "xid", 0, 13)
	probe.awaitMetric("baton_probe_success{")
	for _, name := range []string{
		"baton_gpu_xid_errors_total{", "baton_gpu_sm_ratio{", "baton_worker_joules_per_token{", "baton_attainment_total{",
	} {
		f.awaitMetric(name)
	}
	for _, s := range []server{f.server, f.workerMetrics["prefill"], f.workerMetrics["decode"], probe} {
		promtool := exec.CommandContext(t.Context(), "promtool", "check", "metrics")
		promtool.Stdin = strings.NewReader(s.text("/metrics"))
		said := launch(t, promtool).wantExit(0)
		if said != "" {
			t.Errorf("promtool says %s", said)
		}
	}
}
