package line

import (
	"context"
	"slices"

	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/workers/engine"
)

// Prompt is a member that may have tokens to prefill.
type Prompt interface {
	Member
	// Uncomputed returns the tokens from Cached on that can be prefilled now.
	Uncomputed() []int32
}

// ComputeChunk prefills up to limit tokens of the seated members in one engine call.
// It returns the members that took part with their spans. After an error, those must go.
//
// Both roles prefill through here, so at one limit they compute the same KV.
func ComputeChunk[P Prompt](ctx context.Context, e engine.Engine, seated []P, limit int) ([]P, []engine.Span, error) {
	prompts := slices.DeleteFunc(slices.Clone(seated), func(p P) bool { return p.Gone() || len(p.Uncomputed()) == 0 })
	if len(prompts) == 0 {
		return nil, nil, nil
	}
	remaining := make([]int, len(prompts))
	for i, p := range prompts {
		remaining[i] = len(p.Uncomputed())
	}
	var spans []engine.Span
	for i, count := range policy.Chunk(limit, remaining) {
		seat := prompts[i].seat()
		spans = append(spans, engine.Span{Slot: seat.Slot, Start: seat.Cached, Tokens: prompts[i].Uncomputed()[:count]})
	}
	prompts = prompts[:len(spans)]
	if len(prompts) == 1 {
		// Nobody else needs this call, so it can end as soon as its client leaves.
		ctx = prompts[0].Context()
	}
	if _, err := e.Compute(ctx, spans); err != nil {
		return prompts, nil, err
	}
	for i, p := range prompts {
		p.seat().Cached += len(spans[i].Tokens)
	}
	return prompts, spans, nil
}
