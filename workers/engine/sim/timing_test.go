package sim

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

func wantTime(t *testing.T, what string, want time.Duration, do func()) {
	t.Helper()
	began := time.Now()
	do()
	if (time.Since(began) - want).Abs() > time.Microsecond {
		t.Errorf("%s took %v, not %v", what, time.Since(began), want)
	}
}

func TestCallsTakeTheProfilesTime(t *testing.T) {
	p := variant(t, `kv_bytes_per_token: 1000
decode: {call_seconds: 1, token_seconds: 0.1, pair_seconds: 0.001, context_token_seconds: 0.01,
  import_bytes_per_second: 1e6, export_bytes_per_second: 2e6}`)
	synctest.Test(t, func(t *testing.T) {
		e := open(Config{Profile: p, Speed: 10, TokenBytes: 4})
		var state []byte
		wantTime(t, "a chunk", (1000+100*100+4950)*time.Millisecond/10, func() { compute(e, 0, testkit.Prompt(1, 100)...) })
		wantTime(t, "a step", (1000+100+100+100*10)*time.Millisecond/10, func() { compute(e, 0, 1) })
		wantTime(t, "an export", 5*time.Millisecond, func() { state = testkit.Must(e.Export(0, 0, 100)) })
		wantTime(t, "an import", 10*time.Millisecond, func() { testkit.Check(t, e.Import(1, 0, 100, state)) })
		wantTime(t, "the other role", 0, func() { compute(open(Config{Profile: p, Prefill: true}), 0, 1) })

		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		wantTime(t, "a cancelled call", time.Millisecond, func() {
			if _, err := e.Compute(ctx, []engine.Span{{Slot: 2, Tokens: []int32{1}}}); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("a cancelled call returned %v", err)
			}
		})
	})
}

func TestStepsAndExpertsCanHaveTimesOfTheirOwn(t *testing.T) {
	p := variant(t, `decode: {call_seconds: 1, token_seconds: 0.1, step_seconds: 2, sequence_seconds: 0.5,
  expert_seconds: 8, expert_share: 0.5}`)
	synctest.Test(t, func(t *testing.T) {
		e := open(Config{Profile: p})
		wantTime(t, "a chunk", (1000+3*100+7000)*time.Millisecond, func() { compute(e, 0, 1, 2, 3) })
		wantTime(t, "a step", (2000+500+4000)*time.Millisecond, func() { compute(e, 0, 1) })
	})
}

func TestThePacerCatchesUpWithinABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const step = 300 * time.Microsecond
		p := pacer{speed: 1}
		steps := func(first time.Duration) func() {
			return func() {
				for i := range 100 {
					began := time.Now()
					if i == 0 {
						time.Sleep(first)
					}
					testkit.Check(t, p.wait(t.Context(), began, step.Seconds()))
				}
			}
		}
		wantTime(t, "steps after a late one", 100*step, steps(2*time.Millisecond))
		wantTime(t, "steps after a stall", time.Second+99*step-maxCatchUp, steps(time.Second))
	})
}

func TestTheDefaultProfileIsShapedLikeAGPU(t *testing.T) {
	times := testkit.Must(LoadProfile(DefaultProfile)).decode.times
	cost := func(sequences, cached, added int) float64 {
		spans := make([]engine.Span, sequences)
		for i := range spans {
			spans[i] = engine.Span{Start: cached, Tokens: make([]int32, added)}
		}
		return times.compute(spans)
	}
	for _, c := range []struct {
		what                   string
		ratio, lowest, highest float64
	}{
		{"four drafts", cost(1, 1000, 5) / cost(1, 1000, 1), 1, 1.05},
		{"a batch of 64", cost(64, 1000, 1) / cost(1, 1000, 1), 1.5, 2.5},
		{"a full context", cost(1, 131000, 1) / cost(1, 1000, 1), 1.5, 2.5},
		{"twice a long prompt", cost(1, 0, 128000) / cost(1, 0, 64000), 3, 4},
	} {
		if c.ratio <= c.lowest || c.ratio > c.highest {
			t.Errorf("%s takes %.2f times as long", c.what, c.ratio)
		}
	}
}
