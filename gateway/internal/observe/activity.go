package observe

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	bins = 48
	// wholeIntervals is how many parts a window is drawn in at most, apart from the one that is under way.
	wholeIntervals = 60
)

// survey is the figures of a window, summed in the ways that an Activity needs.
type survey struct {
	calendar calendar
	now      time.Time
	// starts has the first period of each interval, and then the period after the last.
	starts []int

	byModelClass map[modelClass]*figures
	byClass      map[policy.Class]*figures
	intervals    map[policy.Class][]figures
}

func newSurvey(c calendar, now time.Time, window time.Duration) *survey {
	s := &survey{
		calendar: c, now: now,
		byModelClass: map[modelClass]*figures{}, byClass: map[policy.Class]*figures{}, intervals: map[policy.Class][]figures{},
	}
	first, last := c.periodAt(now.Add(-window)), c.periodAt(now)
	// Intervals begin at multiples of their length, so that a chart's points keep their values as the window moves on.
	length := int((window + wholeIntervals*period - 1) / (wholeIntervals * period))
	for number := first; number <= last; number++ {
		if number == first || number%length == 0 {
			s.starts = append(s.starts, number)
		}
	}
	s.starts = append(s.starts, last+1)
	return s
}

func (s *survey) since() time.Time { return s.calendar.startOf(s.starts[0]) }

// read returns a series' figures for each interval, and their sum.
func (s *survey) read(series *timeSeries) (intervals []figures, sum *figures) {
	intervals, sum = make([]figures, len(s.starts)-1), new(figures)
	for i := range intervals {
		for number := s.starts[i]; number < s.starts[i+1]; number++ {
			series.mergeInto(&intervals[i], number)
		}
		sum.merge(&intervals[i])
	}
	return intervals, sum
}

func (s *survey) add(of modelClass, intervals []figures, sum *figures) {
	s.byModelClass[of] = sum
	if s.byClass[of.class] == nil {
		s.byClass[of.class] = new(figures)
		s.intervals[of.class] = make([]figures, len(intervals))
	}
	s.byClass[of.class].merge(sum)
	for i := range intervals {
		s.intervals[of.class][i].merge(&intervals[i])
	}
}

func (s *survey) of(class policy.Class) *figures { return cmp.Or(s.byClass[class], new(figures)) }

// keys returns what each key has used in all classes.
func (s *survey) keys() map[string]policy.KeyUse {
	var sum figures
	for _, f := range s.byClass {
		for key, use := range f.keys {
			sum.addUse(key, use)
		}
	}
	return sum.keys
}

func (s *survey) busiestClass() policy.Class {
	requests := func(class policy.Class) int { return s.of(class).ttft.Count() + s.of(class).unanswered }
	return slices.MaxFunc([]policy.Class{policy.Interactive, policy.Realtime, policy.Batch}, func(a, b policy.Class) int {
		return cmp.Compare(requests(a), requests(b))
	})
}

func (s *survey) describe(class policy.Class, objective policy.Objective, workers []*batonv1.Worker) *batonv1.ClassActivity {
	f := s.of(class)
	described := &batonv1.ClassActivity{
		Class: string(class), Requests: f.counts.proto(),
		Ttft: distribution(&f.ttft, f.unanswered, objective.TTFT), Itl: distribution(&f.itl, 0, objective.ITL),
		Diagnosis: policy.Diagnose(&f.firsts, policy.Circumstances{Objective: objective.TTFT, Workers: workers, Keys: s.keys()}),
	}
	for i := range s.intervals[class] {
		part := &s.intervals[class][i]
		start, end := s.calendar.startOf(s.starts[i]), s.calendar.startOf(s.starts[i+1])
		described.Intervals = append(described.Intervals, &batonv1.ActivityInterval{
			Start: timestamppb.New(start), Seconds: min(end.Sub(start), s.now.Sub(start)).Seconds(),
			TtftMs: part.ttft.Percentiles(), ItlMs: part.itl.Percentiles(), Requests: part.counts.proto(),
		})
	}
	return described
}

