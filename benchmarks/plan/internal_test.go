package plan

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/baton/baton/benchmarks/plan/internal/simulate"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
)

func TestQueueingMatchesMD1(t *testing.T) {
	// The worker prefills 64 tokens in the service time, and takes no time for anything else.
	const service = 0.1
	oneAtATime := &machine{kind: simulate.Kind{
		Costs:    &batonv1.Costs{ChunkToken: service / 64},
		Capacity: &batonv1.Capacity{ContextTokens: 100, KvTokens: 100_000, Slots: 256, BatchTokens: 64, KvTokenBytes: 1},
	}}
	d := design{Fleet: policy.Fleet{Prefill: 1, Decode: 1}, prefillOn: oneAtATime, decodeOn: oneAtATime, split: route.Always}
	for _, rate := range []float64{5, 8, 9} {
		e := testkit.Must(newEvaluator(Config{
			Rate: rate, Objective: score.Objective{TTFT: time.Hour},
			Workload: workload.Spec{Input: workload.Fixed(65), Output: workload.Fixed(1), Burst: 1, Seed: 1, Requests: int(200_000 * rate / 9)},
		}))
		samples := testkit.Must(e.cluster(d).Run(t.Context(), e.requests))
		want := 1000 * (service + rate*service*service/(2*(1-rate*service)))
		got := score.Summarize(samples, e.objective).TTFT.Mean
		t.Logf("at %g requests/s: %.1f ms, and M/D/1 gives %.1f", rate, got, want)
		if math.Abs(got/want-1) > 0.02 {
			t.Fail()
		}
	}
}

func TestTheSearchFindsTheFirstOfTheHighestCandidates(t *testing.T) {
	testkit.Property(t, func(r *rapid.T) {
		limits := rapid.SliceOfN(rapid.IntRange(-120, 120), 1, 6).Draw(r, "limits")
		s := levelSearch{start: rapid.IntRange(-120, 120).Draw(r, "start"), stride: 3, lowest: -100, highest: 100}
		indexes := make([]int, len(limits))
		for i := range limits {
			indexes[i] = i
			limits[i] = min(max(limits[i], s.lowest-1), s.highest)
		}
		best, level := highestPassing(s, indexes, func(i, level int) bool { return level <= limits[i] })
		if want := slices.Max(limits); level != want || best != slices.Index(limits, want) {
			r.Fatalf("it found candidate %d at level %d", best, level)
		}
	})
}

func TestRatiosFillTheGPUs(t *testing.T) {
	for want, sizes := range map[string][3]int{"1:3 2:2 3:1 ": {2, 2, 8}, "2:1 ": {2, 4, 8}, "1:2 3:1 ": {2, 4, 11}, "": {4, 8, 8}} {
		got := ""
		for _, d := range ratiosOf(design{prefillOn: &machine{GPUs: sizes[0]}, decodeOn: &machine{GPUs: sizes[1]}}, sizes[2]) {
			got += d.Fleet.String() + " "
		}
		if got != want {
			t.Errorf("%d give the ratios %q, want %q", sizes, got, want)
		}
	}
}

func TestAMixtureReadsOnlyTheExpertsThatItsBatchNeeds(t *testing.T) {
	all := testkit.Must(readCatalogue(""))
	mixture := all.models["qwen3-30b-a3b"].Shape
	asIfDense := mixture
	asIfDense.Experts = 0
	tpot := func(m models.Shape, streams int) float64 {
		kind := estimateWorker(m, all.gpus["h100"], 1, "f16")
		var requests []workload.Request
		for id := range uint64(streams) {
			requests = append(requests, workload.Request{Input: 8, Output: 50, Parts: []workload.Part{{ID: id, Tokens: 8}}})
		}
		samples := testkit.Must(simulate.Cluster{Fleet: policy.Fleet{Decode: 1}, Decoder: kind}.Run(t.Context(), requests))
		return samples[0].TPOT
	}
	// One token needs 8 of 128 experts, which are 95% of the weights.
	for streams, want := range map[int]float64{1: 0.11, 128: 1} {
		got := tpot(mixture, streams) / tpot(asIfDense, streams)
		if math.Abs(got-want) > 0.03 {
			t.Errorf("a step of %d sequences takes %.3f of the time to read all weights, want %g", streams, got, want)
		}
	}
}

func TestTheCataloguesKVSizesFollowTheArchitectures(t *testing.T) {
	all := testkit.Must(readCatalogue(""))
	for name, want := range map[string]int32{
		"llama-3.1-70b": 80 * 2 * 8 * 128 * 2, "deepseek-v3.1": 61 * 576 * 2,
		"gpt-oss-20b": 12 * 2 * 8 * 64 * 2, "qwen3-next-80b-a3b": 12 * 2 * 2 * 256 * 2,
	} {
		m := all.models[name].Shape
		kind := estimateWorker(m, all.gpus["h200"], 8, "f16")
		if got := kind.Capacity.GetKvTokenBytes(); got != want || (kind.StateTokens > 0) != (m.KVLayers > 0) {
			t.Errorf("%s has %d bytes for a token, want %d; its state is %d tokens", name, got, want, kind.StateTokens)
		}
	}
}
