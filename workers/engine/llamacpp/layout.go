package llamacpp

import (
	"encoding/binary"
	"slices"
)

// This file has all that Baton knows of llama.cpp's private layout of a sequence's state. Only the converter depends on it.
//
// A state is a header and a cache. Sliding-window layers add a second cache, and recurrent layers add their own state at
// the end. Each cache is, in little-endian order:
//
//	u32 streams (1), u32 cells, and nothing more if there are no cells
//	for each cell: i32 position, u32 sequences (1), with M-RoPE three more i32, then i32 sequence
//	u32 whether V is transposed (0), u32 layers, u32 width of K's rotation, u32 width of V's rotation (0 for none)
//	for each layer's K, then each layer's V: i32 type, u64 row bytes, and a row for each cell
const (
	stateHeaderBytes   = 8
	plainCellBytes     = 12
	multiAxisCellBytes = 24
	tensorHeaderBytes  = 12
)

var le = binary.LittleEndian

// savedCache is one cache within a state. Its slices share the state's memory.
type savedCache struct {
	cellCount int
	// prefix is everything before the rotation widths. It is the same in every format.
	prefix                     []byte
	keyRotation, valueRotation int
	// tensors has each layer's K and then each layer's V, with their headers.
	tensors [][]byte
}

// rowBytes reads the size of one row from a tensor's header.
func rowBytes(tensor []byte) uint64 { return le.Uint64(tensor[4:]) }

// parseCache parses the cache at the start of state, and returns the bytes after it. It is safe on arbitrary bytes.
func parseCache(state []byte, cellBytes int) (c savedCache, rest []byte, ok bool) {
	r := stateReader{rest: state}
	streams := r.uint32()
	cells := uint64(r.uint32())
	if !r.failed && streams == 1 && cells == 0 {
		return savedCache{prefix: r.since(state)}, r.rest, true
	}
	cellList := r.take(cells, uint64(cellBytes))
	transposed := r.uint32()
	layers := uint64(r.uint32())
	c.cellCount = int(cells)
	c.prefix = r.since(state)
	c.keyRotation = int(r.uint32())
	c.valueRotation = int(r.uint32())
	if r.failed || streams != 1 || transposed != 0 {
		return c, nil, false
	}
	for cell := range slices.Chunk(cellList, cellBytes) {
		if sequences := le.Uint32(cell[4:]); sequences != 1 {
			return c, nil, false
		}
	}
	for range 2 * layers {
		start := r.rest
		header := r.take(1, tensorHeaderBytes)
		if r.failed {
			return c, nil, false
		}
		r.take(cells, rowBytes(header))
		c.tensors = append(c.tensors, r.since(start))
	}
	return c, r.rest, !r.failed
}

// stateReader consumes a state from the front. Once a read has failed, all later reads return zero values.
type stateReader struct {
	rest   []byte
	failed bool
}

// take consumes count items of size bytes each. It fails if size is 0 or too few bytes are left.
func (r *stateReader) take(count, size uint64) []byte {
	// Dividing avoids an overflow of count*size.
	if r.failed || size == 0 || count > uint64(len(r.rest))/size {
		r.failed = true
		return nil
	}
	taken := r.rest[:count*size]
	r.rest = r.rest[count*size:]
	return taken
}

func (r *stateReader) uint32() uint32 {
	field := r.take(1, 4)
	if r.failed {
		return 0
	}
	return le.Uint32(field)
}

// since returns the bytes that have been consumed since rest had the value start.
func (r *stateReader) since(start []byte) []byte { return start[:len(start)-len(r.rest)] }
