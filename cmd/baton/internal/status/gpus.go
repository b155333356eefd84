package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// reading formats a value in a unit, or returns a dash if the value is not known.
func reading(format string, value *float64, unit float64) string {
	if value == nil {
		return "-"
	}
	return fmt.Sprintf(format, *value/unit)
}

func addGPUs(t table, workers []*batonv1.Worker, advice []*batonv1.GPUAdvice) {
	if !slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return len(w.GetGpus()) > 0 }) {
		return
	}
	const gibi, percent = 1 << 30, 0.01
	t.row("WORKER", "GPU", "UUID", "MEMORY", "BUSY", "SM", "BANDWIDTH", "POWER", "J/TOKEN", "THROTTLED")
	for _, w := range workers {
		for _, g := range w.GetGpus() {
			throttled := "-"
			if g.GetThrottled() {
				throttled = strings.Join(g.GetThrottleReasons(), ",")
			} else if g.Throttled != nil {
				throttled = "no"
			}
			t.row(w.GetId(), g.GetName(), fmt.Sprintf("%.12s", g.GetUuid()), reading("%.1f GiB", g.MemoryUsedBytes, gibi),
				reading("%.0f%%", g.BusyRatio, percent), reading("%.0f%%", g.SmRatio, percent), reading("%.0f%%", g.BandwidthRatio, percent),
				reading("%.0f W", g.PowerWatts, 1), reading("%.3g", cmp.Or(w.GetRates(), &batonv1.Rates{}).JoulesPerToken, 1), throttled)
		}
	}
	t.row()
	for _, kind := range advice {
		verdict := "suits " + kind.GetSuits()
		if kind.GetSuits() == "either" {
			verdict += " role, as no GPU of the fleet differs much"
		}
		t.row(fmt.Sprintf("%s (%d) %s: about %.0f FLOPs for each byte of memory bandwidth.",
			kind.GetName(), kind.GetCount(), verdict, kind.GetFlopsPerByte()))
	}
}
