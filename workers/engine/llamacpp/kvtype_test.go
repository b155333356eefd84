package llamacpp

import (
	"fmt"
	"testing"
	"time"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/services/fixtures"
)

func TestQ8IsChosenOnlyWhenMuchFaster(t *testing.T) {
	ms := func(values ...float64) (times []time.Duration) {
		for _, value := range values {
			times = append(times, time.Duration(value*float64(time.Millisecond)))
		}
		return times
	}
	for _, c := range []struct {
		f16, q8      []time.Duration
		want, reason string
	}{
		{ms(110, 112), ms(34, 33), kvQ8, "a step at 1,024 tokens takes 33 ms in q8_0 and 110 ms in f16"},
		{ms(30), ms(20), kvQ8, "20 ms in q8_0 and 30 ms in f16"},
		{ms(29), ms(20), kvF16, "20 ms in q8_0 and 29 ms in f16"},
		{ms(0.25), ms(4.5), kvF16, "4.5 ms in q8_0 and 0.25 ms in f16"},
		// A busy machine slows most of one type's steps.
		{ms(90, 24, 70), ms(24, 25, 24), kvF16, "24 ms in f16"},
		{ms(110, 110, 111), ms(200, 150, 33), kvQ8, "33 ms in q8_0"},
	} {
		got, reason := stepTimes{timedLength, c.f16, c.q8}.choose()
		if got != c.want {
			t.Errorf("%v in f16 and %v in q8_0 chose %s", c.f16, c.q8, got)
		}
		fixtures.WantText(t, reason, c.reason)
	}
}

func TestOnlyAutoOnDecodeMeasures(t *testing.T) {
	model := fixtures.Tiny{}.Write(t)
	for reason, c := range map[string]Config{"": {}, "prefill keeps f16, which any decode worker can take": {KVType: kvAuto, Prefill: true}} {
		c.Model = model
		if e := open(t, c); formatOf(e) != plainF16 || e.Info().KVTypeReason != reason {
			t.Errorf("%+v gave %v, because %q", c, formatOf(e), e.Info().KVTypeReason)
		}
	}
}

// Which type wins depends on the machine.
func TestAutoServesInTheTypeItNames(t *testing.T) {
	for _, kind := range []fixtures.Kind{fixtures.Dense, fixtures.Experts, fixtures.SlidingWindow, fixtures.Hybrid} {
		for context, length := range map[int]string{4096: "1,024", 16: "16"} {
			t.Run(fmt.Sprint(kind, "/", context), func(t *testing.T) {
				model := fixtures.Tiny{Kind: kind, Context: context}.Write(t)
				auto := open(t, Config{Model: model, KVType: kvAuto, Slots: 1})
				fixtures.WantText(t, auto.Info().KVTypeReason, "a step at "+length+" tokens takes")
				told := open(t, Config{Model: model, KVType: formatOf(auto).Type, Slots: 1})
				if !auto.Info().Fingerprint.GetKvConvertible() || auto.Info().LeastChunk != told.Info().LeastChunk {
					t.Errorf("auto gave %+v, and its type gives %+v", auto.Info(), told.Info())
				}
				fill(t, told, 0, fixtures.Prompt(1, 10))
				handOver(t, told, 0, auto, 0, nil)
				wantClose(t, "auto", step(t, auto, 0, 1), step(t, told, 0, 1), 0)
			})
		}
	}
}

func TestATrialStepsOverAFullContext(t *testing.T) {
	c := Config{Model: fixtures.Tiny{}.Write(t), Context: 64, Threads: 1}
	e := open(t, c)
	trial := fixtures.Must(e.newTrial(t.Context(), c, kvF16, timedLength))
	defer trial.close()
	check(t, trial.fill())
	if size, want := int(llama.StateSeqGetSize(trial.engine.context, 0)), e.Info().BlockBytes*timedLength/tileTokens; size < want*95/100 {
		t.Errorf("the trial holds %d bytes of KV, and a prompt takes about %d", size, want)
	}
}
