package stats

import (
	"iter"
	"time"

	"github.com/DataDog/sketches-go/ddsketch/mapping"
	"github.com/DataDog/sketches-go/ddsketch/store"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// relativeError is how far a Histogram's percentile may be from the exact one.
const relativeError = 0.005

// buckets numbers the buckets of a DDSketch, for nanoseconds, and needs no logarithm to do so.
// The only error is for an accuracy outside 0 to 1.
var buckets, _ = mapping.NewLinearlyInterpolatedMapping(relativeError)

// Histogram counts any number of latencies in a few kilobytes, and merges with others at no loss. Its zero value is empty.
// It is not safe for concurrent use, even by readers.
type Histogram struct {
	// counts is by bucket. The library's own DDSketch type would add four calls through interfaces to each token's cost.
	counts            *store.BufferedPaginatedStore
	count             int
	shortest, longest time.Duration
}

// widen prepares for more samples that lie in the given range.
func (h *Histogram) widen(shortest, longest time.Duration) {
	if h.counts == nil {
		h.counts = store.NewBufferedPaginatedStore()
		h.shortest = shortest
	}
	h.shortest = min(h.shortest, shortest)
	h.longest = max(h.longest, longest)
}

// Add counts one sample.
func (h *Histogram) Add(sample time.Duration) {
	h.widen(sample, sample)
	h.count++
	h.counts.Add(buckets.Index(float64(max(1, sample))))
}

// Merge counts another histogram's samples too.
func (h *Histogram) Merge(other *Histogram) {
	if other.count == 0 {
		return
	}
	h.widen(other.shortest, other.longest)
	h.count += other.count
	h.counts.MergeWith(other.counts)
}

// Count returns the number of samples.
func (h *Histogram) Count() int { return h.count }

// Range returns the exact shortest and longest sample.
func (h *Histogram) Range() (shortest, longest time.Duration) { return h.shortest, h.longest }

func (h *Histogram) middleOf(bucket int) time.Duration {
	return min(max(h.shortest, time.Duration(buckets.Value(bucket))), h.longest)
}

// Buckets yields the middle and the count of each bucket that has samples.
func (h *Histogram) Buckets() iter.Seq2[time.Duration, int] {
	return func(yield func(time.Duration, int) bool) {
		if h.count > 0 {
			h.counts.ForEach(func(bucket int, count float64) (stop bool) { return !yield(h.middleOf(bucket), int(count)) })
		}
	}
}

// Percentiles is like the function of that name, to within 0.5%.
func (h *Histogram) Percentiles() *batonv1.Percentiles {
	if h.count == 0 {
		return nil
	}
	return percentiles(func(percent int) time.Duration {
		index := rankIndex(h.count, percent)
		if index == h.count-1 {
			return h.longest
		}
		return h.middleOf(h.counts.KeyAtRank(float64(index)))
	})
}
