package llamacpp

import (
	"testing"

	"github.com/baton/baton/services/fixtures"
	"github.com/baton/baton/services/gguf"
)

func TestSizing(t *testing.T) {
	dense := modelFacts{layers: 33, context: 128 << 10}
	sparse := modelFacts{layers: 33, context: 128 << 10, hasExperts: true}
	// A layer takes 100 units, of which experts are 80; 1,024 cells take one unit a layer.
	gpuOf := func(units int) func(shape) bool {
		return func(s shape) bool {
			weights := 100
			if s.expertsOnCPU {
				weights = 20
			}
			return s.gpuLayers*(weights*1024+s.cells) <= units*1024
		}
	}
	hostOf := func(cells int) func(shape) bool { return func(s shape) bool { return s.cells <= cells } }
	plenty := hostOf(maxContext)
	for name, c := range map[string]struct {
		config    Config
		model     modelFacts
		gpu, host func(shape) bool
		want      shape
	}{
		"CPU holds the model's context": {Config{}, dense, nil, plenty, shape{cells: 128 << 10, slots: 16, batch: 512}},
		"CPU short of memory":           {Config{}, dense, nil, hostOf(6000), shape{cells: 5888, slots: 11, batch: 512}},
		"never under the least":         {Config{}, dense, nil, hostOf(0), shape{cells: 4096, slots: 8, batch: 512}},
		"a short model":                 {Config{Prefill: true}, modelFacts{layers: 3, context: 256}, nil, plenty, shape{cells: 2048, slots: 4, batch: 512}},
		"the user's choice":             {Config{Context: 100, Slots: 3, Batch: 64}, dense, nil, hostOf(0), shape{cells: 100, slots: 3, batch: 64}},
		"KV takes the GPU's rest":       {Config{}, dense, gpuOf(33 * 164), plenty, shape{gpuLayers: 33, cells: 64 << 10, slots: 128, batch: 512}},
		"prefill takes large batches":   {Config{Prefill: true}, dense, gpuOf(1 << 20), plenty, shape{gpuLayers: 33, cells: 128 << 10, slots: 16, batch: 2048}},
		"layers spill":                  {Config{}, dense, gpuOf(20 * 104), plenty, shape{gpuLayers: 20, cells: 4096, slots: 8, batch: 512}},
		"experts spill first":           {Config{}, sparse, gpuOf(33 * 28), plenty, shape{gpuLayers: 33, expertsOnCPU: true, cells: 8192, slots: 16, batch: 512}},
		"layers as told":                {Config{GPULayers: 99}, dense, gpuOf(0), plenty, shape{gpuLayers: 33, cells: 4096, slots: 8, batch: 512}},
	} {
		placed := place(c.config, c.model, c.gpu != nil, c.gpu)
		if got := grow(placed, c.config, c.model, c.gpu != nil, c.gpu, c.host); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestKVSpaceFollowsTheChosenType(t *testing.T) {
	model := modelFacts{layers: 33, context: 128 << 10}
	// A layer takes as much as 8,192 cells of f16, or twice as many of q8_0.
	gpu := func(s shape) bool {
		if s.quantized {
			s.cells /= 2
		}
		return s.gpuLayers*(8192+s.cells) <= 20*(8192+leastCells)
	}
	placed := place(Config{KVType: kvAuto}, model, true, gpu)
	for kvType, cells := range map[string]int{kvF16: leastCells, kvQ8: 2 * leastCells} {
		if got := grow(placed, Config{KVType: kvType}, model, true, gpu, func(shape) bool { return true }); got.cells != cells || got.gpuLayers != 20 {
			t.Errorf("%s: got %+v, want %d cells and 20 layers", kvType, got, cells)
		}
	}
}

func TestEstimateOfKVMatchesTheEngine(t *testing.T) {
	for kvType := range kvTypes {
		c := Config{Model: fixtures.Tiny{}.Write(t), KVType: kvType}
		b := fixtures.Must(newBudget(c, fixtures.Must(gguf.Open(c.Model)), nil))
		const cells = 64 << 10
		host, _ := b.estimate(shape{quantized: kvType == kvQ8, cells: cells, slots: 16, batch: 512})
		// An exported block has a few bytes of its own for each cell.
		exported := float64(open(t, c).Info().BlockBytes) * cells / tileTokens
		if ratio := host.kv / exported; ratio < 0.95 || ratio > 1.05 {
			t.Errorf("%s: the estimate is %g bytes, and the engine's blocks add up to %g", kvType, host.kv, exported)
		}
	}
}
