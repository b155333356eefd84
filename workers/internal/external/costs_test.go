package external

import (
	"testing"
	"time"

	"github.com/baton/baton/services/policy/cost"
)

func TestNoisyShortPromptsNeverPriceALongOneAboveTheirRate(t *testing.T) {
	for _, times := range [][3]int{{10, 20, 900}, {10, 400, 500}, {50, 60, 2000}, {100, 100, 100}} {
		var learner cost.Learner
		worst := 0.0
		for i, tokens := range []int{16, 64, 256} {
			took := time.Duration(times[i]) * time.Millisecond
			learner.Chunk(tokens, attentionPairs(0, tokens), took)
			worst = max(worst, took.Seconds()/float64(tokens))
		}
		if got := cost.PrefillTime(learner.Costs(time.Time{}), 0, 32768, 8192); got > worst*32768 {
			t.Errorf("after %d ms, a long prompt is to take %.0f s", times, got)
		}
	}
}
