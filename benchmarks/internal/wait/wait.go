// Package wait has pauses that end with their context.
package wait

import (
	"context"
	"time"
)

// Sleep waits for d or until ctx ends. It returns the cause if ctx has ended.
func Sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// Every calls do repeatedly in a goroutine, with a pause before each call. Calling stop cancels do's context and waits for the goroutine.
func Every(ctx context.Context, pause time.Duration, do func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for Sleep(ctx, pause) == nil {
			do(ctx)
		}
	}()
	return func() {
		cancel()
		<-ended
	}
}
