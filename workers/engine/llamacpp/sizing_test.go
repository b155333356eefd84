package llamacpp

import (
	"fmt"
	"slices"
	"testing"

	parser "github.com/gpustack/gguf-parser-go"

	"github.com/baton/baton/services/models/gguf"
	"github.com/baton/baton/services/testkit"
)

func TestSizing(t *testing.T) {
	dense := modelSize{layers: 33, context: 128 << 10}
	sparse := modelSize{layers: 33, context: 128 << 10, hasExperts: true}
	// A layer takes 100 units, of which experts are 80; 1,024 cells take one unit a layer.
	gpuOf := func(units int) func(allocation) bool {
		return func(a allocation) bool {
			weights := 100
			if a.expertsOnCPU {
				weights = 20
			}
			return a.gpuLayers*(weights*1024+a.cells) <= units*1024
		}
	}
	hostOf := func(cells int) func(allocation) bool { return func(a allocation) bool { return a.cells <= cells } }
	windowed := modelSize{layers: 33, context: 64 << 10, slotCells: 4750}
	windowedHost := func(cells int) func(allocation) bool {
		return func(a allocation) bool { return a.cells+a.slots*windowed.slotCells <= cells }
	}
	plenty := hostOf(maxContext)
	for name, c := range map[string]struct {
		config    Config
		model     modelSize
		gpu, host func(allocation) bool
		want      allocation
	}{
		"CPU holds the model's context": {
			Config{}, dense, nil, plenty,
			allocation{cells: 128 << 10, slots: 16, batch: 512},
		},
		"CPU short of memory": {
			Config{}, dense, nil, hostOf(6000),
			allocation{cells: 5888, slots: 11, batch: 512},
		},
		"never under the minimum": {
			Config{}, dense, nil, hostOf(0),
			allocation{cells: 4096, slots: 8, batch: 512},
		},
		"a short model": {
			Config{Prefill: true}, modelSize{layers: 3, context: 256}, nil, plenty,
			allocation{cells: 2048, slots: 4, batch: 512},
		},
		"the user's choice": {
			Config{Context: 100, Slots: 3, Batch: 64}, dense, nil, hostOf(0),
			allocation{cells: 100, slots: 3, batch: 64},
		},
		"the KV cache fills the GPU": {
			Config{}, dense, gpuOf(33 * 164), plenty,
			allocation{gpuLayers: 33, cells: 64 << 10, slots: 128, batch: 512},
		},
		"prefill takes large batches": {
			Config{Prefill: true}, dense, gpuOf(1 << 20), plenty,
			allocation{gpuLayers: 33, cells: 128 << 10, slots: 16, batch: 2048},
		},
		"layers spill": {
			Config{}, dense, gpuOf(20 * 104), plenty,
			allocation{gpuLayers: 20, cells: 4096, slots: 8, batch: 512},
		},
		"experts spill first": {
			Config{}, sparse, gpuOf(33 * 28), plenty,
			allocation{gpuLayers: 33, expertsOnCPU: true, cells: 8192, slots: 16, batch: 512},
		},
		"sliding windows take at most half": {
			Config{}, windowed, nil, windowedHost(100_000),
			allocation{cells: 52224, slots: 10, batch: 512},
		},
		"more slots fill what the KV cache leaves": {
			Config{}, windowed, nil, windowedHost(1 << 20),
			allocation{cells: 64 << 10, slots: 16, batch: 512},
		},
		"configured GPU layers": {
			Config{GPULayers: 99}, dense, gpuOf(0), plenty,
			allocation{gpuLayers: 33, cells: 4096, slots: 8, batch: 512},
		},
	} {
		z := sizer{config: c.config, model: c.model, onGPU: c.gpu != nil, fitsGPUs: c.gpu, fitsHost: c.host}
		if got := z.grow(z.minimal()); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestKVSpaceFollowsTheChosenType(t *testing.T) {
	model := modelSize{layers: 33, context: 128 << 10}
	// A layer takes as much as 8,192 cells of f16, or twice as many of q8_0.
	gpu := func(a allocation) bool {
		if a.quantized {
			a.cells /= 2
		}
		return a.gpuLayers*(8192+a.cells) <= 20*(8192+minCells)
	}
	z := sizer{config: Config{KVType: kvAuto}, model: model, onGPU: true, fitsGPUs: gpu, fitsHost: func(allocation) bool { return true }}
	placed := z.minimal()
	for kvType, cells := range map[string]int{kvF16: minCells, kvQ8: 2 * minCells} {
		placed.quantized = kvType == kvQ8
		if got := z.grow(placed); got.cells != cells || got.gpuLayers != 20 {
			t.Errorf("%s: got %+v, want %d cells and 20 layers", kvType, got, cells)
		}
	}
}

func TestEstimateOfKVMatchesTheEngine(t *testing.T) {
	for kvType := range kvTypes {
		c := Config{Model: testkit.Tiny{}.Write(t), KVType: kvType}
		b := testkit.Must(newMemoryBudget(c, testkit.Must(gguf.Open(c.Model)), nil))
		const cells = 64 << 10
		host, _ := b.estimate(allocation{quantized: kvType == kvQ8, cells: cells, slots: 16, batch: 512})
		// An exported block has a few bytes of its own for each cell.
		exported := float64(open(t, c).Info().BlockBytes) * cells / tileTokens
		if ratio := host.kv / exported; ratio < 0.95 || ratio > 1.05 {
			t.Errorf("%s: the estimate is %g bytes, and the engine's blocks add up to %g", kvType, host.kv, exported)
		}
	}
}

func TestShrinkingChangesOnlyDefaultSizes(t *testing.T) {
	start := allocation{gpuLayers: 3, cells: 6000, slots: 11, batch: 256}
	for name, c := range map[string]struct {
		config        Config
		weightsFailed bool
		want          []string // cells, slots, batch, layers and whether experts have spilled
	}{
		"everything in turn": {Config{}, false, []string{
			"4500 8 256 3 false", "4096 8 256 3 false", "4096 8 128 3 false", "4096 8 64 3 false", "4096 4 64 3 false",
			"4096 4 64 3 true", "4096 4 64 2 true", "4096 4 64 1 true", "4096 4 64 0 true",
		}},
		"only the batch": {Config{Context: 6000, Slots: 11, GPULayers: 3}, false, []string{
			"6000 11 128 3 false", "6000 11 64 3 false",
		}},
		"nothing": {Config{Context: 6000, Slots: 11, Batch: 256, GPULayers: 3}, false, nil},
		"only the weights": {Config{}, true, []string{
			"6000 11 256 3 true", "6000 11 256 2 true", "6000 11 256 1 true", "6000 11 256 0 true",
		}},
	} {
		z := sizer{config: c.config, model: modelSize{layers: 3, context: 8192, hasExperts: true}, onGPU: true}
		var got []string
		for a, ok := z.shrink(start, c.weightsFailed); ok; a, ok = z.shrink(a, c.weightsFailed) {
			got = append(got, fmt.Sprint(a.cells, a.slots, a.batch, a.gpuLayers, a.expertsOnCPU))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func budgetOf(t *testing.T, tiny testkit.Tiny, c Config) *memoryBudget {
	return testkit.Must(newMemoryBudget(c, testkit.Must(gguf.Open(tiny.Write(t))), nil))
}

func TestASlotCostsItsWindowOrRecurrentState(t *testing.T) {
	// The hybrid's state has (3 + 16) × 256 floats, and a cell has 128 f16 values.
	for kind, want := range map[testkit.Kind]int{
		testkit.Dense: 0, testkit.Recurrent: 0, testkit.SlidingWindow: testkit.Window, testkit.Hybrid: 76,
	} {
		if got := budgetOf(t, testkit.Tiny{Kind: kind}, Config{}).slotCells(); got != want {
			t.Errorf("%s: a slot costs %d cells, not %d", kind, got, want)
		}
	}
}

func TestLogitsCountOnTheDeviceOfTheOutputLayer(t *testing.T) {
	a := allocation{gpuLayers: 3, cells: 4096, slots: 16, batch: 2048}
	decoder := budgetOf(t, testkit.Tiny{}, Config{})
	prefiller := budgetOf(t, testkit.Tiny{}, Config{Prefill: true})
	decoder.gpus, prefiller.gpus = 1, 1
	decodeHost, decodeGPU := decoder.estimate(a)
	prefillHost, prefillGPU := prefiller.estimate(a)
	// A decode worker reserves a row of logits for each token of a batch, and a prefill worker one for each of its 17 sequences.
	want := float64((2048 - 17) * testkit.VocabularySize * 4)
	if decodeGPU.compute-prefillGPU.compute != want || decodeHost != prefillHost {
		t.Errorf("decode takes %+v and prefill %+v on the GPU, which should differ by %g", decodeGPU, prefillGPU, want)
	}
}

func TestLatentAttentionIsCountedByItsCompressedRow(t *testing.T) {
	deepSeek := memoryBudget{arch: parser.GGUFArchitecture{
		AttentionKeyLength: 576, AttentionValueLength: 512, AttentionKeyLengthMLA: 192, AttentionValueLengthMLA: 128,
	}}
	if values := 320 * deepSeek.latentCorrection(); values != 576 {
		t.Errorf("a token takes %g values in a layer", values)
	}
}
