package route

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// leastSlowdown is what a throttled GPU counts as, since its clock swings and it may get worse.
const leastSlowdown = 2

// Slowdown returns how many times as long a worker's work counts, by its most throttled GPU. It is 1 if none is.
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

// chargeThrottling adds to costs and not to predictions, since workers learn their slower times by themselves.
func (x *route) chargeThrottling(r Request) {
	x.cost += (Slowdown(x.computer.Worker)-1)*(r.weight()+futurePrompts)*x.computer.work +
		(Slowdown(x.decoder.Worker)-1)*(x.decoder.cost+r.weight()*x.decoder.firstStep)
}
