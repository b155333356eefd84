package meter

import "time"

// pauses times the parts into which pauses cut a Compute, to predict each next part.
type pauses struct {
	pause func(next float64)
	// latest are the seconds of the last two parts, the older first.
	latest [2]float64
	// resumed is when the latest pause ended, and total is the time of all pauses in the current Compute.
	resumed time.Time
	total   time.Duration
}

// beforeCompute pauses ahead of a Compute whose parts are predicted to take so many seconds each.
func (p *pauses) beforeCompute(part float64) {
	p.pause(part)
	p.latest = [2]float64{part, part}
	p.resumed = time.Now()
	p.total = 0
}

func (p *pauses) betweenLayers() {
	began := time.Now()
	p.latest = [2]float64{p.latest[1], began.Sub(p.resumed).Seconds()}
	// Attention and feed-forward parts alternate, so the next part is like the one before the last.
	p.pause(p.latest[0])
	p.resumed = time.Now()
	p.total += p.resumed.Sub(began)
}
