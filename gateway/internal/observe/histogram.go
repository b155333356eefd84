package observe

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// exemplarAge is how old a bucket's exemplar must be before it is replaced. A sample with an exemplar costs ten times as much as a plain
// sample, and a scrape sees only the latest exemplar.
const exemplarAge = time.Second

// histograms are one metric's histograms, for all values of its labels.
type histograms struct {
	vec    *prometheus.HistogramVec
	bounds []float64
}

func (h histograms) with(values ...string) *histogram {
	return &histogram{h.vec.WithLabelValues(values...), h.bounds, make([]atomic.Int64, len(h.bounds)+1)}
}

type histogram struct {
	observer prometheus.Observer
	bounds   []float64
	// renewed has when each bucket got its exemplar, in Unix nanoseconds.
	renewed []atomic.Int64
}

func (h *histogram) observe(now time.Time, seconds float64, of *Request) {
	// A scan of so few bounds is quicker than a binary search.
	bucket := 0
	for bucket < len(h.bounds) && h.bounds[bucket] < seconds {
		bucket++
	}
	renewed := &h.renewed[bucket]
	if age := time.Duration(now.UnixNano() - renewed.Load()); age.Abs() < exemplarAge {
		h.observer.Observe(seconds)
		return
	}
	renewed.Store(now.UnixNano())
	h.observer.(prometheus.ExemplarObserver).ObserveWithExemplar(seconds, of.exemplar())
}
