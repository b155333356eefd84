package main

import "context"

// hiddenTrial measures how much of a KV transfer is not hidden behind prefill, and so adds to the TTFT.
func hiddenTrial(ctx context.Context, e *env) error {
	const rounds, tokens = 5, 1024
	r := newReport("hidden: the transfer stage of a lone prompt of %d tokens to %s", tokens, e.model)
	for _, kvType := range []string{"f16", "auto"} {
		f, err := startFleet(ctx, e.baton, e.realFlags("--split", "always", "--kv-type", kvType))
		if err != nil {
			return err
		}
		var transfers, ttfts []float64
		for i := 0; i < rounds*e.repeats && err == nil; i++ {
			var got reply
			got, err = f.generateAlone(ctx, wordTokens(seeded(i, 0), tokens), 1)
			transfers = append(transfers, got.record.GetStagesMs().GetTransfer())
			ttfts = append(ttfts, got.ttftMS())
		}
		f.stop()
		if err != nil {
			return err
		}
		r.rounds("--kv-type "+kvType+": transfer (ms)", transfers)
		r.ratios("--kv-type "+kvType+": that ÷ TTFT", transfers, ttfts, atMost(0.01))
	}
	return r.print()
}
