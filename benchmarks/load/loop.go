package load

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/telemetry/stats"
	"github.com/baton/baton/services/term/progress"
)

const (
	// maxInFlight bounds an open loop. A request that it holds up counts as late.
	maxInFlight = 20_000
	// lookAhead is how many requests are made up before their time.
	lookAhead = 64
)

// loop is how one run is driven.
type loop struct {
	Schedule
	// open sends each request at its arrival. Otherwise each is sent when another ends, until a duration, if set, is over.
	open     bool
	duration time.Duration
	salt     uint64
}

func freshSalt() uint64 { return rand.Uint64() | 1 }

// runner is one run. Only its own goroutine touches it, apart from the samples.
type runner struct {
	loop
	began time.Time
	// skipped is the idle time left out so far.
	skipped  time.Duration
	inFlight int
	ended    chan struct{}
	task     *progress.Task
}

// run has a sample for each request that was sent. If ctx ends first, it returns those that were over, and the cause.
func (l loop) run(ctx context.Context, t *Target, requests []workload.Request, task *progress.Task) (score.Run, error) {
	var group sync.WaitGroup
	preparing, stop := context.WithCancel(ctx)
	calls := make(chan call, lookAhead)
	early := min(lookAhead, len(requests))
	for _, request := range requests[:early] {
		calls <- t.prepare(t.Asking, request, l.salt)
	}
	group.Go(func() {
		defer close(calls)
		for _, request := range requests[early:] {
			select {
			case calls <- t.prepare(t.Asking, request, l.salt):
			case <-preparing.Done():
				return
			}
		}
	})

	samples := make([]*score.Sample, len(requests))
	r := &runner{loop: l, ended: make(chan struct{}, maxInFlight), task: task}
	r.began = time.Now()
	for i, request := range requests {
		send := <-calls
		arrival, late, ok := r.await(ctx, request.At)
		if !ok {
			break
		}
		r.inFlight++
		scheduled := arrival.Sub(r.began) + r.skipped
		group.Go(func() {
			if s := measure(ctx, send, request, arrival, l.timeout()); ctx.Err() == nil {
				s.Scheduled, s.Late = stats.Milliseconds(scheduled), stats.Milliseconds(late)
				samples[i] = &s
			}
			r.ended <- struct{}{}
		})
	}
	stop()
	r.awaitFewer(1)
	group.Wait()
	r.task.End()

	run := score.Run{Concurrency: l.Concurrency}
	for _, s := range samples {
		if s != nil {
			run.Samples = append(run.Samples, *s)
		}
	}
	run.Summary = score.Summarize(run.Samples, l.Objectives[0])
	for i := range run.Samples {
		run.Samples[i].Gaps = nil
	}
	return run, context.Cause(ctx)
}

func (r *runner) countEnd() {
	r.inFlight--
	r.task.Add(1)
}

func (r *runner) awaitFewer(than int) {
	for r.inFlight >= than || len(r.ended) > 0 {
		<-r.ended
		r.countEnd()
	}
}

// await returns when the next request may go, with the time that it counts from, and how late the generator is.
func (r *runner) await(ctx context.Context, at time.Duration) (arrival time.Time, late time.Duration, ok bool) {
	if !r.open {
		r.awaitFewer(r.Concurrency)
		return time.Now(), 0, ctx.Err() == nil && (r.duration == 0 || time.Since(r.began) < r.duration)
	}
	arrival = r.sleepUntil(ctx, at)
	r.awaitFewer(cmp.Or(r.Concurrency, maxInFlight))
	if r.Concurrency == 0 {
		late = time.Since(arrival)
	}
	return arrival, late, ctx.Err() == nil
}

func (r *runner) sleepUntil(ctx context.Context, at time.Duration) time.Time {
	const (
		// rest lets a server finish what follows its last answer.
		rest = 100 * time.Millisecond
		// Go's timers wake up to a millisecond late, which would count as the server's time.
		coarse = 2 * time.Millisecond
	)
	for {
		arrival := r.began.Add(at - r.skipped)
		left := time.Until(arrival)
		if r.SkipIdle && r.inFlight == 0 && left > rest {
			r.skipped += left - rest
			arrival, left = arrival.Add(rest-left), rest
		}
		if left <= coarse {
			sleepPrecisely(arrival)
			return arrival
		}
		select {
		case <-time.After(left - coarse):
		case <-r.ended:
			r.countEnd()
		case <-ctx.Done():
			return arrival
		}
	}
}
