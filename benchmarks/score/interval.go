package score

import (
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"github.com/baton/baton/services/telemetry/stats"
)

// Interval is an estimate with its 95% confidence interval, if it has one.
type Interval struct {
	Value float64  `json:"value"`
	Low   *float64 `json:"low,omitempty"`
	High  *float64 `json:"high,omitempty"`
}

// Above reports whether all of it is above a value.
func (i Interval) Above(value float64) bool { return i.Low != nil && *i.Low > value }

// Below reports whether all of it is below a value.
func (i Interval) Below(value float64) bool { return i.High != nil && *i.High < value }

// Mean is of independent repeats, by Student's t. One repeat gives no interval.
func Mean(values []float64) Interval {
	mean, deviation := stat.MeanStdDev(values, nil)
	if len(values) < 2 {
		return Interval{Value: mean}
	}
	n := float64(len(values))
	margin := distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile(0.975) * deviation / math.Sqrt(n)
	return Interval{mean, new(mean - margin), new(mean + margin)}
}

// Statistic is a figure of a run's samples. It is NaN if they have none.
type Statistic func([]Sample) float64

// Percentile is by nearest rank.
func (m Measure) Percentile(percent int) Statistic {
	return func(samples []Sample) float64 {
		values := m.of(samples)
		if len(values) == 0 {
			return math.NaN()
		}
		slices.Sort(values)
		return stats.Rank(values, percent)
	}
}

// leastSamples is how many a bootstrap needs to say anything.
const leastSamples = 5

// Change estimates after minus before from one run of each. It resamples runs of neighbours, since requests
// that queue together are slow together.
func Change(before, after []Sample, of Statistic) Interval {
	const budget, fewest, most = 4_000_000, 80, 1000
	change := Interval{Value: of(after) - of(before)}
	if min(len(before), len(after)) < leastSamples {
		return change
	}
	random, room := rand.New(rand.NewPCG(1, 1)), make([]Sample, max(len(before), len(after)))
	redraw := func(samples []Sample) float64 {
		block, at := int(math.Round(math.Cbrt(float64(len(samples))))), 0
		for i := range samples {
			at++
			if i%block == 0 {
				at = random.IntN(len(samples))
			}
			room[i] = samples[at%len(samples)]
		}
		return of(room[:len(samples)])
	}
	var changes []float64
	for range min(most, max(fewest, budget/len(room))) {
		if c := redraw(after) - redraw(before); !math.IsNaN(c) {
			changes = append(changes, c)
		}
	}
	slices.Sort(changes)
	if len(changes) > 0 {
		change.Low, change.High = new(stat.Quantile(0.025, stat.Empirical, changes, nil)), new(stat.Quantile(0.975, stat.Empirical, changes, nil))
	}
	return change
}
