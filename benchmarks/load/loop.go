package load

import (
	"cmp"
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxInFlight bounds an open loop that sets no Concurrency.
	maxInFlight = 20_000
	// lookAhead is how many requests are prepared before they are due, so that building a long prompt delays none of them.
	lookAhead = 64
	// Go's timers wake up to a millisecond late, which would count as the server's time. So they are not used for the last stretch.
	lastStretch = 2 * time.Millisecond
)

// Loop says when the requests of one run are sent.
type Loop struct {
	// Requests is the most that are sent.
	Requests int
	// Arrival, if set, makes an open loop: request i is sent that long after the start, whatever became of the others.
	// Without it the loop is closed: a request is sent whenever fewer than Concurrency are in flight.
	Arrival func(i int) time.Duration
	// Concurrency is the most requests in flight. A closed loop needs it. In an open loop, a request that it holds up is late.
	Concurrency int
	// Duration, if set, is the time after which a closed loop sends no more requests.
	Duration time.Duration
	// SkipIdle moves an open loop's schedule forward whenever nothing is in flight.
	SkipIdle bool
}

// Dispatch tells a request when it was due.
type Dispatch struct {
	// Arrival is the moment from which the request's latencies count. It lies in the past if the request is late.
	Arrival time.Time
	// Scheduled is the arrival's place in the schedule: its time since the start, including any idle time that was skipped.
	Scheduled time.Duration
	// Late is how long after the arrival the request was sent.
	Late time.Duration
}

// Send sends one prepared request and waits for its end. An error ends the whole run,
// so a failure that is only to be counted belongs in the Result.
type Send[Result any] func(context.Context, Dispatch) (Result, error)

// Drive is the load generator. It calls prepare for each request, in order and ahead of time, runs each Send in a goroutine of
// its own when the loop says that it is due, and returns the results in the order of sending.
//
// If ctx ends or a Send fails, Drive cancels the requests in flight. It returns the cause, with the results that were complete by then.
func Drive[Result any](ctx context.Context, loop Loop, prepare func(i int) Send[Result]) ([]Result, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	prepared, stopPreparing := prepareAhead(loop.Requests, prepare)

	// Each request's goroutine fills only its own slot, and the slots are read only after all have ended.
	type slot struct {
		result   Result
		complete bool
	}
	var slots []*slot
	p := newPacer(loop)
	for send := range prepared {
		dispatch, ok := p.awaitTurn(ctx, len(slots))
		if !ok {
			break
		}
		s := new(slot)
		slots = append(slots, s)
		p.start(func() {
			result, err := send(ctx, dispatch)
			if err != nil {
				fail(err)
			}
			*s = slot{result: result, complete: ctx.Err() == nil}
		})
	}
	stopPreparing()
	p.awaitFewerThan(1)

	results := make([]Result, 0, len(slots))
	for _, s := range slots {
		if s.complete {
			results = append(results, s.result)
		}
	}
	return results, context.Cause(ctx)
}

// prepareAhead prepares the first requests before it returns, and so before the run's clock starts. A goroutine prepares the rest,
// and closes the channel after the last. The function stop ends that goroutine and waits for it.
func prepareAhead[Result any](count int, prepare func(i int) Send[Result]) (_ <-chan Send[Result], stop func()) {
	prepared := make(chan Send[Result], lookAhead)
	early := min(lookAhead, count)
	for i := range early {
		prepared <- prepare(i)
	}
	stopped := make(chan struct{})
	var preparing sync.WaitGroup
	preparing.Go(func() {
		defer close(prepared)
		for i := early; i < count; i++ {
			select {
			case prepared <- prepare(i):
			case <-stopped:
				return
			}
		}
	})
	return prepared, func() {
		close(stopped)
		preparing.Wait()
	}
}

// pacer keeps a run's clock and counts its requests in flight. Only the goroutine that runs Drive calls its methods.
type pacer struct {
	Loop
	began time.Time
	// skipped is the idle time that has been cut from the schedule so far.
	skipped  time.Duration
	inFlight int
	// ended gets a value from each request when it ends.
	ended chan struct{}
}

func newPacer(loop Loop) *pacer {
	loop.Concurrency = cmp.Or(loop.Concurrency, maxInFlight)
	return &pacer{Loop: loop, began: time.Now(), ended: make(chan struct{}, loop.Concurrency)}
}

func (p *pacer) start(request func()) {
	p.inFlight++
	go func() {
		request()
		p.ended <- struct{}{}
	}()
}

// awaitFewerThan returns when fewer than limit requests are in flight, and every end so far has been counted.
func (p *pacer) awaitFewerThan(limit int) {
	for p.inFlight >= limit || len(p.ended) > 0 {
		<-p.ended
		p.inFlight--
	}
}

// awaitTurn returns when request i may be sent. It reports false if the run is over.
func (p *pacer) awaitTurn(ctx context.Context, i int) (_ Dispatch, ok bool) {
	if p.Arrival == nil {
		p.awaitFewerThan(p.Concurrency)
		now := time.Now()
		elapsed := now.Sub(p.began)
		hasTime := p.Duration == 0 || elapsed < p.Duration
		return Dispatch{Arrival: now, Scheduled: elapsed}, hasTime && ctx.Err() == nil
	}
	scheduled := p.Arrival(i)
	arrival := p.sleepUntil(ctx, scheduled)
	p.awaitFewerThan(p.Concurrency)
	return Dispatch{Arrival: arrival, Scheduled: scheduled, Late: time.Since(arrival)}, ctx.Err() == nil
}

// sleepUntil waits for a time in the schedule, and returns the moment that it stands for.
func (p *pacer) sleepUntil(ctx context.Context, scheduled time.Duration) time.Time {
	// minIdle is the idle time that SkipIdle keeps, so that a server can finish the work that follows its last answer.
	const minIdle = 100 * time.Millisecond
	for {
		left := time.Until(p.began.Add(scheduled - p.skipped))
		if p.SkipIdle && p.inFlight == 0 && left > minIdle {
			p.skipped += left - minIdle
			left = minIdle
		}
		arrival := p.began.Add(scheduled - p.skipped)
		if left <= lastStretch {
			sleepPrecisely(arrival)
			return arrival
		}
		select {
		case <-time.After(left - lastStretch):
		case <-p.ended:
			p.inFlight--
		case <-ctx.Done():
			return arrival
		}
	}
}

// sleepPrecisely sleeps in the kernel. That blocks a thread and cannot be cancelled, so it suits only short waits.
func sleepPrecisely(until time.Time) {
	for left := time.Until(until); left > 0; left = time.Until(until) {
		timeout := unix.NsecToTimeval(left.Nanoseconds())
		// If a signal interrupts the call, the loop sleeps again.
		_, _ = unix.Select(0, nil, nil, nil, &timeout)
	}
}
