package llamacpp

import (
	"encoding/binary"
	"slices"
)

// This file has all that Baton knows of how llama.cpp lays a sequence's state out, and only the converter uses it.
//
// A state is a header and a cache. A sliding window adds a second cache, and recurrent layers
// add their own state at the end. Each cache is
//
//	u32 streams (1), u32 cells
//	for each cell: i32 position, u32 sequences (1), with M-RoPE three more i32, then i32 sequence
//	u32 whether V is transposed (0), u32 layers, u32 width of K's rotation, u32 that of V's (0 for none)
//	for each layer's K, then each layer's V: i32 type, u64 row bytes, and a row for each cell
const (
	stateHeaderBytes   = 8
	plainCellBytes     = 12
	multiAxisCellBytes = 24
	layerHeaderBytes   = 12
)

var le = binary.LittleEndian

// savedCache is one cache within a state. Its slices share the state's memory.
type savedCache struct {
	cellCount int
	// prefix is all that comes before the rotations, and is the same in every format.
	prefix                     []byte
	keyRotation, valueRotation int
	tensors                    [][]byte
}

func parseCache(state []byte, cellBytes int) (c savedCache, rest []byte, ok bool) {
	whole := state
	take := func(count, size uint64) (taken []byte) {
		ok = ok && size > 0 && count <= uint64(len(state))/size
		if ok {
			taken, state = state[:count*size], state[count*size:]
		}
		return taken
	}
	ok = true
	counts := take(2, 4)
	if !ok || le.Uint32(counts) != 1 {
		return c, nil, false
	}
	cells := uint64(le.Uint32(counts[4:]))
	cellList, layers := take(cells, uint64(cellBytes)), take(2, 4)
	c.cellCount, c.prefix = int(cells), whole[:len(whole)-len(state)]
	rotations := take(2, 4)
	if !ok || le.Uint32(layers) != 0 {
		return c, nil, false
	}
	c.keyRotation, c.valueRotation = int(le.Uint32(rotations)), int(le.Uint32(rotations[4:]))
	for cell := range slices.Chunk(cellList, cellBytes) {
		ok = ok && le.Uint32(cell[4:]) == 1
	}
	for i := uint64(0); ok && i < 2*uint64(le.Uint32(layers[4:])); i++ {
		tensor := state
		if header := take(1, layerHeaderBytes); ok {
			take(cells, le.Uint64(header[4:]))
		}
		c.tensors = append(c.tensors, tensor[:len(tensor)-len(state)])
	}
	return c, state, ok
}
