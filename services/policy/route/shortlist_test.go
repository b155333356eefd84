package route

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/scenario"
)

func TestALargeFleetsBestWorkerIsOnTheShortlist(t *testing.T) {
	testkit.Property(t, func(t *rapid.T) {
		count := rapid.IntRange(shortlistSize+1, 100).Draw(t, "workers")
		lines := make([]scenario.Line, count)
		for i := range lines {
			lines[i] = scenario.Parse(fmt.Sprintf("d%d streams=%d", i, rapid.IntRange(40, 50).Draw(t, "streams")))
		}
		best := rapid.IntRange(0, count-1).Draw(t, "the best")
		advantage := rapid.SampledFrom([]string{"streams=0", "streams=55 has=a16000 weights=", "streams=1 has=a64"}).Draw(t, "advantage")
		lines[best] = scenario.Parse("d-best " + advantage)
		view := fleetOf(scenario.Line{}, lines)
		request := requestOf(scenario.Parse("a16000+b10"), rapid.Int().Draw(t, "seed"))

		chosen := shortlist(view.Decoders, shortlistSize, request, request.Chain(view.Decoders[0].GetFingerprint()), decodeLoad)
		distinct := map[*Candidate]bool{}
		for _, c := range chosen {
			distinct[c] = true
		}
		if len(chosen) != shortlistSize || len(distinct) != shortlistSize || !slices.Contains(chosen, view.Decoders[best]) {
			t.Fatalf("the shortlist is %v", chosen)
		}
	})
}
