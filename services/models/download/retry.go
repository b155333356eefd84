package download

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"time"

	"github.com/baton/baton/services/term/progress"
)

const (
	// maxFailures is how many tries in a row may fail without progress. The pause after each doubles from firstPause.
	maxFailures = 6
	firstPause  = 250 * time.Millisecond
	// A host that has never answered gets fewer tries, since each can take a whole connectTimeout.
	maxUnreachable = 2
	// longestPause is the longest Retry-After that is waited out. It covers Hugging Face's rate-limit window of five minutes.
	longestPause = 6 * time.Minute
)

// Retry calls try until it succeeds, fails permanently, or has failed too often.
func Retry(ctx context.Context, display progress.Display, try func() error) error {
	r := retrier{display: display}
	for {
		failure := try()
		if failure == nil {
			return nil
		}
		if err := r.pause(ctx, failure); err != nil {
			return err
		}
	}
}

// retrier counts the failures since the last progress.
type retrier struct {
	display  progress.Display
	failures int
	// reached is set once the host has sent data.
	reached bool
}

// progressed resets the count of failures, so that a long download survives any number of broken connections.
func (r *retrier) progressed() {
	r.failures = 0
	r.reached = true
}

// pause records a failure and waits until the next try is due. It returns an error if the caller should give up.
func (r *retrier) pause(ctx context.Context, failure error) error {
	r.failures++
	limit := maxFailures
	if !r.reached && unreachable(failure) {
		limit = maxUnreachable
	}
	if r.failures >= limit || permanent(failure) {
		return failure
	}
	pause := firstPause << (r.failures - 1)
	if statusErr, ok := errors.AsType[*StatusError](failure); ok && statusErr.RetryAfter > pause {
		pause = statusErr.RetryAfter
		if pause > longestPause {
			return fmt.Errorf("%w, and asks for a pause of %s; try again then", failure, pause.Round(time.Second))
		}
		r.display.Say(fmt.Sprintf("Waiting %s as the server asks: %v", pause.Round(time.Second), failure))
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(pause):
		return nil
	}
}

// unreachable reports whether a request failed without any answer from the host.
func unreachable(err error) bool {
	if operation, ok := errors.AsType[*net.OpError](err); ok && (operation.Op == "dial" || operation.Op == "proxyconnect") {
		return true
	}
	network, ok := errors.AsType[net.Error](err)
	return ok && network.Timeout()
}

// permanent reports whether another try would fail in the same way.
func permanent(err error) bool {
	if statusErr, ok := errors.AsType[*StatusError](err); ok {
		return statusErr.Code < http.StatusInternalServerError && statusErr.Code != http.StatusTooManyRequests
	}
	_, onDisk := errors.AsType[*fs.PathError](err)
	_, tooLarge := errors.AsType[*http.MaxBytesError](err)
	return onDisk || tooLarge
}
