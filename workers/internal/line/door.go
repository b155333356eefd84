package line

import (
	"context"
	"errors"
	"fmt"

	"github.com/baton/baton/services/policy/sched"
)

// maxMembers also counts those who have left during the present engine call.
const maxMembers = 16 * sched.MaxWaiting

var errFull = fmt.Errorf("%d requests are already waiting; retry later, or add workers", sched.MaxWaiting)

// ErrDraining is the cause of every refusal by a worker that is draining.
var ErrDraining = errors.New("the worker is draining")

// CheckDraining refuses a request once draining is done, unless another worker has begun it.
func CheckDraining(draining context.Context, begun bool) error {
	if reason := context.Cause(draining); reason != nil && !begun {
		return fmt.Errorf("%w, since %w", ErrDraining, reason)
	}
	return nil
}

// CheckRoom refuses a request to a worker with so many members, of which so many wait for a seat. One that is begun may pass a full queue.
func CheckRoom(members, waiting int, begun bool) error {
	if members >= maxMembers || waiting >= sched.MaxWaiting && !begun {
		return errFull
	}
	return nil
}
