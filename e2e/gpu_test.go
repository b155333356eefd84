//go:build gpu

package e2e

import (
	"strings"
	"testing"

	"github.com/baton/baton/services/fixtures"
)

func TestGPUsAreDealtOutAndServe(t *testing.T) {
	model := fixtures.Tiny{}.Write(t)
	for _, args := range [][]string{nil, {"--prefill-gpus=1", "--decode-gpus=0"}} {
		b, s := up(t, append(args, "--model", model, "--prefill-batch=64", "--decode-slots=2", "--split=always")...)
		s.wantRoute("split")
		all := s.workers()
		decode, prefill := all[0].Placement, all[1].Placement
		for _, placement := range []string{decode, prefill} {
			fixtures.WantText(t, placement, "3 of 3 layers on")
		}
		if device := func(placement string) string { return strings.Fields(placement)[5] }; device(decode) == device(prefill) ||
			args != nil && !strings.HasSuffix(device(decode), "0") || strings.Contains(b.all.String(), "share a GPU") {
			t.Errorf("with %q, decode has %s and prefill %s", args, decode, prefill)
		}
	}
}
