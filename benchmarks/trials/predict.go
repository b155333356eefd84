package main

import "context"

// predict sends workers that have only just warmed up a prompt that fills their context.
func (b *bench) predict(ctx context.Context) error {
	r := newReport("predict: a new fleet's first prompt fills the context")
	for _, arm := range []struct {
		name  string
		flags []string
	}{{b.profile + " (simulated)", simFlags(b.profile, 1, 1)}, {b.model, b.realFlags()}} {
		f, err := b.up(ctx, arm.flags)
		if err != nil {
			return err
		}
		prompt := make([]int32, f.workers[0].GetCapacity().GetContextTokens())
		fillBytes(seeded(0, 0), prompt)
		got, err := f.alone(ctx, prompt, 1)
		f.stop()
		if err != nil {
			return err
		}
		predicted, measured := got.record.GetPredictedTtftMs(), got.record.GetTtftMs()
		r.row(arm.name, "%d tokens: TTFT %.0f ms, predicted %.0f ms, %.2f times", len(prompt), measured, predicted, predicted/measured)
	}
	return r.print()
}
