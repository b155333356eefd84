package observe

import (
	"sync"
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

const (
	// period is the span of time whose figures are kept together. A window is a run of whole periods.
	period = 5 * time.Second
	// keptPeriods includes the one that is under way.
	keptPeriods = int(LongestWindow/period) + 1
)

// calendar numbers the periods from the observer's start. It uses the monotonic clock.
type calendar struct{ start time.Time }

func (c calendar) periodAt(t time.Time) int     { return int(max(0, t.Sub(c.start)) / period) }
func (c calendar) startOf(number int) time.Time { return c.start.Add(time.Duration(number) * period) }

// latencies are the samples of TTFT or ITL.
type latencies struct {
	stats.Histogram
	// late counts the samples beyond the objective exactly, which the histogram cannot.
	late int
}

func (l *latencies) add(sample, objective time.Duration) {
	l.Add(sample)
	if objective > 0 && sample > objective {
		l.late++
	}
}

func (l *latencies) merge(other *latencies) {
	l.Merge(&other.Histogram)
	l.late += other.late
}

// counts has the requests that arrived, and those that ended.
type counts struct {
	arrived int
	ended   [resultCount]int
}

func (c *counts) merge(other counts) {
	c.arrived += other.arrived
	for r, count := range other.ended {
		c.ended[r] += count
	}
}

func (c *counts) allEnded() (sum int) {
	for _, count := range c.ended {
		sum += count
	}
	return sum
}

func (c *counts) proto() *batonv1.RequestCounts {
	of := func(r result) int32 { return int32(c.ended[r]) }
	return &batonv1.RequestCounts{
		Arrived: int32(c.arrived), Ok: of(ok), Late: of(late), Cancelled: of(cancelled),
		Invalid: of(invalid), Refused: of(refused), Failed: of(failed),
	}
}

// figures describe the requests of some span of time, in memory that does not grow with their number.
type figures struct {
	ttft, itl latencies
	counts    counts
	firsts    policy.FirstTokens
	// unanswered counts the requests that failed, or were given up late, before their first token.
	unanswered          int
	longestUnansweredMs float64
	// keys is by the names of API keys, which are bounded.
	keys map[string]policy.KeyUse
}

func (f *figures) addUse(key string, more policy.KeyUse) {
	if f.keys == nil {
		f.keys = map[string]policy.KeyUse{}
	}
	use := f.keys[key]
	use.DeviceMs += more.DeviceMs
	use.ComputedTokens += more.ComputedTokens
	f.keys[key] = use
}

func (f *figures) merge(other *figures) {
	f.ttft.merge(&other.ttft)
	f.itl.merge(&other.itl)
	f.counts.merge(other.counts)
	f.firsts.Merge(&other.firsts)
	f.unanswered += other.unanswered
	f.longestUnansweredMs = max(f.longestUnansweredMs, other.longestUnansweredMs)
	for key, use := range other.keys {
		f.addUse(key, use)
	}
}

func (f *figures) isEmpty() bool {
	return f.counts == counts{} && f.ttft.Count()+f.itl.Count() == 0
}

// timeSeries has the figures of one model and class for each period of the longest window. It is safe for concurrent use.
type timeSeries struct {
	calendar  calendar
	objective policy.Objective

	mu sync.Mutex
	// latest is the newest period's figures, and latestEnd is when that period ends.
	latest    *figures
	latestEnd time.Time
	// periods is indexed by a period's number modulo its length.
	periods [keptPeriods]struct {
		number  int
		figures *figures
	}
}

// at returns the figures to add to. The caller holds the lock.
func (s *timeSeries) at(now time.Time) *figures {
	if !now.Before(s.latestEnd) {
		s.beginPeriod(s.calendar.periodAt(now))
	}
	return s.latest
}

func (s *timeSeries) beginPeriod(number int) {
	s.latest = new(figures)
	s.latestEnd = s.calendar.startOf(number + 1)
	p := &s.periods[number%keptPeriods]
	p.number = number
	p.figures = s.latest
}

func (s *timeSeries) addArrival(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.at(now).counts.arrived++
}

func (s *timeSeries) addFirstToken(now time.Time, first policy.FirstToken) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.at(now)
	f.ttft.add(cost.Duration(first.Record.GetTtftMs()/1000).Round(time.Microsecond), s.objective.TTFT)
	f.firsts.Add(first)
}

func (s *timeSeries) addGaps(now time.Time, gaps []time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	itl := &s.at(now).itl
	for _, gap := range gaps {
		itl.add(gap, s.objective.ITL)
	}
}

func (s *timeSeries) addEnd(now time.Time, e *finished) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.at(now)
	f.counts.ended[e.result]++
	if e.unanswered {
		f.unanswered++
		f.longestUnansweredMs = max(f.longestUnansweredMs, e.summary.GetDurationMs())
	}
	if usage := e.summary.GetUsage(); e.summary.GetRecord() != nil {
		computed := usage.GetPromptTokens() - usage.GetCachedTokens()
		f.addUse(e.summary.GetKey(), policy.KeyUse{DeviceMs: e.deviceMs, ComputedTokens: float64(computed)})
	}
}

// mergeInto adds one period's figures to a sum. A reader takes the lock for one period at a time, so that it holds up no token for long.
func (s *timeSeries) mergeInto(sum *figures, number int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.periods[number%keptPeriods]; p.figures != nil && p.number == number {
		sum.merge(p.figures)
	}
}
