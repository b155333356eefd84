package checkup

import (
	"testing"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine/llamacpp"
)

func TestMain(m *testing.M) {
	testkit.InstallEngine()
	m.Run()
}

func TestAHandOffIsJudgedAndTimedOnEveryKindOfModel(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			open := func(seed uint64) *llamacpp.Engine {
				e := testkit.Must(llamacpp.Open(t.Context(), llamacpp.Config{
					Library: testkit.Library(t), Model: testkit.Tiny{Kind: kind, Seed: seed}.Write(t), CacheDir: t.TempDir(), GPUs: []int{}, Slots: 8, Context: 8 * StreamTokens,
				}))
				t.Cleanup(e.Close)
				return e
			}
			e := open(0)
			receiver := testkit.Must(NewReceiver(t.Context(), e))
			sound, foreign := testkit.Must(Prefill(t.Context(), open(0))), testkit.Must(Prefill(t.Context(), open(1)))
			if deviation := testkit.Must(receiver.Deviation(t.Context(), sound)); deviation > 0.02 {
				t.Errorf("sound KV deviates by %g", deviation)
			}
			if deviation := testkit.Must(receiver.Deviation(t.Context(), foreign)); deviation < 0.5 {
				t.Errorf("another model's KV deviates by only %g", deviation)
			}

			times := testkit.Must(Time(t.Context(), e, sound, 8))
			if min(times.Step, times.Sampling, times.Export, times.Import) <= 0 || times.AnswerTokens < leastSteps {
				t.Errorf("got %+v", times)
			}
		})
	}
}
