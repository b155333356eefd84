package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/term/progress"
)

const (
	// usualRequests is a run's length, unless the workload has one. A closed loop gives each client at least usualEach.
	usualRequests, usualEach = 50, 4
	// A search's runs last for searchSeconds, so that a high rate is more than one burst.
	searchSeconds, mostSearchRequests = 30, 100_000
	maxRuns                           = 100
	searchPrecision                   = 0.05
)

// Schedule says which runs are made of a workload, and how they are judged.
type Schedule struct {
	// Rates are open loops. With none, a trace is replayed, unless Concurrency asks for a closed loop.
	Rates []float64 `json:"rates,omitempty"`
	// Concurrency also bounds an open loop, where the wait that it causes counts as the request's.
	Concurrency int `json:"concurrency,omitempty"`
	// Search looks for the goodput in up to SearchRuns runs, beginning with the Rates.
	Search     bool `json:"goodput"`
	SearchRuns int  `json:"goodput_runs"`
	// Objectives has at least one. The first is the one that a run's attainment is for.
	Objectives []score.Objective `json:"objectives"`
	Warmup     int               `json:"warmup"`
	// SkipIdle moves an open loop's schedule on whenever nothing is in flight.
	SkipIdle bool `json:"skip_idle"`
	// WarmCache sends the seed's own prompts, once before they count. Otherwise each run's prompts begin differently.
	WarmCache      bool    `json:"warm_cache"`
	TimeoutSeconds float64 `json:"timeout_s"`
}

// Check finds what is out of range.
func (s Schedule) Check() error {
	var faults []error
	for _, rate := range s.Rates {
		faults = append(faults, workload.CheckRate(rate))
	}
	for _, o := range s.Objectives {
		faults = append(faults, o.Check())
	}
	switch {
	case s.Concurrency < 0 || s.Concurrency > maxInFlight:
		return fmt.Errorf("--concurrency must be 1 to %d", maxInFlight)
	case s.TimeoutSeconds <= 0 || s.Warmup < 0:
		return errors.New("--timeout must be above 0, and --warmup 0 or more")
	case s.SearchRuns < 2 || max(s.SearchRuns, len(s.Rates)) > maxRuns:
		return fmt.Errorf("--goodput-runs must be 2 to %[1]d, and --rate can have up to %[1]d rates", maxRuns)
	case len(slices.Compact(slices.Sorted(slices.Values(s.Rates)))) < len(s.Rates):
		return errors.New("--rate has a rate twice")
	}
	return cmp.Or(faults...)
}

// Next returns the rate of the run that follows those made so far. A rate of 0 is a closed loop or a replay.
func (s Schedule) Next(source *workload.Source, runs []score.Run) (rate float64, more bool) {
	switch {
	case len(runs) < len(s.Rates):
		return s.Rates[len(runs)], true
	case !s.Search:
		return 0, len(runs) == 0
	case len(runs) == 0:
		return cmp.Or(source.ReplayRate(), 1), true
	default:
		return score.Search{Objectives: s.Objectives, Start: runs[0].Rate, Precision: searchPrecision, MaxRuns: s.SearchRuns}.Next(runs)
	}
}

// Turn is one run of a schedule.
type Turn struct {
	Rate   float64
	Repeat int
	// Name begins the line of its progress.
	Name    string
	Display progress.Display
}

func (s Schedule) timeout() time.Duration {
	return time.Duration(s.TimeoutSeconds * float64(time.Second))
}

// Send makes one run.
func (s Schedule) Send(ctx context.Context, t *Target, source *workload.Source, turn Turn) (score.Run, error) {
	l := loop{Schedule: s, open: turn.Rate > 0 || source.Timed() && s.Concurrency == 0}
	count := usualRequests
	if s.Search && source.Trace == "" {
		count = max(count, int(min(mostSearchRequests, turn.Rate*searchSeconds)))
	}
	if !l.open {
		l.Concurrency, l.duration = max(1, s.Concurrency), time.Duration(source.Seconds*float64(time.Second))
		count = max(count, usualEach*l.Concurrency)
		if l.duration > 0 {
			// It ends by the clock, and not by a trace's own times.
			untimed := *source
			untimed.Seconds, source, count = 0, &untimed, workload.MaxRequests
		}
	}
	requests, rate := source.Generate(turn.Rate, turn.Repeat, count), turn.Rate
	if l.open && rate == 0 {
		rate = workload.Rate(requests)
	}
	label := strings.TrimSpace(turn.Name + " " + Describe(rate, l.Concurrency))
	if s.WarmCache {
		if _, err := l.run(ctx, t, requests, turn.Display.Count(label+", to warm the caches", len(requests), "requests")); err != nil {
			return score.Run{}, err
		}
	} else {
		l.salt = freshSalt()
	}
	total := len(requests)
	if l.duration > 0 && source.Requests == 0 {
		total = -1
	}
	run, err := l.run(ctx, t, requests, turn.Display.Count(label, total, "requests"))
	run.Rate = rate
	return run, err
}

// Describe names a load.
func Describe(rate float64, concurrency int) string {
	switch {
	case rate > 0 && concurrency > 0:
		return fmt.Sprintf("%.4g requests/s, %d at a time", rate, concurrency)
	case rate > 0:
		return fmt.Sprintf("%.4g requests/s", rate)
	case concurrency > 0:
		return fmt.Sprintf("concurrency %d", concurrency)
	default:
		return "one burst"
	}
}
