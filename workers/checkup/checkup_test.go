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

func TestAHandOffIsCheckedAndTimedOnEveryKindOfModel(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			open := func(seed uint64) *llamacpp.Engine {
				e := testkit.Must(llamacpp.Open(t.Context(), llamacpp.Config{
					Library: testkit.Library(t), Model: testkit.Tiny{Kind: kind, Seed: seed}.Write(t), CacheDir: t.TempDir(),
					GPUs: []int{}, Slots: 8, Context: 8 * StreamTokens,
				}))
				t.Cleanup(e.Close)
				return e
			}
			e := open(0)
			receiver := testkit.Must(NewReceiver(t.Context(), e))
			correct := testkit.Must(Prefill(t.Context(), open(0)))
			otherModel := testkit.Must(Prefill(t.Context(), open(1)))
			if deviation := testkit.Must(receiver.Deviation(t.Context(), correct)); deviation > 0.02 {
				t.Errorf("correct KV deviates by %g", deviation)
			}
			if deviation := testkit.Must(receiver.Deviation(t.Context(), otherModel)); deviation < 0.5 {
				t.Errorf("another model's KV deviates by only %g", deviation)
			}

			times := testkit.Must(Time(t.Context(), e, correct, 8))
			if min(times.Step, times.Sampling, times.Export, times.Import) <= 0 || times.AnswerTokens < minSteps {
				t.Errorf("got %+v", times)
			}
		})
	}
}
