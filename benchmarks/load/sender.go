package load

import (
	"context"
	"sync"
	"time"

	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/term/progress"
)

// sender sends one run's requests. The loop starts each conversation, and its turns then follow each other.
// A request that is not a turn is a conversation of its own.
type sender struct {
	prepare func(workload.Request) call
	timeout time.Duration
	// duration, if set, is the time in the schedule after which a conversation sends no further turn.
	duration time.Duration
	// capped is set if the user has bounded the conversations in flight.
	capped bool

	// progress counts the requests as they end, which they do in many goroutines.
	progressMu sync.Mutex
	progress   *progress.Task
}

// turn is a request of a conversation that has started. Its other fields may be read once ended is closed.
type turn struct {
	ended   chan struct{}
	endedAt time.Time
	// sample is nil if the turn was not sent, or was interrupted.
	sample *score.Sample
}

// all returns the samples in the order of the requests. If ctx ends first, it returns those that were complete, and the cause.
func (s *sender) all(ctx context.Context, loop Loop, requests []workload.Request, task *progress.Task) ([]score.Sample, error) {
	s.progress = task
	defer task.End()
	starts := append(workload.Starts(requests), len(requests))
	// The turns are kept here, because Drive would drop the finished turns of an interrupted conversation.
	turns := make([]turn, len(requests))
	_, err := Drive(ctx, loop, func(i int) Send[struct{}] {
		first, end := starts[i], starts[i+1]
		opening := s.prepare(requests[first])
		return func(ctx context.Context, start Dispatch) (struct{}, error) {
			if s.capped {
				// The user asked for this wait, so it is no sign that the generator fell behind.
				start.Late = 0
			}
			s.converse(ctx, requests[first:end], turns[first:end], opening, start)
			return struct{}{}, nil
		}
	})
	var samples []score.Sample
	for _, t := range turns {
		if t.sample != nil {
			samples = append(samples, *t.sample)
		}
	}
	return samples, err
}

// converse sends one conversation, whose first request is prepared as opening, and returns when all its turns have ended.
func (s *sender) converse(ctx context.Context, requests []workload.Request, turns []turn, opening call, start Dispatch) {
	for i := range turns {
		turns[i].ended = make(chan struct{})
	}
	var following sync.WaitGroup
	for i := 1; i < len(turns); i++ {
		following.Go(func() { turns[i].end(s.follow(ctx, requests[i], turns[:i], start)) })
	}
	turns[0].end(s.send(ctx, opening, requests[0], start))
	following.Wait()
}

func (t *turn) end(sample *score.Sample) {
	t.sample = sample
	t.endedAt = time.Now()
	close(t.ended)
}

// follow sends a turn once the earlier ones that it waits for have ended, and its think time has passed.
// It does so after a failed turn too, so that every server gets the same prompts. It returns nil if the run is over before that.
func (s *sender) follow(ctx context.Context, r workload.Request, earlier []turn, start Dispatch) *score.Sample {
	due := start.Arrival
	for _, back := range r.After {
		awaited := &earlier[len(earlier)-back]
		<-awaited.ended
		if awaited.sample == nil {
			return nil
		}
		due = later(due, awaited.endedAt.Add(r.Think))
	}
	if s.duration > 0 && start.Scheduled+due.Sub(start.Arrival) > s.duration {
		return nil
	}
	prepared := s.prepare(r)
	// Building a long prompt can outlast a short think time, which must not count as the server's time.
	due = later(due, time.Now())
	if wait.Sleep(ctx, time.Until(due)-lastStretch) != nil {
		return nil
	}
	sleepPrecisely(due)
	return s.send(ctx, prepared, r, Dispatch{Arrival: due, Scheduled: start.Scheduled + due.Sub(start.Arrival), Late: time.Since(due)})
}

// send returns nil if the run was interrupted.
func (s *sender) send(ctx context.Context, prepared call, r workload.Request, d Dispatch) *score.Sample {
	sample := measure(ctx, prepared, r, d, s.timeout)
	if ctx.Err() != nil {
		return nil
	}
	s.progressMu.Lock()
	defer s.progressMu.Unlock()
	s.progress.Add(1)
	return &sample
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
