package sim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// Exported KV is, in little-endian order:
//
//	4 bytes  CRC-32C of the model's digest and all that follows
//	4        the KV type
//	4, 4     the first position, and the number of tokens
//	8        the history before the first position
//	4 each   the token ids
//
// and then zeros, up to the size that the KV would have.
const (
	headerBytes = 24
	idBytes     = 4
)

// kvType is the bytes that 32 numbers take.
type kvType uint32

const (
	f16 kvType = 64
	q8  kvType = 34
)

var kvTypes = map[string]kvType{"f16": f16, "q8_0": q8}

func (t kvType) share() float64 { return float64(t) / float64(f16) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(seed uint32, data []byte) uint32 { return crc32.Update(seed, castagnoli, data) }

// run is the content of exported KV.
type run struct {
	start  int
	before history
	tokens []int32
}

type codec struct {
	model      uint32
	tokenBytes int // in f16
}

func (c codec) size(t kvType, tokens int) int {
	return headerBytes + tokens*max(idBytes, (c.tokenBytes*int(t)+int(f16)-1)/int(f16))
}

func (c codec) encode(t kvType, r run) []byte {
	state, order := make([]byte, c.size(t, len(r.tokens))), binary.LittleEndian
	order.PutUint32(state[4:], uint32(t))
	order.PutUint32(state[8:], uint32(r.start))
	order.PutUint32(state[12:], uint32(len(r.tokens)))
	order.PutUint64(state[16:], uint64(r.before))
	for i, token := range r.tokens {
		order.PutUint32(state[headerBytes+i*idBytes:], uint32(token))
	}
	order.PutUint32(state, checksum(c.model, state[4:]))
	return state
}

func (c codec) decode(t kvType, state []byte) (run, error) {
	order := binary.LittleEndian
	if len(state) < headerBytes || order.Uint32(state) != checksum(c.model, state[4:]) {
		return run{}, errors.New("the KV is damaged, or is another model's")
	}
	count := int(order.Uint32(state[12:]))
	switch {
	case kvType(order.Uint32(state[4:])) != t:
		return run{}, errors.New("the KV is of another type")
	case len(state) != c.size(t, count):
		return run{}, fmt.Errorf("the KV of %d tokens has %d bytes, not %d", count, len(state), c.size(t, count))
	}
	r := run{int(order.Uint32(state[8:])), history(order.Uint64(state[16:])), make([]int32, count)}
	for i := range r.tokens {
		r.tokens[i] = int32(order.Uint32(state[headerBytes+i*idBytes:]))
	}
	return r, nil
}
