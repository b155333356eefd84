package llamacpp

import (
	"cmp"
	"sort"
)

const (
	// leastCells is the KV space that weights give way for.
	leastCells   = 4096
	leastSlots   = 4
	cellsPerSlot = 512
	cellStep     = 256
)

// shape is how a model is laid out in memory.
type shape struct {
	gpuLayers    int // the output counts as a layer
	expertsOnCPU bool
	quantized    bool // the KV
	cells        int
	slots        int
	batch        int
}

func (s shape) kvType() string {
	if s.quantized {
		return kvQ8
	}
	return kvF16
}

// batchRoom is the most tokens in one call. A step of every slot must fit, also with a small batch.
func (s shape) batchRoom() int { return max(s.batch, s.slots+1) }

// outputs is the most rows of logits in one call. llama.cpp reserves device memory for them all,
// so a prefill worker, which checks no drafts, gets one for each sequence.
func (s shape) outputs(prefill bool) int {
	if prefill {
		return s.slots + 1
	}
	return s.batchRoom()
}

// modelFacts is what sizing needs to know of a model.
type modelFacts struct {
	layers     int // the output included
	context    int
	hasExperts bool
	// slotCells is what a slot's own sliding window or recurrent state costs, in cells of KV space.
	slotCells int
}

// sizer chooses the sizes that a Config leaves open.
type sizer struct {
	config              Config
	model               modelFacts
	onGPU               bool
	gpusHold, hostHolds func(shape) bool
}

// ceiling has the defaults where memory is plentiful.
func (z sizer) ceiling() shape {
	switch {
	case z.config.Prefill && z.onGPU:
		return shape{cells: 32 << 10, slots: 16, batch: 2048}
	case z.config.Prefill:
		return shape{cells: 8 << 10, slots: 8, batch: 512}
	case z.onGPU:
		return shape{cells: 1 << 20, slots: 128, batch: 512}
	default:
		return shape{cells: 32 << 10, slots: 16, batch: 512}
	}
}

// slotsFor gives a slot to every so many cells.
func (z sizer) slotsFor(cells, cellsEach int) int {
	return cmp.Or(z.config.Slots, min(z.ceiling().slots, max(leastSlots, cells/cellsEach)))
}

// withCells sets the slots too, so that their own state takes no more memory than the KV space.
func (z sizer) withCells(s shape, cells int) shape {
	s.cells = cells
	s.slots = z.slotsFor(cells, max(cellsPerSlot, z.model.slotCells))
	return s
}

// longestUse is the KV space that every slot would take with a full context.
func (z sizer) longestUse() int { return cmp.Or(z.config.Slots, z.ceiling().slots) * z.model.context }

// place returns the smallest shape that the config allows. It keeps as much of the model on the
// GPUs as leaves room for leastCells, spilling experts before layers.
func (z sizer) place() shape {
	c := z.config
	s := shape{
		expertsOnCPU: c.CPUMoE && z.model.hasExperts && z.onGPU,
		quantized:    c.KVType == kvQ8,
		batch:        cmp.Or(c.Batch, z.ceiling().batch),
	}
	s = z.withCells(s, cmp.Or(c.Context, min(leastCells, z.longestUse())))

	switch {
	case !z.onGPU:
	case c.GPULayers > 0:
		s.gpuLayers = min(c.GPULayers, z.model.layers)
	default:
		s.gpuLayers = z.model.layers
		if z.model.hasExperts && !z.gpusHold(s) {
			s.expertsOnCPU = true
		}
		s.gpuLayers = sort.Search(z.model.layers, func(layers int) bool {
			more := s
			more.gpuLayers = layers + 1
			return !z.gpusHold(more)
		})
	}
	return s
}

func (z sizer) holds(s shape) bool { return (s.gpuLayers == 0 || z.gpusHold(s)) && z.hostHolds(s) }

// grow gives the memory that a placed shape leaves to KV space, and what that leaves to more slots.
func (z sizer) grow(s shape) shape {
	if z.config.Context == 0 {
		least := s.cells
		most := min(max(z.ceiling().cells, z.model.context), z.longestUse())
		cellsAt := func(step int) int { return min(most, least+step*cellStep) }
		steps := sort.Search((most-least+cellStep-1)/cellStep, func(step int) bool { return !z.holds(z.withCells(s, cellsAt(step+1))) })
		s = z.withCells(s, cellsAt(steps))
	}
	s.slots += sort.Search(z.slotsFor(s.cells, cellsPerSlot)-s.slots, func(added int) bool {
		more := s
		more.slots += added + 1
		return !z.holds(more)
	})
	return s
}

// shrink returns the shape to try after one that did not fit, or false if the config allows no smaller.
// It gives up KV space and its slots first, then the batch, then more slots, and only then layers on the GPU.
// With onlyWeights set, it goes straight to those.
func (z sizer) shrink(s shape, onlyWeights bool) (shape, bool) {
	c := z.config
	switch {
	case !onlyWeights && c.Context == 0 && s.cells > leastCells:
		s = z.withCells(s, max(leastCells, s.cells*3/4))
	case !onlyWeights && c.Batch == 0 && s.batch > tileTokens:
		s.batch /= 2
	case !onlyWeights && c.Slots == 0 && s.slots > leastSlots:
		s.slots = max(leastSlots, s.slots/2)
	case c.GPULayers == 0 && s.gpuLayers > 0 && z.model.hasExperts && !s.expertsOnCPU:
		s.expertsOnCPU = true
	case c.GPULayers == 0 && s.gpuLayers > 0:
		s.gpuLayers = s.gpuLayers * 3 / 4
	default:
		return s, false
	}
	return s, true
}
