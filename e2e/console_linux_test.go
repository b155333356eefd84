//go:build clients && cgo

package e2e

import (
	"sync"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/baton/baton/services/testkit"
)

func TestClientConsoleShowsGPUs(t *testing.T) {
	f := newGPUFleet(t, map[string]string{"prefill": "GPU-l40s", "decode": "GPU-h200"})
	b := testkit.OpenTab(t, f.url)
	f.ask(0, 10)
	b.Await("#workers", "Stand-in L40S", "Stand-in H200", "300 W", "°C", "busy ", "SM 2%", "J/token")
	b.Await("#fleet", "L40S suits prefill", "H200 suits decode")
	b.Await("#usage td:last-child", " J")

	f.nvml.Steer(t, "throttle", 0, 0x40)
	b.Await("#workers", "throttled: hardware thermal")
	b.Await("#events", "throttled", "Stand-in L40S: hardware_thermal")
	b.Await("#verdict", "Worker prefill had a throttled GPU")
	f.ask(1, 10)
	b.Await("#kept", "2 of 2")
	b.Do(chromedp.Click(chromedp.CSS("#requests summary")))
	b.Await("#requests .detail", "Energy", "J/token", "Throttled")

	f.nvml.Steer(t, "xid", 1, 79)
	b.Await("#events", "draining", "XID 79")
	b.Await("#verdict", "No worker can serve sim")
	b.Do(chromedp.EmulateViewport(390, 800))
	b.WantFits()
}

func TestClientConsoleShowsADeathAndItsRestart(t *testing.T) {
	process, s := up(t, "--engine=sim", "--sim-token-bytes=16", "--prefill=0", "--decode=1")
	grpc := "--grpc=" + process.await(`gRPC at (\S+)\n`)
	b := testkit.OpenTab(t, s.url)
	var streaming sync.WaitGroup
	streaming.Go(func() { s.ask(0, 600) })
	s.awaitMetric(`baton_ttft_seconds_count{class="interactive"`)
	s.workers()[0].signal(t, syscall.SIGKILL)
	streaming.Wait()
	b.Await("#events", "died", "killed", "restarted", "1 moved")
	b.Await("#workers", "1 restart, the last after")
	b.Await("#verdict", "Worker decode-0 died")
	b.Until(`timeline.querySelector("rect[data-kind=died]")`)
	testkit.WantText(t, start(t, "status", grpc).wantExit(0), "WARNING: Worker decode-0 died", "Requests moved: 1")
}
