package e2e

import (
	"strings"
	"syscall"
	"testing"

	"github.com/baton/baton/services/testkit"
)

func TestProbeAndStatusWatchAGateway(t *testing.T) {
	b, s := up(t, "--engine=sim", "--sim-token-bytes=16", "--api-key=client", "--operator-key=sesame")
	probe := func(args ...string) *baton {
		return start(t, append([]string{"probe", "--url", s.url, "--api-key=client"}, args...)...)
	}
	testkit.WantText(t, probe("--ttft=3m", "--itl=3m").wantExit(0), `"sim"`, "(simulated)", "connect", "outside Baton", "within 3m0s")
	testkit.WantText(t, probe("--ttft=1us", "--itl=0", "--json").wantExit(2), `"missed":["ttft"]`)
	testkit.WantText(t, probe("--api-key=wrong").wantExit(1), "401")
	t.Setenv("BATON_API_KEY", "client")
	testkit.WantText(t, start(t, "probe", "--url", s.url).wantExit(1), "is not sent", "401")

	exporter := probe("--export", freePort, "--interval=10ms", "--ttft=1us")
	metrics := server{t: t, url: "http://" + exporter.await(`address=(\S+)\n`)}
	testkit.Eventually(t, "a probe has missed", func() bool { return strings.Contains(metrics.text("/metrics"), "baton_probe_success{") })
	testkit.WantText(t, metrics.text("/metrics"),
		`baton_probe_setup_seconds_count{phase="connect"`, "baton_probe_itl_seconds_bucket", `baton_probes_total{result="missed"`)

	address := "--grpc=" + b.await(`gRPC at (\S+)\n`)
	testkit.WantText(t, start(t, "status", address, "--api-key=client").wantExit(0), "needs an operator key", "decode-0")
	testkit.WantText(t, start(t, "status", address, "--operator-key=sesame", "--json").wantExit(0), `"workers":[{`, `"diagnosis":{"stage":`)
	watch := start(t, "status", address, "--operator-key=sesame", "--watch")
	watch.await(`(?s)(Tail TTFT.*Tail TTFT)`)
	check(t, b.Process.Signal(syscall.SIGTERM))
	watch.await("(no gateway answers)")
	exporter.await("(a probe failed)")
	for _, command := range []*baton{watch, exporter} {
		check(t, command.Process.Signal(syscall.SIGINT))
		command.wantExit(0)
	}
}
