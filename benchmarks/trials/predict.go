package main

import "context"

// predictTrial compares the predicted TTFT with the measured one in the hardest case:
// a prompt that fills the context, sent to workers that have seen nothing but their warm-up.
func predictTrial(ctx context.Context, e *env) error {
	r := newReport("predict: a new fleet's first prompt fills the context")
	for _, arm := range []struct {
		name  string
		flags []string
	}{{e.profile + " (simulated)", simFlags(e.profile, 1, 1)}, {e.model, e.realFlags()}} {
		f, err := startFleet(ctx, e.baton, arm.flags)
		if err != nil {
			return err
		}
		prompt := byteTokens(seeded(0, 0), int(f.workers[0].GetCapacity().GetContextTokens()))
		got, err := f.generateAlone(ctx, prompt, 1)
		f.stop()
		if err != nil {
			return err
		}
		predicted, measured := got.record.GetPredictedTtftMs(), got.record.GetTtftMs()
		r.row(arm.name, "%d tokens: TTFT %.0f ms, predicted %.0f ms, %.2f times", len(prompt), measured, predicted, predicted/measured)
	}
	return r.print()
}
