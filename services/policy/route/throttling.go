package route

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// leastSlowdown is the least that a throttled GPU counts as, since its clock swings and may fall further.
const leastSlowdown = 2

// Slowdown returns the factor by which a worker's work counts, going by its most throttled GPU. It is 1 if none is throttled.
func Slowdown(w *batonv1.Worker) float64 {
	slowdown := 1.0
	for _, g := range w.GetGpus() {
		if !g.GetThrottled() {
			continue
		}
		slowdown = max(slowdown, leastSlowdown)
		if g.GetSmClockHertz() > 0 {
			slowdown = max(slowdown, g.GetMaxSmClockHertz()/g.GetSmClockHertz())
		}
	}
	return slowdown
}
