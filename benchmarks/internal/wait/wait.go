// Package wait has pauses that end with their context.
package wait

import (
	"context"
	"time"
)

// Sleep returns the context's cause, if it has ended.
func Sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// Every calls do after each pause until stop, which ends do's context and waits for it.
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
