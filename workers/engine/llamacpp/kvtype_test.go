package llamacpp

import (
	"fmt"
	"testing"
	"time"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/services/testkit"
)

func TestQ8IsChosenOnlyWhenAWholeRequestIsMuchFaster(t *testing.T) {
	ms := func(f16, q8 float64) callTimes {
		return callTimes{time.Duration(f16 * float64(time.Millisecond)), time.Duration(q8 * float64(time.Millisecond))}
	}
	for _, c := range []struct {
		step, chunk  callTimes
		want, reason string
	}{
		{ms(110, 33), ms(200, 200), kvQ8,
			"a step at 1,024 tokens takes 33 ms in q8_0 and 110 ms in f16, and a whole request with its prefill 7424 ms in q8_0"},
		{ms(30, 20), ms(30, 20), kvQ8, "20 ms in q8_0 and 30 ms in f16"},
		{ms(29, 20), ms(30, 1), kvF16, "20 ms in q8_0 and 29 ms in f16"},
		{ms(0.25, 4.5), callTimes{}, kvF16, "4.5 ms in q8_0 and 0.25 ms in f16"},
		// Steps three times as fast do not make up for a prefill that takes twice as long.
		{ms(110, 33), ms(470, 940), kvF16, "19264 ms in q8_0 and 21600 ms in f16"},
	} {
		got, reason := typeTimes{timedPromptTokens, c.step, c.chunk}.choose()
		if got != c.want {
			t.Errorf("steps of %v and chunks of %v chose %s", c.step, c.chunk, got)
		}
		testkit.WantText(t, reason, c.reason)
	}
}

func TestOnlyAutoOnADecodeWorkerTimesKVTypes(t *testing.T) {
	model := testkit.Tiny{}.Write(t)
	for reason, c := range map[string]Config{
		"": {},
		"prefill keeps f16, which any decode worker can take": {KVType: kvAuto, Prefill: true},
	} {
		c.Model = model
		if e := open(t, c); formatOf(e) != plainF16 || e.Info().KVTypeReason != reason {
			t.Errorf("%+v gave %v, because %q", c, formatOf(e), e.Info().KVTypeReason)
		}
	}
}

// Which type auto chooses depends on the machine, so the test compares it with an engine that is given that type.
func TestAutoUsesTheKVTypeThatItReports(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.Dense, testkit.Experts, testkit.SlidingWindow, testkit.Hybrid} {
		for context, length := range map[int]string{4096: "1,024", 16: "16"} {
			t.Run(fmt.Sprint(kind, "/", context), func(t *testing.T) {
				model := testkit.Tiny{Kind: kind, Context: context}.Write(t)
				auto := open(t, Config{Model: model, KVType: kvAuto, Slots: 1})
				testkit.WantText(t, auto.Info().KVTypeReason, "a step at "+length+" tokens takes")
				explicit := open(t, Config{Model: model, KVType: formatOf(auto).Type, Slots: 1})
				if !auto.Info().Fingerprint.GetKvConvertible() || auto.Info().ChunkTile != explicit.Info().ChunkTile {
					t.Errorf("auto gave %+v, and its type gives %+v", auto.Info(), explicit.Info())
				}
				prefill(t, explicit, 0, testkit.Prompt(1, 10))
				handOff(t, explicit, 0, auto, 0, nil)
				wantClose(t, "auto", step(t, auto, 0, 1), step(t, explicit, 0, 1), 0)
			})
		}
	}
}

func TestATrialStepsOverAFullContext(t *testing.T) {
	for _, kind := range []testkit.Kind{testkit.Dense, testkit.SlidingWindow, testkit.Hybrid} {
		c := Config{Model: testkit.Tiny{Kind: kind, Context: 4096}.Write(t), Context: 2048, Threads: 1}
		e := open(t, c)
		pair := testkit.Must(newTrial(t.Context(), e.model, c, timedPromptTokens))
		defer pair.close()
		check(t, pair.fill(t.Context(), timedPromptTokens))
		prefill(t, e, 0, testkit.Prompt(1, timedPromptTokens))
		if size, want := llama.StateSeqGetSize(pair.f16.engine.context, 0), llama.StateSeqGetSize(e.context, 0); size < want {
			t.Errorf("%s: the trial holds %d bytes of KV, and a prompt takes %d", kind, size, want)
		}
		testkit.Must(pair.timeCalls(t.Context(), 1, maxRounds))
		testkit.Must(pair.timeCalls(t.Context(), tileTokens, timedChunks))
	}
}
