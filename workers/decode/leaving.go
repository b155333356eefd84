package decode

import (
	"context"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// A draining worker asks its streams to move: once others that were stopped with it are draining too, and then again and again.
const firstLeaving, nextLeaving = 100 * time.Millisecond, 500 * time.Millisecond

// Leaving returns the message that asks so.
func Leaving() *batonv1.DecodeResponse {
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Leaving{Leaving: &batonv1.Leaving{}}}
}

// AskToLeave calls ask at those times, from when draining is done until ctx is.
func AskToLeave(ctx, draining context.Context, ask func()) {
	select {
	case <-draining.Done():
	case <-ctx.Done():
	}
	for pause := firstLeaving; ctx.Err() == nil; pause = nextLeaving {
		select {
		case <-time.After(pause):
			ask()
		case <-ctx.Done():
		}
	}
}
