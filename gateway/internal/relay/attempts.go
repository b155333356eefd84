package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
)

const (
	// These count since the latest token.
	maxRefusals = 3
	maxAttempts = 64

	// With no other worker left, one whose link broke is tried again for retryGrace.
	retryGrace = 2 * time.Second
	retryPause = 100 * time.Millisecond
	// inquestLimit is longer than the pool's back-off.
	inquestLimit = 1500 * time.Millisecond

	// tooManyFailures is the reason of a request that is given up for the fleet's sake.
	tooManyFailures = "too_many_failures"
)

// mishap is how an attempt ended, if another worker might do better.
type mishap int

const (
	refused mishap = iota
	// left is a worker that is draining.
	left
	// unreachable is one that could not be called, fell silent, or was lost through no fault of the request.
	unreachable
	// broken is a call that was cut off, perhaps because the request ended the worker.
	broken
	// faulty is an error of the engine.
	faulty
)

// setback is an attempt's error that is not the client's.
type setback struct {
	error
	mishap
}

func (s setback) Unwrap() error { return s.error }

// blame names the stage and the worker of a failed call. A link's failure counts as ifCut.
func blame(ctx context.Context, stage string, worker *batonv1.Worker, err error, ifCut mishap) error {
	if errors.Is(err, io.EOF) {
		err = &Error{Code: codes.Unavailable, Message: "its stream ended before the answer did"}
	}
	switch failure := workerError(ctx, stage, worker.GetId(), err); {
	case ctx.Err() != nil:
		return failure
	case failure.Code == codes.ResourceExhausted:
		return setback{failure, refused}
	case failure.Code == codes.Internal:
		return setback{failure, faulty}
	case failure.Code != codes.Unavailable || failure.Reason == rpc.PrefillUnavailable:
		return failure
	case ifCut == broken && rpc.FellSilent(err):
		return setback{failure, unreachable}
	default:
		return setback{failure, ifCut}
	}
}

// attempts take one piece of work from decode worker to decode worker until it is done.
type attempts struct {
	*admitted
	model string
	// progress counts the tokens that the client has. fellBack is told of each failure that another attempt follows.
	progress func() int
	fellBack func(error)
	// mayWait reports whether to wait for a worker, in place of asking a fallback.
	mayWait func() bool

	// losses are the failures that the request may have caused.
	losses []loss
	round
}

type loss struct {
	worker   *batonv1.Worker
	progress int
	proven   bool
}

// round is the attempts since the latest token.
type round struct {
	at, count, refusals int
	began               time.Time
	failure             error
	// spent are not tried again, and cut only once no other is left.
	spent, cut []string
	told       []string
}

// run makes attempts. One that finds no worker returns none, and the error is then the last worker's.
func (t *attempts) run(ctx context.Context, attempt func(choose chooser) (*batonv1.Worker, error)) error {
	for {
		used, err := attempt(chooser{excluded: slices.Concat(t.spent, t.cut), suspects: t.relay.Fleet.Suspects()})
		if used == nil {
			if t.failure != nil && !missesObjective(err) && t.awaitAnother(ctx) {
				continue
			}
			return cmp.Or(context.Cause(ctx), t.failure, err)
		}
		s, again := errors.AsType[setback](err)
		if !again {
			return err
		}
		if err := t.note(ctx, used, s); err != nil {
			return err
		}
	}
}

// note returns an error if there is to be no further attempt.
func (t *attempts) note(ctx context.Context, used *batonv1.Worker, s setback) error {
	progress, incarnation := t.progress(), used.GetIncarnation()
	if t.failure == nil || progress != t.at {
		t.round = round{at: progress, began: time.Now()}
	}
	t.failure, t.count = s.error, t.count+1
	if s.mishap == unreachable || s.mishap == broken {
		t.cut = append(t.cut, incarnation)
		t.relay.Fleet.Suspect(incarnation, s.error)
	} else {
		t.spent = append(t.spent, incarnation)
	}
	if s.mishap == refused {
		t.refusals++
	}
	if s.mishap == broken || s.mishap == faulty {
		t.losses = append(t.losses, loss{used, progress, s.mishap == faulty})
	}
	if t.count == maxAttempts || t.refusals == maxRefusals || progress > 0 && t.relay.Migrations <= 0 {
		return s.error
	}
	if t.tooCostly() {
		t.inquest(ctx)
		if t.tooCostly() {
			return &Error{Code: codes.Internal, Reason: tooManyFailures, Message: fmt.Sprintf(
				"%d decode workers failed under this request, so it goes to no other; the last: %s", len(t.losses), AsError(s.error).withoutText())}
		}
	}
	if !slices.Contains(t.told, incarnation) {
		t.told = append(t.told, incarnation)
		t.fellBack(s.error)
	}
	return nil
}

// tooCostly is set after two losses with no token between them, or more than the operator allows.
func (t *attempts) tooCostly() bool {
	n := len(t.losses)
	return n >= 2 && t.losses[n-1].progress == t.losses[n-2].progress || n > max(1, t.relay.Migrations)
}

// inquest drops the losses whose workers still answer, since only their links failed.
func (t *attempts) inquest(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, inquestLimit)
	defer cancel()
	for slices.ContainsFunc(t.losses, func(l loss) bool { return !l.proven }) && t.tooCostly() {
		t.losses = slices.DeleteFunc(t.losses, func(l loss) bool {
			if l.proven {
				return false
			}
			asking, cancel := context.WithTimeout(ctx, inquestLimit/2)
			defer cancel()
			_, err := t.relay.Workers.Ping(asking, Peer(l.worker))
			return err == nil
		})
		if t.tooCostly() && !pause(ctx) {
			return
		}
	}
}

// awaitAnother reports whether an attempt is worth making, though the last found no worker.
func (t *attempts) awaitAnother(ctx context.Context) bool {
	t.count++
	if t.count >= maxAttempts || !t.mayWait() {
		return false
	}
	fleet, cut := t.relay.Fleet, t.cut
	t.cut = nil
	if left := t.relay.ColdStartLimit - time.Since(t.began); left > 0 && fleet.Loading(t.model) {
		waiting, cancel := context.WithTimeout(ctx, left)
		defer cancel()
		return fleet.AwaitLoaded(waiting, []string{t.model})
	}
	return len(cut) > 0 && time.Since(t.began) < retryGrace && pause(ctx)
}

func pause(ctx context.Context) bool {
	select {
	case <-time.After(retryPause):
		return true
	case <-ctx.Done():
		return false
	}
}

// chooser narrows the workers of one attempt.
type chooser struct{ excluded, suspects []string }

func (c chooser) allowed(workers []*batonv1.Worker) []*batonv1.Worker {
	return slices.DeleteFunc(workers, func(w *batonv1.Worker) bool { return slices.Contains(c.excluded, w.GetIncarnation()) })
}

func (c chooser) trusts(w *batonv1.Worker) bool {
	return !slices.Contains(c.suspects, w.GetIncarnation())
}

// prefer keeps the workers that are liked, if there are any.
func prefer(workers []*batonv1.Worker, liked func(*batonv1.Worker) bool) []*batonv1.Worker {
	if !slices.ContainsFunc(workers, liked) {
		return workers
	}
	return slices.DeleteFunc(workers, func(w *batonv1.Worker) bool { return !liked(w) })
}
