//go:build gpu

package e2e

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/shirou/gopsutil/v4/process"

	"github.com/baton/baton/services/testkit"
)

func TestGPUsAreDividedAmongWorkersAndServe(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	for _, args := range [][]string{nil, {"--prefill-gpus=1", "--decode-gpus=0"}} {
		b, s := up(t, append(args, "--model", model, "--prefill-batch=64", "--decode-slots=2", "--split=always")...)
		s.wantRoute("split")
		all := s.workers()
		decode, prefill := all[0].Placement, all[1].Placement
		for _, placement := range []string{decode, prefill} {
			testkit.WantText(t, placement, "3 of 3 layers on")
		}
		device := func(placement string) string { return strings.Fields(placement)[6] }
		if device(decode) == device(prefill) || args != nil && device(decode) != "0" || strings.Contains(b.all.String(), "share a GPU") {
			t.Errorf("with %q, decode has %s and prefill %s", args, decode, prefill)
		}
		for _, w := range all {
			environment := testkit.Must((&process.Process{Pid: int32(w.PID)}).EnvironWithContext(t.Context()))
			if !slices.ContainsFunc(environment, regexp.MustCompile(`_VISIBLE_DEVICES=[\w-]+$`).MatchString) {
				t.Errorf("%s is not kept to one GPU", w.ID)
			}
		}
	}
}

func TestGPUsPassTheDoctor(t *testing.T) {
	testkit.WantText(t, start(t, "doctor", "--model", testkit.Tiny{}.Write(t)).wantExit(0),
		"pass  hand-off to GPU 1", "from CPU", "from GPU 0", "memory on GPU 0", "Median times in ms on 3 of 3 layers on GPU 0")
}

func TestGPUIsSharedByOneProcess(t *testing.T) {
	_, s := up(t, "--model", testkit.Tiny{}.Write(t), "--prefill-gpus=0", "--decode-gpus=0", "--prefill-batch=64", "--split=always")
	s.wantRoute("split")
	all := s.workers()
	testkit.WantText(t, all[1].Placement, "3 of 3 layers on GPU 0")
	if all[0].PID != all[1].PID {
		t.Errorf("the workers are %+v", all)
	}
}
