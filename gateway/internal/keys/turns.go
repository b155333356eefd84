package keys

import (
	"context"
	"slices"
	"sync"
)

// turns divides a key's concurrency among its prompts, so that the key never has more choices running than that. A prompt begins with
// one place. As its tokens come, it takes the places that are free for its other choices, and gives those up to prompts that wait.
// It is safe for concurrent use.
type turns struct {
	mu sync.Mutex
	// limit is 0 for none.
	limit, taken int
	// waiting is in order of arrival. The key's limit of requests, and each request's limit of prompts at once, bound it.
	waiting []*Turn
}

// Turn is the places of one prompt.
type Turn struct {
	turns  *turns
	places int
	// begun is closed once the turn has its first place. It is nil if the turn did not have to wait.
	begun chan struct{}
}

func (t *turns) setLimit(limit int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.limit = limit
	t.beginWaiting()
}

func (t *turns) await(ctx context.Context) (*Turn, error) {
	turn := &Turn{turns: t}
	t.mu.Lock()
	if t.hasPlace() {
		t.resize(turn, 1)
		t.mu.Unlock()
		return turn, nil
	}
	turn.begun = make(chan struct{})
	t.waiting = append(t.waiting, turn)
	t.mu.Unlock()

	select {
	case <-turn.begun:
		return turn, nil
	case <-ctx.Done():
		turn.End()
		return nil, context.Cause(ctx)
	}
}

func (t *turns) hasPlace() bool { return t.limit == 0 || t.taken < t.limit }

func (t *turns) resize(turn *Turn, places int) {
	t.taken += places - turn.places
	turn.places = places
}

// beginWaiting gives each free place to the next prompt that waits.
func (t *turns) beginWaiting() {
	for len(t.waiting) > 0 && t.hasPlace() {
		t.resize(t.waiting[0], 1)
		close(t.waiting[0].begun)
		t.waiting = slices.Delete(t.waiting, 0, 1)
	}
}

// Waited reports whether the turn began later than it was asked for.
func (t *Turn) Waited() bool { return t.begun != nil }

// Adjust asks for so many places, and returns how many the turn now has. That is at least one, or 0 if the key has no limit.
func (t *Turn) Adjust(wanted int) (places int) {
	all := t.turns
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.limit == 0 {
		return 0
	}
	available := all.limit - all.taken + t.places - len(all.waiting)
	all.resize(t, max(1, min(wanted, available)))
	all.beginWaiting()
	return t.places
}

// End gives the turn's places up.
func (t *Turn) End() {
	all := t.turns
	all.mu.Lock()
	defer all.mu.Unlock()
	all.waiting = slices.DeleteFunc(all.waiting, func(other *Turn) bool { return other == t })
	all.resize(t, 0)
	all.beginWaiting()
}
