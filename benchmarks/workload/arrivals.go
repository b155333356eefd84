package workload

import (
	"cmp"
	"math/rand/v2"
	"time"

	"gonum.org/v1/gonum/stat/distuv"
)

// schedule stretches the arrivals so that their mean rate is exactly the one asked for.
func (s *Source) schedule(random *rand.Rand, requests []Request, rate float64) {
	times, stretch := make([]float64, len(requests)), 1/cmp.Or(s.Speed, 1)
	own := s.timed && (rate == 0 || Rate(requests) > 0)
	for i := 1; i < len(times); i++ {
		switch {
		case own:
			times[i] = requests[i].At.Seconds()
		case rate == 0:
		case s.Burst == 0:
			times[i] = float64(i)
		default:
			times[i] = times[i-1] + distuv.Gamma{Alpha: 1 / (s.Burst * s.Burst), Beta: 1, Src: random}.Rand()
		}
	}
	if span := times[len(times)-1]; rate > 0 && span > 0 {
		stretch = float64(len(times)-1) / rate / span
	}
	const longest = 100 * 365 * 24 * time.Hour
	for i, at := range times {
		requests[i].At = time.Duration(min(at*stretch, longest.Seconds()) * float64(time.Second))
	}
}
