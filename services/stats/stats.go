// Package stats summarizes latencies, the same way everywhere.
package stats

import (
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Milliseconds keeps microseconds.
func Milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// Percentiles are by nearest rank, in milliseconds. They are nil for no samples.
func Percentiles(samples []time.Duration) *batonv1.Percentiles {
	if len(samples) == 0 {
		return nil
	}
	sorted := slices.Sorted(slices.Values(samples))
	at := func(percent int) float64 { return Milliseconds(sorted[(len(sorted)*percent+99)/100-1]) }
	return &batonv1.Percentiles{P50: at(50), P90: at(90), P95: at(95), P99: at(99), Max: at(100)}
}
