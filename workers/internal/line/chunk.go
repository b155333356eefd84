package line

import (
	"context"
	"slices"
	"time"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/engine"
)

// Prefill moves the seated members on, the first ones first: by the blocks that the store has for
// them, and then by one engine call. limit gives that call's size, for a chunk that starts at a
// position. After an error, the members that it returns must go.
//
// Of those that need the same block, one computes it, and the others later find it in the store.
// Both roles prefill through here, so at one limit they compute the same KV.
func (l *Line[M]) Prefill(ctx context.Context, seated []M, limit func(start int) int) (did bool, failed []M, err error) {
	var prompts []M
	var starts, remaining []int
	budget := sched.ImportBytes
	for _, m := range seated {
		end := len(m.Chain().Tokens())
		if m.Gone() || !m.Computes() || m.seat().Fed() || m.seat().Cached >= end {
			continue
		}
		if reach := l.reach(m); reach < end {
			prompts, starts, remaining = append(prompts, m), append(starts, reach), append(remaining, end-reach)
		} else {
			l.restore(m, end, &budget)
			did = true
		}
	}
	// Whoever needed no computing goes on at once.
	if did || len(prompts) == 0 {
		return did, nil, nil
	}

	var batch []M
	var spans []engine.Span
	var keys []kvtransfer.Key
	for i, count := range sched.Chunk(limit(starts[0]), remaining) {
		m, start := prompts[i], starts[i]
		tokens := m.Chain().Tokens()
		key := m.Chain().Block(start, len(tokens)).Key
		if slices.Contains(keys, key) {
			continue
		}
		l.restore(m, start, &budget)
		if m.seat().Cached < start || l.borrow(m) {
			return true, nil, nil
		}
		batch, keys = append(batch, m), append(keys, key)
		spans = append(spans, engine.Span{Slot: m.seat().Slot, Start: start, Tokens: tokens[start : start+count]})
	}
	if err := l.compute(ctx, batch, spans); err != nil {
		return true, batch, err
	}
	return true, nil, nil
}

func (l *Line[M]) compute(ctx context.Context, batch []M, spans []engine.Span) error {
	if len(batch) == 1 {
		// Nobody else needs this call, so it can end as soon as its client leaves.
		ctx = batch[0].Context()
	}
	started := time.Now()
	_, err := l.Engine.Compute(ctx, spans)
	for i, m := range batch {
		s, t := m.seat(), &m.seat().Tally
		s.Broken = err != nil
		if s.Broken {
			continue
		}
		s.Cached += len(spans[i].Tokens)
		t.Computed += max(0, min(s.Cached, m.PromptTokens())-spans[i].Start)
		t.Energy.Add(l.Joules(len(spans[i].Tokens)))
		if t.FirstChunk.IsZero() {
			t.FirstChunk = started
		}
		t.LastChunk = time.Now()
		t.Ready = t.LastChunk
	}
	return err
}
