package inprocess

import (
	"context"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/sim"
)

// slowExports is an engine whose exports take a time for each block.
type slowExports struct {
	engine.Engine
	blockTime time.Duration
}

func (e slowExports) Export(slot, start, end int) ([]byte, error) {
	time.Sleep(e.blockTime * time.Duration((end-start+63)/64))
	return e.Engine.Export(slot, start, end)
}

// newSlowExporter has one colocated worker, whose steps leave most of the ITL objective free.
func newSlowExporter(t *testing.T, blockTime, itl time.Duration) (*cluster, *worker) {
	c := newCluster(t, "", gateway.Config{Sharing: "shared", Objectives: policy.Objectives{policy.Interactive: {TTFT: time.Minute, ITL: itl}}})
	w, load := c.start(
		workers.Config{Role: roles.Decode, CalibrationTime: 200 * time.Millisecond},
		func(context.Context) (engine.Engine, func(), error) {
			opened, err := sim.Open(sim.Config{TokenBytes: 16})
			return slowExports{opened, blockTime}, func() {}, err
		},
	)
	load()
	return c, w
}

func (c *cluster) awaitStream(w *worker) *call {
	stream := c.begin(greedy(testkit.Prompt(9, 1), 100_000))
	testkit.Eventually(c.t, "a stream runs", func() bool { return c.presenceOf(w).GetCounters().GetGeneratedTokens() > 1 })
	return stream
}

func TestExportsAreSpreadOverTheGapsOfRunningStreams(t *testing.T) {
	// Half of what the objective leaves holds at most four blocks.
	c, w := newSlowExporter(t, 50*time.Millisecond, 500*time.Millisecond)
	defer c.awaitStream(w).leave()
	w.forgetWarmUp()
	c.generate(greedy(seeded(12*64), 30))
	if most := w.counts().mostExportedInAGap; most == 0 || most > 4*64 {
		t.Errorf("%d tokens were exported between two steps", most)
	}
	if again := c.generate(greedy(seeded(12*64), 1)); again.GetRecord().GetPromptTokensOnDecode() != 1 {
		t.Errorf("the deferred blocks were not cached: %v", again.GetRecord())
	}
	if costs := c.presenceOf(w).GetCosts(); costs.GetExportToken() < 0.04/64 || costs.GetSampleSequence() <= 0 {
		t.Errorf("exports and sampling are not in the costs: %v", costs)
	}
}

func TestAnExportThatFitsNoGapIsSkipped(t *testing.T) {
	c, w := newSlowExporter(t, 250*time.Millisecond, 500*time.Millisecond)
	several := greedy(seeded(70), 5)
	several.Parameters.N = new(int32(3))
	stream := c.awaitStream(w)
	w.forgetWarmUp()
	contended := c.generate(several)
	testkit.Eventually(
		t,
		"the skipped tokens are counted",
		func() bool { return c.presenceOf(w).GetCounters().GetSkippedExportTokens() >= 70 },
	)
	if most := w.counts().mostExportedInAGap; most > 0 {
		t.Errorf("%d tokens were exported between two steps", most)
	}
	stream.leave()
	c.awaitIdle(w)

	// With nobody else waiting, the prompt is copied for the other answers as usual.
	alone := c.generate(several)
	if !slices.EqualFunc(
		contended.GetChoices(),
		alone.GetChoices(),
		func(a, b *batonv1.Choice) bool { return slices.Equal(a.GetTokenIds(), b.GetTokenIds()) },
	) {
		t.Errorf("without a copy of the prompt the answers are %v, not %v", contended.GetChoices(), alone.GetChoices())
	}
	c.awaitIdle(w)
	c.generate(greedy(seeded(70), 5))
	c.awaitIdle(w)
	if again := c.generate(greedy(seeded(70), 1)); again.GetRecord().GetPromptTokensOnDecode() != 1 {
		t.Errorf("an idle worker saved nothing: %v", again.GetRecord())
	}
}

// otherRelease is an engine that has another KV state format.
type otherRelease struct{ engine.Engine }

func (e otherRelease) Info() engine.Info {
	info := e.Engine.Info()
	info.Fingerprint = proto.CloneOf(info.Fingerprint)
	info.Fingerprint.StateFormat = "llama.cpp/ggml-0.12.x/unified/flash"
	return info
}

func TestWorkersOfTwoEngineVersionsShareAGateway(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Split: route.Always, Sharing: "shared"})
	addOld := func(role string) *worker {
		w, load := c.start(workers.Config{Role: role, ID: "old-" + role}, func(context.Context) (engine.Engine, func(), error) {
			opened, err := sim.Open(sim.Config{Prefill: role == roles.Prefill, TokenBytes: 16})
			return otherRelease{opened}, func() {}, err
		})
		load()
		return w
	}
	addOld(roles.Prefill)
	oldDecode := addOld(roles.Decode)
	c.addSim(workers.Config{Role: roles.Prefill, ID: "new-prefill"}, sim.Config{})
	c.addSim(workers.Config{Role: roles.Decode, ID: "new-decode"}, sim.Config{})
	var calls []*call
	for seed := range 8 {
		calls = append(calls, c.begin(greedy(testkit.Prompt(seed, 300), 20)))
	}
	for _, call := range calls {
		wantSplit(t, call.result())
		if r := call.result().GetRecord(); r.GetPrefillWorker()[:3] != r.GetDecodeWorker()[:3] {
			t.Errorf("KV crossed versions: %v", r)
		}
	}
	c.remove(oldDecode)
	wantSplit(t, c.generate(greedy(testkit.Prompt(0, 300), 20)))
}
