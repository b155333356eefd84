package observe

import (
	"cmp"
	"math"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/telemetry/stats"
)

// The windows that Activity looks back over.
const (
	DefaultWindow = 5 * time.Minute
	LongestWindow = 15 * time.Minute
)

const bins = 48

// Activity describes the recent requests of one model and class, for the console. An empty model means all models. With an empty class,
// the lists have every class, and the latencies are those of the busiest class.
func (o *Observer) Activity(model string, class policy.Class, window time.Duration) *batonv1.Activity {
	now := time.Now()
	since := now.Add(-window)
	activity := &batonv1.Activity{WindowSeconds: int32(window.Seconds())}
	matches := func(of string) bool { return model == "" || of == model }
	seriesByClass := map[policy.Class][]*series{}
	unanswered := map[policy.Class][]float64{}
	var histories []*history

	o.mu.Lock()
	for l, s := range o.series {
		if matches(l.model) {
			seriesByClass[policy.Class(l.class)] = append(seriesByClass[policy.Class(l.class)], s)
		}
	}
	for r := range o.waiting {
		// Batch requests are meant to wait, so they count only when asked for.
		if matches(r.model) && (class == r.class || class == "" && r.class != policy.Batch) {
			activity.Waiting++
			activity.LongestWaitMs = max(activity.GetLongestWaitMs(), stats.Milliseconds(now.Sub(r.arrival.At)))
		}
	}
	for l, h := range o.finished {
		if own := policy.Class(l.class); matches(l.model) && (class == "" || own == class) {
			histories = append(histories, h)
			unanswered[own] = h.unanswered.appendSince(unanswered[own], since)
		}
	}
	activity.Recent, activity.Slowest = list(histories, since)
	o.mu.Unlock()

	firstsOf := func(class policy.Class) []policy.FirstToken {
		return pool(seriesByClass[class], since, func(s *series) *ring[policy.FirstToken] { return &s.firsts })
	}
	if class == "" {
		class = slices.MaxFunc([]policy.Class{policy.Interactive, policy.Realtime, policy.Batch}, func(a, b policy.Class) int {
			return cmp.Compare(len(firstsOf(a))+len(unanswered[a]), len(firstsOf(b))+len(unanswered[b]))
		})
	}
	firsts := firstsOf(class)
	ttfts := make([]time.Duration, len(firsts))
	for i, first := range firsts {
		ttfts[i] = cost.Duration(first.TTFTMs / 1000).Round(time.Microsecond)
	}
	gaps := pool(seriesByClass[class], since, func(s *series) *ring[time.Duration] { return &s.gaps })
	objective := o.config.Objectives.Of(class)
	activity.Class = string(class)
	activity.Diagnosis = policy.Diagnose(firsts)
	activity.Ttft = distribution(ttfts, len(unanswered[class]), objective.TTFT)
	activity.Itl = distribution(gaps, 0, objective.ITL)
	activity.Unanswered = int32(len(unanswered[class]))
	activity.LongestUnansweredMs = slices.Max(append(unanswered[class], 0))
	return activity
}

// pool merges the samples of several series. It goes back only as far as the ring that reaches back least. A busy route's ring covers less
// time than a rare route's, so the rare route would otherwise weigh too much.
func pool[T any](all []*series, since time.Time, of func(*series) *ring[T]) (values []T) {
	for _, s := range all {
		s.mu.Lock()
		since = of(s).completeSince(since)
		s.mu.Unlock()
	}
	for _, s := range all {
		s.mu.Lock()
		values = of(s).appendSince(values, since)
		s.mu.Unlock()
	}
	return values
}

// distribution returns a histogram on a logarithmic scale, between the powers of ten that enclose the samples and the objective.
// Each unanswered request counts as a miss of the objective.
func distribution(samples []time.Duration, unanswered int, objective time.Duration) *batonv1.Distribution {
	d := &batonv1.Distribution{Count: int32(len(samples)), PercentilesMs: stats.Percentiles(samples)}
	if objective > 0 {
		d.ObjectiveMs = new(stats.Milliseconds(objective))
	}
	if all := len(samples) + unanswered; objective > 0 && all > 0 {
		missed := unanswered
		for _, sample := range samples {
			if sample > objective {
				missed++
			}
		}
		d.Met = new(100*missed <= 5*all)
	}
	if len(samples) == 0 {
		return d
	}
	// The first bin also takes every sample shorter than this many milliseconds, such as the gaps between accepted drafts.
	const shortest = 0.1
	exponent := func(sample time.Duration) float64 { return math.Log10(max(shortest, stats.Milliseconds(sample))) }
	low := math.Floor(exponent(min(slices.Min(samples), cmp.Or(objective, time.Hour))))
	high := math.Floor(exponent(max(slices.Max(samples), objective))) + 1
	for i := range bins + 1 {
		d.BoundsMs = append(d.BoundsMs, math.Pow(10, low+(high-low)*float64(i)/bins))
	}
	d.Bins = make([]int32, bins)
	for _, sample := range samples {
		d.Bins[min(bins-1, int((exponent(sample)-low)/(high-low)*bins))]++
	}
	return d
}
