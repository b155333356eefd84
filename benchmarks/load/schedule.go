package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/term/progress"
)

const (
	// defaultRequests is a run's length if the workload gives none. A closed loop sends at least minPerClient for each client.
	defaultRequests = 50
	minPerClient    = 4
	// A goodput search's runs last for searchSeconds, within maxSearchRequests, so that a high rate is more than a single burst.
	searchSeconds     = 30
	maxSearchRequests = 100_000
	searchPrecision   = 0.05
	maxRuns           = 100
)

// Schedule says which runs are made of a workload, and how they are scored.
type Schedule struct {
	// Rates has one open loop's rate for each run. Without any, a timed trace is replayed unless Concurrency is set,
	// and any other workload runs in a closed loop.
	Rates []float64 `json:"rates,omitempty"`
	// Concurrency is a closed loop's number of clients. It also bounds an open loop, where the wait counts toward a request's latency.
	Concurrency int `json:"concurrency,omitempty"`
	// Search looks for the goodput in up to SearchRuns runs, beginning with the Rates.
	Search     bool `json:"goodput"`
	SearchRuns int  `json:"goodput_runs"`
	// Objectives has at least one objective. A run's attainment is for the first.
	Objectives []score.Objective `json:"objectives"`
	Warmup     int               `json:"warmup"`
	// SkipIdle is as in Loop.
	SkipIdle bool `json:"skip_idle"`
	// WarmCache sends each run's prompts once before the run, without a salt. Otherwise each run gets a new salt, so caches are cold.
	WarmCache      bool    `json:"warm_cache"`
	TimeoutSeconds float64 `json:"timeout_s"`
}

