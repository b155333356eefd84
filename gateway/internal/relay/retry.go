package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy/retry"
)

// probeLimit is longer than the connection pool's back-off, so that a worker whose link has come back is reached within it.
const probeLimit = 1500 * time.Millisecond

// workerFailure is the error of a call to a decode worker, when another worker might do better.
type workerFailure struct {
	err    *api.Error
	worker *batonv1.Worker
	kind   retry.Failure
}

func (f *workerFailure) Error() string { return f.err.Error() }
func (f *workerFailure) Unwrap() error { return f.err }

// classify turns the error of a call to a decode worker into the client's error, which names the stage and the worker. The result is a
// *workerFailure if a retry could help. call has the facts that the error itself does not show.
func classify(ctx context.Context, stage string, worker *batonv1.Worker, err error, call retry.Call) error {
	// The worker's copy of the request's deadline can pass a moment before the gateway's context notices its own.
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		<-ctx.Done()
	}
	if ctx.Err() != nil {
		return api.AsError(context.Cause(ctx))
	}

	failure := api.AsError(err)
	if errors.Is(err, io.EOF) {
		failure = &api.Error{Code: codes.Unavailable, Message: "its stream ended before the answer did"}
	}
	// gRPC's own words would be about whatever it was doing at the time, such as a handshake.
	if rpc.FellSilent(err) {
		failure.Message = "it stopped answering, so it is frozen or cut off"
	}
	// The request was not cancelled, so the worker cancelled the call because it is stopping.
	if failure.Code == codes.Canceled {
		failure.Code = codes.Unavailable
	}
	if failure.Code != codes.InvalidArgument {
		failure.Message = fmt.Sprintf("%s on %s failed: %s", stage, worker.GetId(), failure.Message)
	}

	call.Code = failure.Code
	call.NoPrefillWorker = failure.Reason == rpc.PrefillUnavailable
	call.FellSilent = rpc.FellSilent(err)
	kind := retry.Classify(call)
	if kind == retry.Permanent {
		return failure
	}
	return &workerFailure{err: failure, worker: worker, kind: kind}
}

// retrier carries out the retry policy's decisions for one prompt, or for one call of the tokenizer: it does the probes and the waits.
// Its "after" methods return nil to have the caller try again, and otherwise the error with which to fail.
type retrier struct {
	config  *Config
	request *request
	model   string
	history retry.History
	// lastFailure is the error of the latest attempt.
	lastFailure error
	// isolation is set from a decision to isolate the prompt until its next token or failure.
	isolation *isolation
}

// newRetrier returns a retrier on which the caller calls endIsolation in the end.
func newRetrier(config *Config, req *request, model string) *retrier {
	return &retrier{config: config, request: req, model: model}
}

// limitIsolation precedes each attempt, and takes the time after which that should have given a token.
func (r *retrier) limitIsolation(limit time.Duration) {
	if r.isolation != nil {
		r.isolation.endAfter(limit)
	}
}

// endIsolation lets the next suspect run, if this prompt was one.
func (r *retrier) endIsolation() {
	if r.isolation != nil {
		r.isolation.end()
		r.isolation = nil
	}
}

// prepareAttempt waits for the prompt's turn, if it has to run apart from other suspects.
func (r *retrier) prepareAttempt(ctx context.Context) (err error) {
	if r.history.IsSuspect() {
		r.isolation, err = r.config.crashes.isolate(ctx)
	}
	return err
}

// excluded returns the incarnations that the next attempt must not use.
func (r *retrier) excluded() []string { return r.history.Excluded() }

// afterFailure follows an attempt that ended with err. It notes a retry in the prompt's timeline, which is nil while tokenizing.
func (r *retrier) afterFailure(ctx context.Context, err error, timeline *record.Timeline) error {
	failure, retryable := errors.AsType[*workerFailure](err)
	if !retryable {
		return err
	}
	r.lastFailure = failure.err
	if failure.kind.LinkFailed() {
		r.config.Registry.Suspect(failure.worker.GetIncarnation(), failure.err)
	}
	if failure.kind == retry.Draining {
		r.config.Registry.MarkDraining(failure.worker.GetIncarnation())
	}
	attempt := retry.Attempt{Worker: failure.worker, Failure: failure.kind, Isolated: r.isolation.holds()}
	ownSequences := 0
	if timeline != nil {
		attempt.Generated = timeline.Tokens()
		ownSequences = min(r.request.Choices(), max(maxChoicesAtOnce, r.request.ChoicesPerPrompt()))
	}
	if failure.kind.LinkFailed() || failure.kind == retry.EngineError {
		// A worker's death also ends the requests of other gateways, which only its reports tell of.
		hitOthers := failure.kind.LinkFailed() && r.config.Registry.Sequences(failure.worker.GetIncarnation()) > ownSequences
		attempt.Crash = r.config.crashes.add(failure.worker, r.request.number, hitOthers)
	}
	r.endIsolation()
	repeated := r.history.Add(time.Now(), attempt)

	decision := r.config.crashes.decide(&r.history, r.config.Retry)
	if decision == retry.Probe {
		decision = r.probe(ctx)
	}
	switch decision {
	case retry.Retry:
		// A worker that is tried again and again while its link is down appears in the record only once.
		if timeline != nil && !repeated {
			timeline.AttemptFailed(failure.err.Redacted())
		}
		return r.prepareAttempt(ctx)
	case retry.Quarantine:
		return &api.Error{Code: codes.Internal, Reason: api.TooManyFailures, Message: fmt.Sprintf(
			"%d decode workers failed under this request, so it goes to no other; the last: %s", r.history.Crashes(), failure.err.Redacted())}
	default:
		return failure.err
	}
}

// probe pings the workers that the prompt may have crashed, until enough of them answer or the time is up. It never returns retry.Probe.
func (r *retrier) probe(ctx context.Context) retry.Decision {
	ctx, cancel := context.WithTimeout(ctx, probeLimit)
	defer cancel()
	for {
		for _, w := range r.history.Unconfirmed() {
			if _, err := ping(ctx, r.config.Workers, w, probeLimit/2); err == nil {
				r.history.Survived(w)
			}
		}
		if decision := r.config.crashes.decide(&r.history, r.config.Retry); decision != retry.Probe {
			return decision
		}
		if !sleep(ctx, retry.ReconnectPause) {
			return retry.Quarantine
		}
	}
}

// afterNoWorker follows a search for a worker that failed with err. If mayWait is set, it waits for a link to come back or for a worker
// to load. The error that it returns is the latest worker's if there was one, since that explains why no worker is left.
func (r *retrier) afterNoWorker(ctx context.Context, err error, mayWait bool) error {
	r.endIsolation()
	if mayWait && !missesObjective(err) {
		wait := r.history.NoWorker(time.Now(), r.config.Registry.Loading(r.model), r.config.Retry)
		if wait.ForLoad > 0 && r.config.Registry.AwaitLoaded(ctx, wait.ForLoad, r.model) {
			return r.prepareAttempt(ctx)
		}
		if wait.Pause > 0 && sleep(ctx, wait.Pause) {
			return r.prepareAttempt(ctx)
		}
	}
	return cmp.Or(context.Cause(ctx), r.lastFailure, err)
}

// sleep reports false if ctx is done first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
