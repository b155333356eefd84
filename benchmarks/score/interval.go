package score

import (
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"
)

// Interval is an estimate with its 95% confidence interval, if it has one.
type Interval struct {
	Value float64  `json:"value"`
	Low   *float64 `json:"low,omitempty"`
	High  *float64 `json:"high,omitempty"`
}

// Above reports whether the whole confidence interval is above a value.
func (i Interval) Above(value float64) bool { return i.Low != nil && *i.Low > value }

// Below reports whether the whole confidence interval is below a value.
func (i Interval) Below(value float64) bool { return i.High != nil && *i.High < value }

// Within cuts the confidence interval to the values that the figure can have. Student's t knows no such bounds.
func (i Interval) Within(lowest, highest float64) Interval {
	if i.Low == nil {
		return i
	}
	return Interval{i.Value, new(max(lowest, *i.Low)), new(min(highest, *i.High))}
}

// Mean returns the mean of independent repeats, with an interval from Student's t. A single repeat gives no interval.
func Mean(values []float64) Interval {
	mean, deviation := stat.MeanStdDev(values, nil)
	if len(values) < 2 {
		return Interval{Value: mean}
	}
	n := float64(len(values))
	margin := distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile(0.975) * deviation / math.Sqrt(n)
	return Interval{mean, new(mean - margin), new(mean + margin)}
}

// Statistic computes one figure from a run's samples. It returns NaN if they do not have that figure.
type Statistic func([]Sample) float64

// minBootstrapSamples is the fewest samples from which a bootstrap gives a meaningful interval.
const minBootstrapSamples = 5

// Change estimates by how much a statistic rose from one run to another. Its interval comes from a block bootstrap,
// which resamples blocks of consecutive requests, because requests that queue together are slow together.
func Change(before, after []Sample, of Statistic) Interval {
	// The number of resamples is what fits a budget of drawn samples, within these bounds.
	const budget, minResamples, maxResamples = 4_000_000, 80, 1000
	change := Interval{Value: of(after) - of(before)}
	if min(len(before), len(after)) < minBootstrapSamples {
		return change
	}
	random := rand.New(rand.NewPCG(1, 1))
	buffer := make([]Sample, max(len(before), len(after)))
	resample := func(samples []Sample) []Sample {
		blockLength := int(math.Round(math.Cbrt(float64(len(samples)))))
		at := 0
		for i := range samples {
			at++
			if i%blockLength == 0 {
				at = random.IntN(len(samples))
			}
			buffer[i] = samples[at%len(samples)]
		}
		return buffer[:len(samples)]
	}
	var changes []float64
	for range min(maxResamples, max(minResamples, budget/len(buffer))) {
		resampledAfter := of(resample(after))
		resampledBefore := of(resample(before))
		if c := resampledAfter - resampledBefore; !math.IsNaN(c) {
			changes = append(changes, c)
		}
	}
	slices.Sort(changes)
	if len(changes) > 0 {
		change.Low = new(stat.Quantile(0.025, stat.Empirical, changes, nil))
		change.High = new(stat.Quantile(0.975, stat.Empirical, changes, nil))
	}
	return change
}