// Check reports a setting that is out of range.
func (s Schedule) Check() error {
	var errs []error
	for _, rate := range s.Rates {
		errs = append(errs, workload.CheckRate(rate))
	}
	for _, o := range s.Objectives {
		errs = append(errs, o.Check())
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
	return cmp.Or(errs...)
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

func (s Schedule) timeout() time.Duration {
	return time.Duration(s.TimeoutSeconds * float64(time.Second))
}

// newSalt never returns 0, which means no salt.
func newSalt() uint64 { return rand.Uint64() | 1 }

// WarmUp decides the target's API if that is Auto, and sends a few requests one after another, with prompts that no run will have.
// It returns their mean time. It fails only if the runs would fail too.
func (s Schedule) WarmUp(ctx context.Context, t *Target, source *workload.Source, display progress.Display) (time.Duration, error) {
	requests := source.Generate(0, 0, defaultRequests)
	if t.API != Auto {
		return s.sendWarmUp(ctx, t, requests, false, display)
	}
	if !source.HasText() {
		t.API = Completions
		mean, err := s.sendWarmUp(ctx, t, requests, true, display)
		if !errors.Is(err, errNoRoute) {
			return mean, err
		}
		display.Say("The server has no completions route, so prompts go to its chat route as text.")
	}
	t.API = Chat
	return s.sendWarmUp(ctx, t, requests, false, display)
}

var errNoRoute = errors.New("the server does not have the route")

// sendWarmUp sends the warm-up requests. With probing set, it returns errNoRoute if the server lacks the route of the target's API.
func (s Schedule) sendWarmUp(
	ctx context.Context, t *Target, requests []workload.Request, probing bool, display progress.Display,
) (mean time.Duration, _ error) {
	for i := range s.Warmup {
		request := requests[i%len(requests)]
		if i == 0 {
			// Only the first request's failure is fatal, so it has the shortest prompt, which is the likeliest to fit the context.
			request = slices.MinFunc(requests, func(a, b workload.Request) int { return a.Input - b.Input })
		}
		began := time.Now()
		_, err := t.prepare(request, newSalt()).withTimeout(ctx, s.timeout())
		mean += time.Since(began) / time.Duration(s.Warmup)
		failure, _ := errors.AsType[requestError](err)
		switch {
		case ctx.Err() != nil:
			return 0, context.Cause(ctx)
		case failure.noRoute && probing:
			return 0, errNoRoute
		case failure.permanent && i == 0:
			advice := ""
			if t.Workers == nil {
				advice = "; a server that takes no token ids needs --api chat, and one that refuses ignore_eos needs --no-ignore-eos"
			}
			return 0, fmt.Errorf("the first request to %s failed: %w%s", t.Address, err, advice)
		case err != nil:
			display.Say("A warm-up request failed: " + err.Error())
		}
	}
	return mean, nil
}

// RunOptions are what differs between the runs of one schedule.
type RunOptions struct {
	// Rate is as Next returns it.
	Rate float64
	// Repeat chooses the workload's random draws.
	Repeat int
	// Name begins the run's progress line on the Display.
	Name    string
	Display progress.Display
}

// Run sends one run's requests and scores them. If ctx ends first, it returns the requests that were complete, and the cause.
func (s Schedule) Run(ctx context.Context, t *Target, source *workload.Source, o RunOptions) (score.Run, error) {
	loop, requests := s.loopFor(source, o)
	run := score.Run{Rate: o.Rate, Concurrency: loop.Concurrency}
	if loop.Arrival != nil && run.Rate == 0 {
		run.Rate = workload.Rate(requests)
	}
	if loop.Arrival != nil && source.HasConversations() {
		run.StartingSeconds = requests[len(requests)-1].At.Seconds()
	}
	label := strings.TrimSpace(o.Name + " " + Describe(run.Rate, run.Concurrency))

	salt := newSalt()
	if s.WarmCache {
		salt = 0
	}
	send := &sender{
		prepare:  func(r workload.Request) call { return t.prepare(r, salt) },
		timeout:  s.timeout(),
		duration: time.Duration(source.Seconds * float64(time.Second)),
		capped:   s.Concurrency > 0,
	}
	if s.WarmCache {
		task := o.Display.Count(label+", to warm the caches", len(requests), "requests")
		if _, err := send.all(ctx, loop, requests, task); err != nil {
			return score.Run{}, err
		}
	}
	total := len(requests)
	if loop.Duration > 0 && source.Requests == 0 {
		total = -1
	}
	task := o.Display.Count(label, total, "requests")
	samples, err := send.all(ctx, loop, requests, task)
	run.Samples = samples
	run.Summary = score.Summarize(samples, s.Objectives[0])
	// The gaps take most of a run's memory, and only the summary needs them.
	for i := range run.Samples {
		run.Samples[i].Gaps = nil
	}
	return run, err
}

// loopFor generates a run's requests, and the loop that starts their conversations.
func (s Schedule) loopFor(source *workload.Source, o RunOptions) (Loop, []workload.Request) {
	count := defaultRequests
	if s.Search && source.Trace == "" {
		count = max(count, int(min(maxSearchRequests, o.Rate*searchSeconds)))
	}
	replays := source.Timed() && s.Concurrency == 0
	if o.Rate > 0 || replays {
		requests := source.Generate(o.Rate, o.Repeat, count)
		starts := workload.Starts(requests)
		arrival := func(i int) time.Duration { return requests[starts[i]].At }
		return Loop{Requests: len(starts), Arrival: arrival, Concurrency: s.Concurrency, SkipIdle: s.SkipIdle}, requests
	}
	loop := Loop{Concurrency: max(1, s.Concurrency), Duration: time.Duration(source.Seconds * float64(time.Second))}
	count = max(count, minPerClient*loop.Concurrency)
	if loop.Duration > 0 {
		// The clock ends a closed loop, so the source must not also cut a trace where its own timestamps pass the duration.
		uncut := *source
		uncut.Seconds = 0
		source = &uncut
		count = workload.MaxRequests
	}
	requests := source.Generate(0, o.Repeat, count)
	loop.Requests = len(workload.Starts(requests))
	return loop, requests
}

// Describe names a run's load, as in "2 requests/s" or "concurrency 4".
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
