// Package spread summarizes the rounds of a benchmark.
package spread

import (
	"fmt"
	"slices"
)

// Median returns the median of one or more values.
func Median(values []float64) float64 { return quartile(values, 2) }

// Summary formats the median, followed by the lower and the upper quartile in brackets.
func Summary(values []float64, digits int) string {
	return fmt.Sprintf("%.*f (%.*f-%.*f)", digits, Median(values), digits, quartile(values, 1), digits, quartile(values, 3))
}

// Range formats the median, followed by the lowest and the highest value in brackets. It suits a few runs, whose quartiles say little.
func Range(values []float64, digits int) string {
	return fmt.Sprintf("%.*f (%.*f-%.*f)", digits, Median(values), digits, slices.Min(values), digits, slices.Max(values))
}

func quartile(values []float64, n int) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)*n/4] + sorted[((len(sorted)-1)*n+3)/4]) / 2
}

// Ratios divides two lists round by round. Only values of one round can be compared, because a machine's speed drifts between rounds.
func Ratios(above, below []float64) []float64 {
	ratios := make([]float64, len(above))
	for i := range ratios {
		ratios[i] = above[i] / below[i]
	}
	return ratios
}
