package load

import (
	"context"
	"errors"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// afterASecond answers each request with its place in the schedule, after a second on synctest's clock. It fails request failing.
func afterASecond(failing int) func(int) Send[time.Duration] {
	return func(i int) Send[time.Duration] {
		return func(ctx context.Context, d Dispatch) (time.Duration, error) {
			if i == failing {
				return 0, errors.ErrUnsupported
			}
			select {
			case <-time.After(time.Second):
				return d.Scheduled, nil
			case <-ctx.Done():
				return 0, ctx.Err()
			}
		}
	}
}

func TestAClosedLoopKeepsItsConcurrencyUntilItsTimeIsOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got, err := Drive(t.Context(), Loop{Requests: math.MaxInt, Concurrency: 2, Duration: 2500 * time.Millisecond}, afterASecond(-1))
		want := []time.Duration{0, 0, time.Second, time.Second, 2 * time.Second, 2 * time.Second}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("requests were sent at %s, with the error %v", got, err)
		}
	})
}

func TestAFailedSendEndsTheRunAndKeepsEarlierResults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got, err := Drive(t.Context(), Loop{Requests: 1000, Concurrency: 1}, afterASecond(2))
		if !errors.Is(err, errors.ErrUnsupported) || len(got) != 2 {
			t.Errorf("%d results, with the error %v", len(got), err)
		}
	})
}

func TestAnOpenLoopCountsAHeldUpRequestAsLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		atOnce := Loop{Requests: 3, Arrival: func(int) time.Duration { return 0 }, Concurrency: 2}
		got, err := Drive(t.Context(), atOnce, func(i int) Send[time.Duration] {
			return func(ctx context.Context, d Dispatch) (time.Duration, error) {
				_, err := afterASecond(-1)(i)(ctx, d)
				return d.Late, err
			}
		})
		if err != nil || !slices.Equal(got, []time.Duration{0, 0, time.Second}) {
			t.Errorf("requests were late by %s, with the error %v", got, err)
		}
	})
}