// Activity describes a window of time for the console and for `baton status`. An empty model means all models.
// The class selects only the message's older fields: if it is empty, the lists have every class, and the latencies are the busiest one's.
func (o *Observer) Activity(model string, class policy.Class, window time.Duration) *batonv1.Activity {
	s := newSurvey(o.calendar, time.Now(), window)
	o.mu.Lock()
	all := maps.Clone(o.timeSeries)
	o.mu.Unlock()
	models := o.fleet.models()
	for of, series := range all {
		intervals, sum := s.read(series)
		if sum.isEmpty() {
			continue
		}
		if of.model != "" {
			models = append(models, of.model)
		}
		if of.isOf(model) {
			s.add(of, intervals, sum)
		}
	}
	slices.Sort(models)

	workers := o.fleet.workersOf(model)
	chosen := cmp.Or(class, s.busiestClass())
	described := s.describe(chosen, o.config.Objectives.Of(chosen), workers)
	query := &batonv1.ListRequestsRequest{Model: model, Class: string(class), WindowSeconds: int32(window.Seconds())}
	a := &batonv1.Activity{
		Class: string(chosen), WindowSeconds: query.GetWindowSeconds(), Since: timestamppb.New(s.since()), Until: timestamppb.New(s.now),
		Ttft: described.GetTtft(), Itl: described.GetItl(), Diagnosis: described.GetDiagnosis(),
		Unanswered: int32(s.of(chosen).unanswered), LongestUnansweredMs: s.of(chosen).longestUnansweredMs,
		Recent: o.Requests(query).GetRequests(), WorkerEvents: o.fleet.eventsSince(model, s.since()), Models: slices.Compact(models),
	}
	query.Slowest = true
	a.Slowest = o.Requests(query).GetRequests()
	for _, each := range policy.Classes() {
		if s.byClass[each] != nil {
			a.Classes = append(a.Classes, s.describe(each, o.config.Objectives.Of(each), workers))
		}
	}
	if s.byClass[""] != nil {
		a.Classes = append(a.Classes, s.describe("", policy.Objective{}, nil))
	}
	overdue := o.countWaiting(a, model, class, s.now)
	a.Findings = worstFirst(unservedFindings(o.fleet.unserved(model, s.since())), overdue.findings(),
		resultFindings(s.byModelClass), latencyFindings(s.byModelClass, o.config.Objectives), workerFindings(a.GetWorkerEvents()))
	return a
}

// countWaiting fills in the requests that have no token yet, and returns those of any class whose first token is overdue.
func (o *Observer) countWaiting(a *batonv1.Activity, model string, class policy.Class, now time.Time) (overdue overdueRequests) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for r := range o.waiting {
		if model != "" && model != r.model {
			continue
		}
		waited := now.Sub(r.arrival.At)
		// Batch requests are meant to wait, so they count only when asked for.
		if class == r.class || class == "" && r.class != policy.Batch {
			a.Waiting++
			a.LongestWaitMs = max(a.GetLongestWaitMs(), stats.Milliseconds(waited))
		}
		if waited > r.objective().TTFT {
			overdue.count++
			overdue.longest = max(overdue.longest, waited)
		}
	}
	return overdue
}

// meetsObjective reports whether at most 5% were late.
func meetsObjective(late, all int) bool { return 100*late <= 5*all }

// distribution returns a histogram on a logarithmic scale, between the powers of ten that enclose the samples and the objective.
// Each unanswered request counts as a miss of the objective.
func distribution(samples *latencies, unanswered int, objective time.Duration) *batonv1.Distribution {
	d := &batonv1.Distribution{Count: saturated(samples.Count()), PercentilesMs: samples.Percentiles()}
	if objective > 0 {
		d.ObjectiveMs = new(stats.Milliseconds(objective))
	}
	if all := samples.Count() + unanswered; objective > 0 && all > 0 {
		d.Met = new(meetsObjective(samples.late+unanswered, all))
	}
	if samples.Count() == 0 {
		return d
	}
	// The first bin also takes every sample shorter than this many milliseconds, such as the gaps between accepted drafts.
	const floorMs = 0.1
	exponent := func(sample time.Duration) float64 { return math.Log10(max(floorMs, stats.Milliseconds(sample))) }
	shortest, longest := samples.Range()
	low := math.Floor(exponent(min(shortest, cmp.Or(objective, time.Hour))))
	high := math.Floor(exponent(max(longest, objective))) + 1
	for i := range bins + 1 {
		d.BoundsMs = append(d.BoundsMs, math.Pow(10, low+(high-low)*float64(i)/bins))
	}
	d.Bins = make([]int32, bins)
	for sample, count := range samples.Buckets() {
		bin := &d.Bins[min(bins-1, int((exponent(sample)-low)/(high-low)*bins))]
		*bin = saturated(int(*bin) + count)
	}
	return d
}

func saturated(count int) int32 { return int32(min(count, math.MaxInt32)) }
