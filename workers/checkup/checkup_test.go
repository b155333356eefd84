package checkup

import (
	"testing"

	"github.com/baton/baton/services/fixtures"
	"github.com/baton/baton/workers/engine/llamacpp"
)

func TestMain(m *testing.M) {
	fixtures.InstallEngine()
	m.Run()
}

func TestAHandOffIsJudgedAndTimedOnEveryKindOfModel(t *testing.T) {
	for _, kind := range fixtures.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			open := func(seed uint64) *llamacpp.Engine {
				e := fixtures.Must(llamacpp.Open(t.Context(), llamacpp.Config{
					Library: fixtures.Library(t), Model: fixtures.Tiny{Kind: kind, Seed: seed}.Write(t), CacheDir: t.TempDir(), GPUs: []int{}, Slots: 8, Context: 8 * StreamTokens,
				}))
				t.Cleanup(e.Close)
				return e
			}
			e := open(0)
			receiver := fixtures.Must(NewReceiver(t.Context(), e))
			sound, foreign := fixtures.Must(Prefill(t.Context(), open(0))), fixtures.Must(Prefill(t.Context(), open(1)))
			if deviation := fixtures.Must(receiver.Deviation(t.Context(), sound)); deviation > 0.02 {
				t.Errorf("sound KV deviates by %g", deviation)
			}
			if deviation := fixtures.Must(receiver.Deviation(t.Context(), foreign)); deviation < 0.5 {
				t.Errorf("another model's KV deviates by only %g", deviation)
			}

			times := fixtures.Must(Time(t.Context(), e, sound, 8))
			if min(times.Step, times.Sampling, times.Export, times.Import) <= 0 || times.AnswerTokens < leastSteps {
				t.Errorf("got %+v", times)
			}
		})
	}
}
