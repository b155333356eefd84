package llamacpp

import (
	"cmp"
	"sort"
)

const (
	// minCells is the smallest default KV cache. Layers are left on the CPU if necessary to make room for it.
	minCells = 4096
	// minSlots is the smallest default number of slots. Above it, there is one slot for every cellsPerSlot cells.
	minSlots     = 4
	cellsPerSlot = 512
	// cellStep is the granularity of the default KV cache's size.
	cellStep = 256
	// draftSnapshots is how many drafts a recurrent state can take back. Each takes another copy of every slot's state.
	draftSnapshots = 2
)

// allocation is one choice of the sizes that decide how much memory an engine takes, and on which devices.
type allocation struct {
	// gpuLayers is how many layers are on the GPUs. The output layer counts as one.
	gpuLayers    int
	expertsOnCPU bool
	// quantized is set if the KV type is q8_0 instead of f16.
	quantized bool
	// cells is the size of the KV cache in tokens.
	cells int
	slots int
	batch int
	// snapshots is how many earlier copies of its recurrent state each slot keeps.
	snapshots int
}

// smallestAllocation is for contexts that are created only to see how llama.cpp reacts.
var smallestAllocation = allocation{cells: tileTokens, slots: 1, batch: tileTokens}

func (a allocation) kvType() string {
	if a.quantized {
		return kvQ8
	}
	return kvF16
}

// maxBatchTokens returns the most tokens in one call. A step of all slots must fit even if the batch setting is smaller.
func (a allocation) maxBatchTokens() int { return max(a.batch, a.slots+1) }

// maxLogitRows returns the most rows of logits in one call. llama.cpp reserves device memory for all of them, so a prefill
// worker, which checks no drafts, gets only one row for each sequence.
func (a allocation) maxLogitRows(prefill bool) int {
	if prefill {
		return a.slots + 1
	}
	return a.maxBatchTokens()
}

// modelSize is what sizing needs to know about a model.
type modelSize struct {
	// layers includes the output layer.
	layers int
	// context is the length of the longest sequence that the model supports.
	context    int
	hasExperts bool
	// slotCells is the memory of one slot's own sliding window or recurrent state, as an equivalent number of cells.
	slotCells int
}

// sizer chooses the sizes that a Config leaves at their defaults. It starts from minimal, then calls grow once, and then
// shrink after each failure to allocate. It is pure: it learns about memory only through fitsGPUs and fitsHost.
type sizer struct {
	config             Config
	model              modelSize
	onGPU              bool
	fitsGPUs, fitsHost func(allocation) bool
}

// ceiling returns the default sizes where memory is plentiful.
func (z sizer) ceiling() allocation {
	prefill := allocation{cells: 8 << 10, slots: 8, batch: 512}
	decode := allocation{cells: 32 << 10, slots: 16, batch: 512}
	if z.onGPU {
		prefill = allocation{cells: 32 << 10, slots: 16, batch: 2048}
		decode = allocation{cells: 1 << 20, slots: 128, batch: 512}
	}
	switch {
	case z.config.Prefill && z.config.Elastic:
		decode.batch = prefill.batch
		return decode
	case z.config.Prefill:
		return prefill
	default:
		return decode
	}
}

// maxCells returns the default size of the KV cache where memory is plentiful.
func (z sizer) maxCells() int {
	return min(max(z.ceiling().cells, z.model.context), z.maxUsefulCells())
}

// beside returns the allocation of a prefill context that shares its weights with a decode context. Its KV cache grows and
// shrinks with that context's, since it needs room for any prompt that the other can take.
func (z sizer) beside(decode allocation) allocation {
	a := decode
	a.snapshots = 0
	a.quantized = z.config.KVType == kvQ8
	a.batch = cmp.Or(z.config.Batch, z.ceiling().batch)
	return z.withCells(a, cmp.Or(z.config.Context, min(decode.cells, z.maxCells())))
}

// slotsFor returns the configured number of slots, or else one slot for every cellsEach cells.
func (z sizer) slotsFor(cells, cellsEach int) int {
	return cmp.Or(z.config.Slots, min(z.ceiling().slots, max(minSlots, cells/cellsEach)))
}

