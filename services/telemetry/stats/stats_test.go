package stats

import (
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func TestPercentilesAreByNearestRank(t *testing.T) {
	for count, want := range map[int]*batonv1.Percentiles{
		0:   nil,
		1:   {P50: 1, P90: 1, P95: 1, P99: 1, Max: 1},
		15:  {P50: 8, P90: 14, P95: 15, P99: 15, Max: 15},
		200: {P50: 100, P90: 180, P95: 190, P99: 198, Max: 200},
	} {
		var samples []time.Duration
		for i := range count {
			samples = append(samples, time.Duration(count-i)*time.Millisecond)
		}
		if got := Percentiles(samples); !proto.Equal(got, want) {
			t.Errorf("1 to %d ms gave %v", count, got)
		}
	}
}
