package load

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/term/progress"
)

// WarmUp settles the API, and sends a few requests one by one, with prompts that no run has.
// It fails only if the runs would too, and returns their mean time.
func (s Schedule) WarmUp(ctx context.Context, t *Target, source *workload.Source, display progress.Display) (each time.Duration, err error) {
	requests, count := source.Generate(0, 0, usualRequests), s.Warmup
	auto := t.API == Auto
	if auto {
		t.API = Completions
		if source.HasText() {
			t.API = Chat
		}
	}
	// The shortest prompt is the likeliest to be allowed.
	shortest := slices.MinFunc(requests, func(a, b workload.Request) int { return a.Input - b.Input })
	for i := 0; i < count; i++ {
		request, began := requests[i%len(requests)], time.Now()
		if i == 0 {
			request = shortest
		}
		_, err := t.prepare(t.Asking, request, freshSalt()).within(ctx, s.timeout())
		f, _ := errors.AsType[failure](err)
		each += time.Since(began) / time.Duration(count)
		switch {
		case ctx.Err() != nil:
			return 0, context.Cause(ctx)
		case f.noRoute && auto && t.API == Completions:
			display.Say("The server has no completions route, so prompts go to its chat route as text.")
			t.API, each, i = Chat, 0, -1
		case f.lasting && i == 0:
			return 0, fmt.Errorf("the first request to %s failed: %w%s", t.Address, err, t.advice())
		case err != nil:
			display.Say("A warm-up request failed: " + err.Error())
		}
	}
	return each, nil
}

func (t *Target) advice() string {
	if t.Workers != nil {
		return ""
	}
	return "; a server that takes no token ids needs --api chat, and one that refuses ignore_eos needs --no-ignore-eos"
}
