package attached

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/workers/engine/remote"
)

// pairs is none for a short prompt, in whose time noise would pass for attention. Long prompts
// would then seem so slow here that the router never sent the one that could correct it.
func pairs(start, tokens int) float64 {
	const least = 1024
	if start+tokens < least {
		return 0
	}
	return cost.Pairs(start, tokens)
}

// notePrefill counts a prompt that the server has computed. Without hits, the guess at its cache stands.
func (w *Worker) notePrefill(e *entry, hits *batonv1.CacheHits, took time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if hits != nil {
		e.cached = int(hits.GetMemoryTokens())
	}
	tokens := max(1, e.prompt-e.cached)
	w.computed += int64(tokens)
	if e.alone && e.computes {
		w.learner.Chunk(tokens, pairs(e.cached, tokens), took)
	}
}

// noteTokens counts a chunk, which came so long after its answer's last one; 0 for the first.
func (w *Worker) noteTokens(e *entry, count int, gap time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if e.pending() {
		defer w.config.Changed()
	}
	e.generated, w.totals.GeneratedTokens = e.generated+count, w.totals.GetGeneratedTokens()+int64(count)
	// One stream shows the steps of all.
	if gap == 0 || count == 0 || e != w.entries[slices.IndexFunc(w.entries, func(other *entry) bool { return !other.pending() })] {
		return
	}
	var step cost.Step
	for _, other := range w.entries {
		if other.prefilling() {
			return
		}
		if !other.pending() {
			step.Sequences, step.Context = step.Sequences+other.slots, step.Context+other.slots*other.prompt+other.generated
		}
	}
	w.learner.Step(step, gap/time.Duration(count))
}

// Seed times prompts that grow for about as long as budget. A server that needs a peer is timed only by real requests.
func (w *Worker) Seed(ctx context.Context, budget time.Duration) error {
	const shortest, growth, outputTokens = 16, 4, 4
	if w.server.NeedsPeer {
		return nil
	}
	words, err := w.server.Tokenize(ctx, "A relay is won at the hand-off.", false)
	end := time.Now().Add(budget)
	// The first, which may set the server up, does not count.
	for length, first := shortest, true; err == nil && len(words) > 0 && length+outputTokens <= w.server.ContextTokens; first = false {
		started, took, last := time.Now(), time.Duration(0), time.Time{}
		err = w.server.Generate(ctx, remote.Request{
			Prompt: slices.Repeat(words, length)[:length], Salt: rand.Text(),
			Sampling: &batonv1.Sampling{Parameters: &batonv1.Parameters{MaxTokens: new(int32(outputTokens)), IgnoreEos: true}},
		}, func(chunk remote.Chunk) error {
			if took == 0 {
				took = time.Since(started)
			} else if !first && len(chunk.Tokens) > 0 {
				w.learner.Step(cost.Step{Sequences: 1, Context: length}, time.Since(last)/time.Duration(len(chunk.Tokens)))
			}
			last = time.Now()
			return nil
		})
		if first {
			end = time.Now().Add(budget)
			continue
		}
		w.learner.Chunk(length, pairs(0, length), took)
		length *= growth
		if length > growth*growth*shortest && time.Until(end) < growth*took {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("measure the server's speed: %w", err)
	}
	return nil
}
