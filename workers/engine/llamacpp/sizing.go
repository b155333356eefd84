package llamacpp

import (
	"cmp"
	"sort"
)

const (
	// leastCells is the KV space that weights give way for.
	leastCells   = 4096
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

// modelFacts is what sizing needs to know of a model.
type modelFacts struct {
	layers     int // the output included
	context    int
	hasExperts bool
}

// ceilings are the defaults where memory is plentiful.
func ceilings(prefill, onGPU bool) shape {
	switch {
	case prefill && onGPU:
		return shape{cells: 32 << 10, slots: 16, batch: 2048}
	case prefill:
		return shape{cells: 8 << 10, slots: 8, batch: 512}
	case onGPU:
		return shape{cells: 1 << 20, slots: 128, batch: 512}
	default:
		return shape{cells: 32 << 10, slots: 16, batch: 512}
	}
}

func (s shape) withCells(cells int, c Config, ceiling shape) shape {
	s.cells = cells
	s.slots = cmp.Or(c.Slots, min(ceiling.slots, max(4, cells/cellsPerSlot)))
	return s
}

// place returns the smallest shape that c allows. It keeps as much of the model on the
// GPUs as leaves room for leastCells, spilling experts before layers.
func place(c Config, model modelFacts, onGPU bool, gpusHold func(shape) bool) shape {
	ceiling := ceilings(c.Prefill, onGPU)
	least := cmp.Or(c.Context, min(leastCells, cmp.Or(c.Slots, ceiling.slots)*model.context))
	s := shape{
		expertsOnCPU: c.CPUMoE && model.hasExperts && onGPU,
		quantized:    c.KVType == kvQ8,
		batch:        cmp.Or(c.Batch, ceiling.batch),
	}.withCells(least, c, ceiling)

	switch {
	case !onGPU:
	case c.GPULayers > 0:
		s.gpuLayers = min(c.GPULayers, model.layers)
	default:
		s.gpuLayers = model.layers
		if model.hasExperts && !gpusHold(s) {
			s.expertsOnCPU = true
		}
		s.gpuLayers = sort.Search(model.layers, func(layers int) bool {
			more := s
			more.gpuLayers = layers + 1
			return !gpusHold(more)
		})
	}
	return s
}

// grow gives the memory that a placed shape leaves to KV of c's type.
func grow(s shape, c Config, model modelFacts, onGPU bool, gpusHold, hostHolds func(shape) bool) shape {
	s.quantized = c.KVType == kvQ8
	if c.Context > 0 {
		return s
	}
	ceiling, least := ceilings(c.Prefill, onGPU), s.cells
	most := min(max(ceiling.cells, model.context), cmp.Or(c.Slots, ceiling.slots)*model.context)
	cellsAt := func(step int) int { return min(most, least+step*cellStep) }
	steps := sort.Search((most-least+cellStep-1)/cellStep, func(step int) bool {
		larger := s.withCells(cellsAt(step+1), c, ceiling)
		return s.gpuLayers > 0 && !gpusHold(larger) || !hostHolds(larger)
	})
	return s.withCells(cellsAt(steps), c, ceiling)
}