// withCells sets the size of the KV cache, and a number of slots whose sliding windows or recurrent states take no more
// memory than that cache.
func (z sizer) withCells(a allocation, cells int) allocation {
	a.cells = cells
	a.slots = z.slotsFor(cells, max(cellsPerSlot, z.model.slotCells))
	return a
}

// maxUsefulCells returns the size of a KV cache in which every slot has the model's full context.
func (z sizer) maxUsefulCells() int {
	return cmp.Or(z.config.Slots, z.ceiling().slots) * z.model.context
}

// minimal returns the allocation with the smallest KV cache that the config allows, and with as much of the model on the
// GPUs as leaves room for that cache. Experts move to the CPU before whole layers do.
func (z sizer) minimal() allocation {
	c := z.config
	a := allocation{
		expertsOnCPU: c.CPUMoE && z.model.hasExperts && z.onGPU,
		quantized:    c.KVType == kvQ8,
		batch:        cmp.Or(c.Batch, z.ceiling().batch),
	}
	a = z.withCells(a, cmp.Or(c.Context, min(minCells, z.maxUsefulCells())))

	switch {
	case !z.onGPU:
	case c.GPULayers > 0:
		a.gpuLayers = min(c.GPULayers, z.model.layers)
	default:
		a.gpuLayers = z.model.layers
		if z.model.hasExperts && !z.fitsGPUs(a) {
			a.expertsOnCPU = true
		}
		a.gpuLayers = sort.Search(z.model.layers, func(layers int) bool {
			more := a
			more.gpuLayers = layers + 1
			return !z.fitsGPUs(more)
		})
	}
	return a
}

func (z sizer) fits(a allocation) bool {
	return (a.gpuLayers == 0 || z.fitsGPUs(a)) && z.fitsHost(a)
}

// grow enlarges the KV cache to fill the free memory, and gives any memory that is then left to more slots.
func (z sizer) grow(a allocation) allocation {
	if z.config.Context == 0 {
		startCells := a.cells
		maxCells := z.maxCells()
		maxSteps := (maxCells - startCells + cellStep - 1) / cellStep
		cellsAt := func(step int) int { return min(maxCells, startCells+step*cellStep) }
		steps := sort.Search(maxSteps, func(step int) bool { return !z.fits(z.withCells(a, cellsAt(step+1))) })
		a = z.withCells(a, cellsAt(steps))
	}
	a.slots += sort.Search(z.slotsFor(a.cells, cellsPerSlot)-a.slots, func(added int) bool {
		more := a
		more.slots += added + 1
		return !z.fits(more)
	})
	return a
}

// growWithSnapshots is grow for a recurrent model that is to speculate. Speculation pays only at light load,
// so it gets no snapshots if they would cost a slot, or more than a quarter of the KV cache.
func (z sizer) growWithSnapshots(a allocation) allocation {
	without := z.grow(a)
	a.snapshots = draftSnapshots
	with := z.grow(a)
	if z.fits(with) && with.slots >= without.slots && 4*with.cells >= 3*without.cells {
		return with
	}
	return without
}

// shrink returns the allocation to try after one that did not fit, or false if the config allows no smaller one. It gives
// up snapshots first, then KV cache and the slots that go with it, batch size, more slots, and only then weights on the GPUs.
// If the weights themselves did not load, the context's size is irrelevant, so it goes straight to the weights.
func (z sizer) shrink(a allocation, weightsFailed bool) (allocation, bool) {
	c := z.config
	switch {
	case !weightsFailed && a.snapshots > 0:
		a.snapshots = 0
	case !weightsFailed && c.Context == 0 && a.cells > minCells:
		a = z.withCells(a, max(minCells, a.cells*3/4))
	case !weightsFailed && c.Batch == 0 && a.batch > tileTokens:
		a.batch /= 2
	case !weightsFailed && c.Slots == 0 && a.slots > minSlots:
		a.slots = max(minSlots, a.slots/2)
	case c.GPULayers == 0 && a.gpuLayers > 0 && z.model.hasExperts && !a.expertsOnCPU:
		a.expertsOnCPU = true
	case c.GPULayers == 0 && a.gpuLayers > 0:
		a.gpuLayers = a.gpuLayers * 3 / 4
	default:
		return a, false
	}
	return a, true
}
