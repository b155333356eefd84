package sched

import (
	"math/rand/v2"
	"testing"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
)

// Otherwise prompts crawl wherever a call's fixed cost alone misses the objective.
func TestALocalChunkIsNeverCutForATrifle(t *testing.T) {
	const batch = 4096
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		costs := &batonv1.Costs{Chunk: random.Float64(), ChunkToken: random.Float64() * 1e-4, ChunkPair: random.Float64() * 1e-9}
		start := random.IntN(10_000)
		step := costs.GetChunk() * (0.5 + random.Float64())
		itl := 0.1 * random.Float64()
		took := func(tokens int) float64 { return cost.PrefillTime(costs, start, start+tokens, tokens) }
		got := ChunkWithinITL(costs, start, batch, Gap{Step: step, ITL: itl})
		if got < batch && took(got+kvtransfer.BlockTokens) < 1.05*took(shortestChunk) {
			t.Fatalf("%v, step %g: only %d tokens, though more take no longer", costs, step, got)
		}
		if took(got) > max(step, itl, 1.2*took(shortestChunk)) {
			t.Fatalf("%v, step %g: %d tokens take %g s", costs, step, got, took(got))
		}
	}
}

func TestExportsAndImportsTogetherKeepAnObjectiveThatTheStepKeeps(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		costs := &batonv1.Costs{ExportToken: random.Float64() * 1e-3}
		step, itl := 0.1*random.Float64(), 0.1*random.Float64()
		room := ExportLimit(costs, step, itl)
		if step <= itl && step+2*room > itl || step > itl && room < cost.ExportTime(costs, kvtransfer.BlockTokens) {
			t.Fatalf("a step of %g s under an objective of %g leaves %g", step, itl, room)
		}
	}
}

func TestTheDiskIsUsedOnlyWhereItIsFaster(t *testing.T) {
	for diskToken, want := range map[float64]bool{1e-6: true, 1e-3: false} {
		costs := &batonv1.Costs{DiskToken: diskToken, ChunkToken: 1e-4, LinkToken: 1e-5}
		if DiskBeatsPrefill(costs, 512, 64, 1000, 2000) != want || DiskBeatsLink(costs) != want {
			t.Errorf("a disk that takes %g s for a token must be used: %t", diskToken, want)
		}
	}
}
