package llamacpp

import (
	"encoding/binary"
	"slices"
)

// A state is a header and a cache. A sliding window adds a second cache, and recurrent layers
// add their own state at the end. Each cache is
//
//	u32 streams (1), u32 cells
//	for each cell: i32 position, u32 sequences (1), i32 sequence
//	u32 whether V is transposed (0), u32 layers
//	for each layer's K, then each layer's V: i32 type, u64 row bytes, and a row for each cell
const (
	stateHeaderBytes = 8
	cellBytes        = 12
	layerHeaderBytes = 12
)

var le = binary.LittleEndian

// savedCache is one cache within a state. Its slices share the state's memory.
type savedCache struct {
	cells   []byte
	layers  []byte // the two counts before the tensors
	tensors [][]byte
}

func parseCache(state []byte) (c savedCache, rest []byte, ok bool) {
	take := func(count, size uint64) (taken []byte) {
		if ok = ok && size > 0 && count <= uint64(len(state))/size; ok {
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
	c.cells, c.layers = take(cells, cellBytes), take(2, 4)
	if !ok || le.Uint32(c.layers) != 0 {
		return c, nil, false
	}
	for cell := range slices.Chunk(c.cells, cellBytes) {
		ok = ok && le.Uint32(cell[4:]) == 1
	}
	for i := uint64(0); ok && i < 2*uint64(le.Uint32(c.layers[4:])); i++ {
		tensor := state
		if header := take(1, layerHeaderBytes); ok {
			take(cells, le.Uint64(header[4:]))
		}
		c.tensors = append(c.tensors, tensor[:len(tensor)-len(state)])
	}
	return c, state, ok
}

func (c savedCache) cellCount() int { return len(c.cells) / cellBytes }

// appendCounts appends what comes before a cache's cells.
func appendCounts(out []byte, cells int) []byte {
	return le.AppendUint32(le.AppendUint32(out, 1), uint32(cells))
}
