//go:build gpu

// These tests need two GPUs. Two software Vulkan devices will do; see .ci/run.

package llamacpp

import (
	"fmt"
	"strings"
	"testing"

	"github.com/baton/baton/services/fixtures"
)

// acrossBackends allows for a GPU's f16 sums.
const acrossBackends = 1.0

func TestGPUPlacementsExchangeKVWithTheCPU(t *testing.T) {
	first, both := []int{0}, []int{0, 1}
	for name, c := range map[string]struct {
		kind      fixtures.Kind
		config    Config
		placement string
	}{
		"the second GPU":     {fixtures.Dense, Config{GPUs: []int{1}}, "3 of 3 layers on GPU 1"},
		"quantized KV":       {fixtures.Dense, Config{GPUs: first, KVType: "q8_0"}, "3 of 3 layers"},
		"split by layer":     {fixtures.Dense, Config{GPUs: both, TensorSplit: []float32{1, 2}}, "split by layer"},
		"split by row":       {fixtures.Dense, Config{GPUs: both, GPUSplitMode: "row"}, "split by layer"},
		"split by tensor":    {fixtures.Dense, Config{GPUs: both, GPUSplitMode: "tensor"}, "split by tensor"},
		"layers spill":       {fixtures.Dense, Config{GPUs: first, GPULayers: 2}, "1 spilled to the CPU"},
		"no memory at all":   {fixtures.Dense, Config{GPUs: first, GPUShare: 1e-9}, "3 spilled to the CPU"},
		"experts":            {fixtures.Experts, Config{GPUs: first}, "3 of 3 layers"},
		"experts on the CPU": {fixtures.Experts, Config{GPUs: first, CPUMoE: true}, "experts spilled"},
		"a sliding window":   {fixtures.SlidingWindow, Config{GPUs: both}, "3 of 3 layers"},
		"a hybrid":           {fixtures.Hybrid, Config{GPUs: first}, "3 of 3 layers"},
	} {
		t.Run(name, func(t *testing.T) {
			c.config.Model, c.config.Context, c.config.Slots, c.config.Batch = fixtures.Tiny{Kind: c.kind, KVHeads: 2}.Write(t), 256, 2, 64
			gpu := open(t, c.config)
			cpu := open(t, Config{Model: c.config.Model, KVType: c.config.KVType, Context: 256, Slots: 2})
			fixtures.WantText(t, gpu.Info().Placement, c.placement)
			if warned := strings.Contains(fmt.Sprint(gpu.Info().Warnings), "no row split"); warned != (c.config.GPUSplitMode == "row") {
				t.Errorf("the warnings are %q", gpu.Info().Warnings)
			}
			for _, ends := range [][2]*Engine{{gpu, cpu}, {cpu, gpu}} {
				from, to := ends[0], ends[1]
				fill(t, from, 0, fixtures.Prompt(1, 70))
				handOver(t, from, 0, to, 1, nil)
				wantClose(t, fmt.Sprint("from ", from.Info().Placement), step(t, to, 1, 5), step(t, from, 0, 5), acrossBackends)
				from.Clear(0)
				to.Clear(1)
			}
		})
	}
}

func TestGPUChoosesAKVTypeThatTakesTheCPUsKV(t *testing.T) {
	first, both := []int{0}, []int{0, 1}
	for name, c := range map[string]struct {
		kind   fixtures.Kind
		config Config
		reason string
	}{
		"told":             {fixtures.Dense, Config{GPUs: first, KVType: kvQ8}, ""},
		"one GPU":          {fixtures.Dense, Config{GPUs: first, KVType: kvAuto}, "a step at 256 tokens"},
		"layers spill":     {fixtures.Dense, Config{GPUs: first, KVType: kvAuto, GPULayers: 2}, "a step at 256 tokens"},
		"a sliding window": {fixtures.SlidingWindow, Config{GPUs: both, KVType: kvAuto}, "a step at 256 tokens"},
		"a hybrid":         {fixtures.Hybrid, Config{GPUs: first, KVType: kvAuto}, "a step at 256 tokens"},
		"split by tensor":  {fixtures.Dense, Config{GPUs: both, KVType: kvAuto, GPUSplitMode: "tensor"}, "a step at 256 tokens"},
	} {
		t.Run(name, func(t *testing.T) {
			c.config.Model, c.config.Context, c.config.Slots, c.config.Batch = fixtures.Tiny{Kind: c.kind, KVHeads: 2}.Write(t), 256, 2, 64
			gpu, cpu := open(t, c.config), open(t, Config{Model: c.config.Model, Context: 256, Slots: 2})
			fixtures.WantText(t, gpu.Info().KVTypeReason, c.reason)
			fill(t, cpu, 0, fixtures.Prompt(1, 70))
			handOverAs(t, cpu, gpu, formatOf(gpu))
			wantClose(t, gpu.Info().KVTypeReason, step(t, gpu, 0, 5), step(t, cpu, 0, 5), acrossBackends)
		})
	}
}

func TestGPUSettingsThatCannotWorkAreRefused(t *testing.T) {
	for want, c := range map[string]Config{
		"has one KV head":     {GPUSplitMode: "tensor"},
		"3 shares for 2 GPUs": {TensorSplit: []float32{1, 1, 1}},
	} {
		c.Model, c.GPUs = fixtures.Tiny{}.Write(t), []int{0, 1}
		_, err := tryOpen(t, c)
		fixtures.WantError(t, err, want)
	}
}

func TestGPUSaysHowItsAttentionWorks(t *testing.T) {
	vulkan := fixtures.Must(Inspect(fixtures.Library(t))).GPUs[0].Backend == "Vulkan"
	usual := open(t, Config{Model: fixtures.Tiny{}.Write(t), GPUs: []int{0}, Context: 256})
	if info := usual.Info(); len(info.Warnings) > 0 || vulkan && !info.AttendsWholeCache {
		t.Errorf("got %+v", info)
	}

	// No backend has a flash attention kernel for heads of this size.
	model := fixtures.Tiny{HeadSize: 36}.Write(t)
	gpu, cpu := open(t, Config{Model: model, GPUs: []int{0}, Context: 256, KVType: kvAuto}), open(t, Config{Model: model, Context: 256})
	fixtures.WantText(t, fmt.Sprint(gpu.Info().Warnings), "no flash attention")
	fill(t, cpu, 0, fixtures.Prompt(1, 70))
	handOver(t, cpu, 0, gpu, 0, nil)
	wantClose(t, "without flash attention", step(t, gpu, 0, 5), step(t, cpu, 0, 5), acrossBackends)
}
