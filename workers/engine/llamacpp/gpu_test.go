//go:build gpu

// These tests need two GPUs. Two software Vulkan devices will do; see .ci/run.

package llamacpp

import (
	"fmt"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// backendTolerance allows for a GPU accumulating sums in f16.
const backendTolerance = 1.0

func TestGPUPlacementsExchangeKVWithTheCPU(t *testing.T) {
	first, both := []int{0}, []int{0, 1}
	for name, c := range map[string]struct {
		kind      testkit.Kind
		config    Config
		placement string
	}{
		"the second GPU":     {testkit.Dense, Config{GPUs: []int{1}}, "3 of 3 layers on GPU 1"},
		"quantized KV":       {testkit.Dense, Config{GPUs: first, KVType: "q8_0"}, "3 of 3 layers"},
		"split by layer":     {testkit.Dense, Config{GPUs: both, TensorSplit: []float32{1, 2}}, "split by layer"},
		"split by row":       {testkit.Dense, Config{GPUs: both, GPUSplitMode: "row"}, "split by layer"},
		"split by tensor":    {testkit.Dense, Config{GPUs: both, GPUSplitMode: "tensor"}, "split by tensor"},
		"layers spill":       {testkit.Dense, Config{GPUs: first, GPULayers: 2}, "1 spilled to the CPU"},
		"no memory at all":   {testkit.Dense, Config{GPUs: first, GPUShare: 1e-9}, "3 spilled to the CPU"},
		"experts":            {testkit.Experts, Config{GPUs: first}, "3 of 3 layers"},
		"experts on the CPU": {testkit.Experts, Config{GPUs: first, CPUMoE: true}, "experts spilled"},
		"a sliding window":   {testkit.SlidingWindow, Config{GPUs: both}, "3 of 3 layers"},
		"a hybrid":           {testkit.Hybrid, Config{GPUs: first}, "3 of 3 layers"},
	} {
		t.Run(name, func(t *testing.T) {
			c.config.Model = testkit.Tiny{Kind: c.kind, KVHeads: 2}.Write(t)
			c.config.Context = 256
			c.config.Slots = 2
			c.config.Batch = 64
			gpu := open(t, c.config)
			cpu := open(t, Config{Model: c.config.Model, KVType: c.config.KVType, Context: 256, Slots: 2})
			testkit.WantText(t, gpu.Info().Placement, c.placement)
			if warned := strings.Contains(fmt.Sprint(gpu.Info().Warnings), "no row split"); warned != (c.config.GPUSplitMode == "row") {
				t.Errorf("the warnings are %q", gpu.Info().Warnings)
			}
			for _, ends := range [][2]*Engine{{gpu, cpu}, {cpu, gpu}} {
				from, to := ends[0], ends[1]
				prefill(t, from, 0, testkit.Prompt(1, 70))
				handOff(t, from, 0, to, 1, nil)
				wantClose(t, fmt.Sprint("from ", from.Info().Placement), step(t, to, 1, 5), step(t, from, 0, 5), backendTolerance)
				from.Clear(0)
				to.Clear(1)
			}
		})
	}
}

func TestGPUChoosesAKVTypeThatTakesTheCPUsKV(t *testing.T) {
	first, both := []int{0}, []int{0, 1}
	for name, c := range map[string]struct {
		kind   testkit.Kind
		config Config
		reason string
	}{
		"configured":       {testkit.Dense, Config{GPUs: first, KVType: kvQ8}, ""},
		"one GPU":          {testkit.Dense, Config{GPUs: first, KVType: kvAuto}, "a step at 256 tokens"},
		"layers spill":     {testkit.Dense, Config{GPUs: first, KVType: kvAuto, GPULayers: 2}, "a step at 256 tokens"},
		"a sliding window": {testkit.SlidingWindow, Config{GPUs: both, KVType: kvAuto}, "a step at 256 tokens"},
		"a hybrid":         {testkit.Hybrid, Config{GPUs: first, KVType: kvAuto}, "a step at 256 tokens"},
		"split by tensor":  {testkit.Dense, Config{GPUs: both, KVType: kvAuto, GPUSplitMode: "tensor"}, "a step at 256 tokens"},
	} {
		t.Run(name, func(t *testing.T) {
			c.config.Model = testkit.Tiny{Kind: c.kind, KVHeads: 2}.Write(t)
			c.config.Context = 256
			c.config.Slots = 2
			c.config.Batch = 64
			gpu, cpu := open(t, c.config), open(t, Config{Model: c.config.Model, Context: 256, Slots: 2})
			testkit.WantText(t, gpu.Info().KVTypeReason, c.reason)
			prefill(t, cpu, 0, testkit.Prompt(1, 70))
			handOffAs(t, cpu, gpu, formatOf(gpu))
			wantClose(t, gpu.Info().KVTypeReason, step(t, gpu, 0, 5), step(t, cpu, 0, 5), backendTolerance)
		})
	}
}

func TestGPUSettingsThatCannotWorkAreRefused(t *testing.T) {
	for want, c := range map[string]Config{
		"has one KV head":     {GPUSplitMode: "tensor"},
		"3 shares for 2 GPUs": {TensorSplit: []float32{1, 1, 1}},
	} {
		c.Model = testkit.Tiny{}.Write(t)
		c.GPUs = []int{0, 1}
		_, err := tryOpen(t, c)
		testkit.WantError(t, err, want)
	}
}

func TestGPUSaysHowItsAttentionWorks(t *testing.T) {
	onVulkan := testkit.Must(Inspect(testkit.Library(t))).GPUs[0].Backend == "Vulkan"
	usual := open(t, Config{Model: testkit.Tiny{}.Write(t), GPUs: []int{0}, Context: 256})
	if info := usual.Info(); len(info.Warnings) > 0 || (onVulkan && !info.AttendsWholeCache) {
		t.Errorf("got %+v", info)
	}

	// No backend has a flash attention kernel for heads of this size.
	model := testkit.Tiny{HeadSize: 36}.Write(t)
	gpu, cpu := open(t, Config{Model: model, GPUs: []int{0}, Context: 256, KVType: kvAuto}), open(t, Config{Model: model, Context: 256})
	testkit.WantText(t, fmt.Sprint(gpu.Info().Warnings), "no flash attention")
	prefill(t, cpu, 0, testkit.Prompt(1, 70))
	handOff(t, cpu, 0, gpu, 0, nil)
	wantClose(t, "without flash attention", step(t, gpu, 0, 5), step(t, cpu, 0, 5), backendTolerance)
}

func TestGPUStepsInsideAPrefillChangeNoLogit(t *testing.T) {
	wantPausesToChangeNothing(t, Config{Model: testkit.Tiny{}.Write(t), GPUs: []int{0}})
}
