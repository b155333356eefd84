package stats

import (
	"math"
	"math/rand/v2"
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

func TestMergedHistogramsHaveThePercentilesOfAllTheirSamples(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{0, 1, 2, 19, 20, 21, 100, 50_000} {
		var samples []time.Duration
		var parts [7]Histogram
		for range count {
			// The samples lie between 1 ms and 3 minutes, but for a few of no length.
			sample := time.Duration(1e6 * math.Exp(12*random.Float64()) * float64(min(1, random.IntN(50))))
			samples = append(samples, sample)
			parts[random.IntN(len(parts))].Add(sample)
		}
		var all Histogram
		for i := range parts {
			all.Merge(&parts[i])
		}
		inBuckets := 0
		for _, n := range all.Buckets() {
			inBuckets += n
		}
		got, want := all.Percentiles(), Percentiles(samples)
		near := func(got, want float64) bool { return math.Abs(got-want) <= relativeError*want+0.001 }
		if !near(got.GetP50(), want.GetP50()) || !near(got.GetP90(), want.GetP90()) || !near(got.GetP95(), want.GetP95()) ||
			!near(got.GetP99(), want.GetP99()) || got.GetMax() != want.GetMax() || all.Count() != count || inBuckets != count {
			t.Errorf("%d samples, of which %d are in buckets, gave %v and not %v", count, inBuckets, got, want)
		}
	}
}
