package route

import (
	"strings"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func TestTheReasonNamesTheTermThatSavedTheMost(t *testing.T) {
	d := &decodeEstimate{prefillEstimate: &prefillEstimate{Candidate: &Candidate{Worker: &batonv1.Worker{Id: "d"}, Requests: 1}}}
	local := func() *option { return &option{decoder: d, prefiller: d.prefillEstimate} }
	seen := map[string]bool{whyCheaper(local(), local()): true}
	for decisive := range termCount {
		chosen, other := local(), local()
		for each := range termCount {
			// The largest term of either option is not the one that decides.
			chosen.charge(each, float64(100*each))
			other.charge(each, float64(100*each)+1)
		}
		other.charge(decisive, 2)
		reason := whyCheaper(chosen, other)
		if seen[reason] || strings.Contains(reason, "sooner") != (decisive == firstToken) {
			t.Errorf("term %d has the reason %q", decisive, reason)
		}
		if decisive == stalledStreams && strings.Contains(reason, "stream") {
			t.Errorf("a worker without streams has the reason %q", reason)
		}
		seen[reason] = true
	}
}
