package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/benchmarks/load"
)

// maxInFlight bounds an open loop's memory. A request that the bound holds up is reported as late.
const maxInFlight = 4096

// requestAt makes a request only when it is needed, because a whole trace's tokens would take gigabytes.
type requestAt func(i int) (prompt []int32, output int)

// outcome is what became of one request in a loop: a reply without its tokens and text, or a refusal.
type outcome struct {
	reply
	refusal error
	// late is how long after its arrival the request was sent.
	late time.Duration
}

// sendOne counts a refusal by an overloaded fleet as an outcome. Any other error fails the trial.
func sendOne(ctx context.Context, f *fleet, d load.Dispatch, prompt []int32, output int) (outcome, error) {
	late := time.Since(d.Arrival)
	r, err := f.generate(ctx, d.Arrival, prompt, output, nil)
	code := status.Code(err)
	if len(r.tokens) == 0 && (code == codes.ResourceExhausted || code == codes.Unavailable) {
		return outcome{reply: reply{last: time.Since(d.Arrival)}, refusal: err, late: late}, nil
	}
	if err == nil && len(r.tokens) != output {
		err = fmt.Errorf("%d tokens came in place of %d", len(r.tokens), output)
	}
	if err != nil {
		return outcome{}, fmt.Errorf("a request of %d tokens: %w", len(prompt), err)
	}
	r.tokens = nil
	r.text = nil
	return outcome{reply: r, late: late}, nil
}

// openLoop sends each request at its arrival, whatever became of the others.
func openLoop(ctx context.Context, f *fleet, arrivals []time.Duration, requests requestAt) ([]outcome, error) {
	loop := load.Loop{Requests: len(arrivals), Arrival: func(i int) time.Duration { return arrivals[i] }, Concurrency: maxInFlight}
	return load.Drive(ctx, loop, func(i int) load.Send[outcome] {
		prompt, output := requests(i)
		return func(ctx context.Context, d load.Dispatch) (outcome, error) { return sendOne(ctx, f, d, prompt, output) }
	})
}

// closedLoop keeps so many requests in flight for a time. It returns how many were served each second, until the last one ended.
// A refusal fails it.
func closedLoop(ctx context.Context, f *fleet, clients int, length time.Duration, requests requestAt) (float64, error) {
	loop := load.Loop{Requests: math.MaxInt, Concurrency: clients, Duration: length}
	ends, err := load.Drive(ctx, loop, func(i int) load.Send[time.Duration] {
		prompt, output := requests(i + 1)
		return func(ctx context.Context, d load.Dispatch) (time.Duration, error) {
			o, err := sendOne(ctx, f, d, prompt, output)
			if o.refusal != nil {
				err = fmt.Errorf("one of only %d clients was refused: %w", clients, o.refusal)
			}
			return d.Scheduled + time.Since(d.Arrival), err
		}
	})
	if err != nil || len(ends) == 0 {
		return 0, err
	}
	return float64(len(ends)) / slices.Max(ends).Seconds(), nil
}

func describeRefusals(outcomes []outcome) string {
	var first error
	count := 0
	for _, o := range outcomes {
		if o.refusal != nil {
			count++
			first = cmp.Or(first, o.refusal)
		}
	}
	if count == 0 {
		return "none refused"
	}
	return fmt.Sprintf("%d REFUSED, the first with: %s", count, status.Convert(first).Message())
}
