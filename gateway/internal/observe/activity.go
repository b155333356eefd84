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
	UsualWindow   = 5 * time.Minute
	LongestWindow = 15 * time.Minute
)

const bins = 48

// Activity describes one class of one model. An empty model is all, and an empty class the busiest.
func (o *Observer) Activity(model string, class policy.Class, window time.Duration) *batonv1.Activity {
	now, activity, byClass := time.Now(), &batonv1.Activity{WindowSeconds: int32(window.Seconds())}, map[policy.Class][]*series{}
	since := now.Add(-window)
	o.mu.Lock()
	for l, s := range o.series {
		if model == "" || l.model == model {
			byClass[policy.Class(l.class)] = append(byClass[policy.Class(l.class)], s)
		}
	}
	for r := range o.waiting {
		if (model == "" || r.model == model) && (class == r.class || class == "" && r.class != policy.Batch) {
			activity.Waiting, activity.LongestWaitMs = activity.GetWaiting()+1, max(activity.GetLongestWaitMs(), stats.Milliseconds(now.Sub(r.arrival.At)))
		}
	}
	var histories []*history
	unanswered := map[policy.Class][]float64{}
	for l, h := range o.finished {
		if own := policy.Class(l.class); (model == "" || l.model == model) && (class == "" || own == class) {
			histories, unanswered[own] = append(histories, h), h.unanswered.appendSince(unanswered[own], since)
		}
	}
	activity.Recent, activity.Slowest = list(histories, since)
	o.mu.Unlock()

	firstsOf := func(class policy.Class) []policy.FirstToken {
		return pool(byClass[class], since, func(s *series) *ring[policy.FirstToken] { return &s.firsts })
	}
	if class == "" {
		class = slices.MaxFunc([]policy.Class{policy.Interactive, policy.Realtime, policy.Batch}, func(a, b policy.Class) int {
			return cmp.Compare(len(firstsOf(a))+len(unanswered[a]), len(firstsOf(b))+len(unanswered[b]))
		})
	}
	firsts, objective := firstsOf(class), o.config.Objectives.Of(class)
	ttfts := make([]time.Duration, len(firsts))
	for i, first := range firsts {
		ttfts[i] = cost.Duration(first.TTFTMs / 1000).Round(time.Microsecond)
	}
	activity.Class, activity.Diagnosis, activity.Ttft = string(class), policy.Diagnose(firsts), distribution(ttfts, len(unanswered[class]), objective.TTFT)
	activity.Unanswered, activity.LongestUnansweredMs = int32(len(unanswered[class])), slices.Max(append(unanswered[class], 0))
	activity.Itl = distribution(pool(byClass[class], since, func(s *series) *ring[time.Duration] { return &s.gaps }), 0, objective.ITL)
	return activity
}

// pool goes back only as far as every ring does, or a rare route would weigh too much.
func pool[T any](all []*series, since time.Time, of func(*series) *ring[T]) (values []T) {
	for _, s := range all {
		s.mu.Lock()
		since = of(s).reach(since)
		s.mu.Unlock()
	}
	for _, s := range all {
		s.mu.Lock()
		values = of(s).appendSince(values, since)
		s.mu.Unlock()
	}
	return values
}

// distribution has bins of equal ratio, between powers of ten that take in the samples and the objective.
func distribution(samples []time.Duration, unanswered int, objective time.Duration) *batonv1.Distribution {
	d := &batonv1.Distribution{Count: int32(len(samples)), PercentilesMs: stats.Percentiles(samples)}
	if objective > 0 {
		d.ObjectiveMs = new(stats.Milliseconds(objective))
	}
	if all, missed := len(samples)+unanswered, unanswered; objective > 0 && all > 0 {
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
	// The first bin also takes what is shorter than this, such as the gaps between accepted drafts.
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
