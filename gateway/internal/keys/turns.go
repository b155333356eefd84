package keys

import (
	"context"
	"slices"
	"sync"
)

// turns divides a key's concurrency among its prompts, so that the key never has more choices running than that. A prompt with
// several choices uses the places that are free, and gives all but one of them up to prompts that wait. It is safe for concurrent use.
type turns struct {
	mu sync.Mutex
	// limit is 0 for none.
	limit, taken int
	// waiting is in order of arrival. The key's limit of requests, and each request's limit of prompts at once, bound it.
	waiting []*Turn
}

// Turn is the places of one prompt.
type Turn struct {
	turns           *turns
	choices, places int
	// begun is closed once the turn has its first place. It is nil if the turn did not have to wait.
	begun chan struct{}
}

func (t *turns) setLimit(limit int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.limit = limit
	t.beginWaiting()
}

func (t *turns) await(ctx context.Context, choices int) (*Turn, error) {
	turn := &Turn{turns: t, choices: choices}
	t.mu.Lock()
	t.resize(turn, t.placesFor(turn))
	if turn.places > 0 {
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

// placesFor returns how many places a turn could have without taking any from another.
func (t *turns) placesFor(turn *Turn) int {
	if t.limit == 0 {
		return turn.choices
	}
	return max(0, min(turn.choices, t.limit-t.taken+turn.places))
}

func (t *turns) resize(turn *Turn, places int) {
	t.taken += places - turn.places
	turn.places = places
}

// beginWaiting gives each free place to the next prompt that waits.
func (t *turns) beginWaiting() {
	for len(t.waiting) > 0 && t.placesFor(t.waiting[0]) > 0 {
		t.resize(t.waiting[0], 1)
		close(t.waiting[0].begun)
		t.waiting = slices.Delete(t.waiting, 0, 1)
	}
}

// Waited reports whether the turn began later than it was asked for.
func (t *Turn) Waited() bool { return t.begun != nil }

// Adjust fits the turn to the prompt's unfinished choices and to the key's other prompts. It returns how many
// choices may now run at once, or 0 if all may.
func (t *Turn) Adjust(unfinished int) (maxRunning int) {
	all := t.turns
	all.mu.Lock()
	defer all.mu.Unlock()
	t.choices = unfinished
	places := all.placesFor(t)
	if all.limit > 0 {
		places = min(places, all.limit-all.taken+t.places-len(all.waiting))
	}
	all.resize(t, max(1, places))
	all.beginWaiting()
	if t.places >= unfinished {
		return 0
	}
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
