// Package retry decides what happens to a prompt when its decode worker fails or drains: whether another worker gets a try,
// which workers are left out, and when a running stream migrates.
//
// The gateway calls [Classify] on each failed attempt, adds the failure to the prompt's [History], and does what [History.Decide]
// says. [Stream] has the rules for moving a prompt to another worker.
package retry

import (
	"time"

	"google.golang.org/grpc/codes"
)

// Failure is the kind of a failed attempt.
type Failure int

const (
	// Permanent is an error that no other worker would avoid, such as an invalid request.
	Permanent Failure = iota
	// Refused means that the worker's queue was full.
	Refused
	// Draining means that the worker is shutting down, and said so first.
	Draining
	// Unreachable means that the worker could not be called, fell silent, or died in a way that the request cannot have caused.
	Unreachable
	// Disconnected means that the call was cut off. The request may have crashed the worker, or only the link may have failed.
	Disconnected
	// EngineError means that the worker's engine reported an error while it ran the request.
	EngineError
)

// LinkFailed reports whether the gateway lost its connection to the worker, as opposed to getting an answer from it.
func (f Failure) LinkFailed() bool { return f == Unreachable || f == Disconnected }

// Call is what the gateway knows about a failed call to a decode worker.
type Call struct {
	Code codes.Code
	// NoPrefillWorker is set if the worker cannot prefill and no prefill worker took the prompt.
	NoPrefillWorker bool
	// Connected is set if the call reached the worker.
	Connected bool
	// FellSilent is set if the gateway closed the connection because the worker stopped answering pings.
	FellSilent bool
	// Draining is set if the worker had asked the request to move.
	Draining bool
	// Recomputing is set if the call resumed a stream and had not yet produced a new token.
	Recomputing bool
	// Elapsed is how long the call lasted, and PredictedTTFT how long the router expected its first token to take.
	Elapsed, PredictedTTFT time.Duration
}

// Classify returns the kind of a failed call.
func Classify(c Call) Failure {
	// A worker that dies early in the recomputation was still on tokens that an earlier worker handled safely,
	// so this request did not crash it.
	diedOnSafeTokens := c.Recomputing && c.Elapsed < c.PredictedTTFT/2
	switch {
	case c.Code == codes.ResourceExhausted:
		return Refused
	case c.Code == codes.Internal:
		return EngineError
	case c.Code != codes.Unavailable || c.NoPrefillWorker:
		return Permanent
	case c.Draining:
		return Draining
	case !c.Connected || c.FellSilent || diedOnSafeTokens:
		return Unreachable
	default:
		return Disconnected
	}
}
