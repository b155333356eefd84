package autoscale

import (
	"fmt"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func TestGPUsSuitARoleBesideTheOthers(t *testing.T) {
	// Each kind has its TFLOPS and its TB/s.
	kinds := map[string][2]float64{
		"H100": {989, 3.35}, "H200": {989, 4.8}, "L40S": {362, 0.864}, "L4": {121, 0.3}, "H20": {148, 4}, "unknown": {},
	}
	for want, names := range map[string][]string{
		"[2 H100 either]":                            {"H100", "H100", "unknown"},
		"[1 L40S either 1 L4 either]":                {"L4", "L40S"},
		"[1 L40S prefill 1 H200 decode]":             {"H200", "L40S"},
		"[1 L4 prefill 1 H200 prefill 1 H20 decode]": {"H20", "H200", "L4"},
	} {
		w := new(batonv1.Worker)
		for i, name := range names {
			w.Gpus = append(w.Gpus, &batonv1.GPU{
				Uuid: fmt.Sprint(i), Name: name, PeakFlops: new(kinds[name][0]), PeakBandwidthBytesPerSecond: new(kinds[name][1]),
			})
		}
		var got []string
		// Two workers share the GPUs.
		for _, kind := range AdviseGPUs([]*batonv1.Worker{w, w}) {
			got = append(got, fmt.Sprint(kind.GetCount(), " ", kind.GetName(), " ", kind.GetSuits()))
		}
		if fmt.Sprint(got) != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
