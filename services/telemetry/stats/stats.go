// Package stats computes latency percentiles and reads a request's stage timings, so that the gateway,
// the command line and the benchmarks all report them in the same way.
package stats

import (
	"cmp"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Milliseconds converts a duration, with microsecond precision.
func Milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// Rank returns a percentile of sorted values by the nearest-rank method. There must be at least one value.
func Rank[T cmp.Ordered](sorted []T, percent int) T { return sorted[rankIndex(len(sorted), percent)] }

func rankIndex(count, percent int) int { return (count*percent+99)/100 - 1 }

// Percentiles summarizes samples in milliseconds, by the nearest-rank method. It returns nil for no samples.
func Percentiles(samples []time.Duration) *batonv1.Percentiles {
	if len(samples) == 0 {
		return nil
	}
	sorted := slices.Sorted(slices.Values(samples))
	return percentiles(func(percent int) time.Duration { return Rank(sorted, percent) })
}

func percentiles(rank func(percent int) time.Duration) *batonv1.Percentiles {
	at := func(percent int) float64 { return Milliseconds(rank(percent)) }
	return &batonv1.Percentiles{P50: at(50), P90: at(90), P95: at(95), P99: at(99), Max: at(100)}
}
