package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/benchmarks/internal/wait"
)

// maxInFlight bounds an open loop's memory. A sender that it holds up is reported as late.
const maxInFlight = 4096

// requestAt makes a request when it is needed, because a whole trace's tokens would take gigabytes.
type requestAt func(i int) (prompt []int32, output int)

// outcome is a reply without its content, or a refusal.
type outcome struct {
	reply
	refusal error
	late    time.Duration // of the sender
}

// send counts a full queue as an outcome, and anything else as a failure of the trial.
func (f *fleet) send(ctx context.Context, arrival time.Time, prompt []int32, output int) (outcome, error) {
	late := time.Since(arrival)
	r, err := f.generate(ctx, arrival, prompt, output)
	switch code := status.Code(err); {
	case len(r.tokens) == 0 && (code == codes.ResourceExhausted || code == codes.Unavailable):
		return outcome{reply: reply{last: time.Since(arrival)}, refusal: err, late: late}, nil
	case err == nil && len(r.tokens) != output:
		err = fmt.Errorf("%d tokens came in place of %d", len(r.tokens), output)
	}
	if err != nil {
		return outcome{}, fmt.Errorf("a request of %d tokens: %w", len(prompt), err)
	}
	r.tokens, r.text = nil, nil
	return outcome{reply: r, late: late}, nil
}

// openLoop sends each request at its time, whatever became of the others.
func (f *fleet) openLoop(ctx context.Context, arrivals []time.Duration, requests requestAt) ([]outcome, error) {
	outcomes := make([]outcome, len(arrivals))
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(maxInFlight)
	began := time.Now()
	for i, after := range arrivals {
		prompt, output := requests(i)
		if wait.Sleep(running, time.Until(began.Add(after))) != nil {
			break
		}
		group.Go(func() (err error) {
			outcomes[i], err = f.send(running, began.Add(after), prompt, output)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return outcomes, ctx.Err()
}

// closedLoop keeps so many requests in flight for a time, and returns how many were served each second until the last ended.
func (f *fleet) closedLoop(ctx context.Context, clients int, length time.Duration, requests requestAt) (float64, error) {
	var sent atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	began := time.Now()
	for range clients {
		group.Go(func() error {
			for time.Since(began) < length {
				prompt, output := requests(int(sent.Add(1)))
				o, err := f.send(ctx, time.Now(), prompt, output)
				if err != nil {
					return err
				}
				if o.refusal != nil {
					return fmt.Errorf("one of only %d clients was refused: %w", clients, o.refusal)
				}
			}
			return nil
		})
	}
	err := group.Wait()
	return float64(sent.Load()) / time.Since(began).Seconds(), err
}

func describeRefusals(outcomes []outcome) string {
	var first error
	count := 0
	for _, o := range outcomes {
		if o.refusal != nil {
			count++
			if count == 1 {
				first = o.refusal
			}
		}
	}
	if count == 0 {
		return "none refused"
	}
	return fmt.Sprintf("%d REFUSED, the first with: %s", count, status.Convert(first).Message())
}
