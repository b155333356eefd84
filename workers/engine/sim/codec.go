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
//	8        the hash of the tokens before the first position
//	4 each   the token ids
//
// and then zeros, up to the size that real KV would have.
const (
	headerBytes = 24
	idBytes     = 4
)

// kvType identifies a KV type by the bytes that 32 values take in it.
type kvType uint32

const (
	f16 kvType = 64
	q8  kvType = 34
)

var kvTypes = map[string]kvType{"f16": f16, "q8_0": q8}

// relativeSize returns the size of KV in this type as a fraction of its size in f16.
func (t kvType) relativeSize() float64 { return float64(t) / float64(f16) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(seed uint32, data []byte) uint32 { return crc32.Update(seed, castagnoli, data) }

// payload is what exported KV holds.
type payload struct {
	start int
	// prefix is the hash of the tokens before start.
	prefix prefixHash
	tokens []int32
}

// codec serializes payloads.
type codec struct {
	// model is a digest of the model. It seeds the checksum, so that another model's KV is refused.
	model uint32
	// tokenBytes is the exported size of one token in f16.
	tokenBytes int
}

// size returns the exported size of that many tokens in a KV type. It always leaves room for the token ids.
func (c codec) size(t kvType, tokens int) int {
	tokenBytes := (c.tokenBytes*int(t) + int(f16) - 1) / int(f16)
	return headerBytes + tokens*max(idBytes, tokenBytes)
}

func (c codec) encode(t kvType, kv payload) []byte {
	order := binary.LittleEndian
	state := make([]byte, c.size(t, len(kv.tokens)))
	order.PutUint32(state[4:], uint32(t))
	order.PutUint32(state[8:], uint32(kv.start))
	order.PutUint32(state[12:], uint32(len(kv.tokens)))
	order.PutUint64(state[16:], uint64(kv.prefix))
	for i, token := range kv.tokens {
		order.PutUint32(state[headerBytes+i*idBytes:], uint32(token))
	}
	order.PutUint32(state, checksum(c.model, state[4:]))
	return state
}

func (c codec) decode(t kvType, state []byte) (payload, error) {
	order := binary.LittleEndian
	if len(state) < headerBytes || order.Uint32(state) != checksum(c.model, state[4:]) {
		return payload{}, errors.New("the KV is damaged, or is another model's")
	}
	count := int(order.Uint32(state[12:]))
	switch {
	case kvType(order.Uint32(state[4:])) != t:
		return payload{}, errors.New("the KV is of another type")
	case len(state) != c.size(t, count):
		return payload{}, fmt.Errorf("the KV of %d tokens has %d bytes, not %d", count, len(state), c.size(t, count))
	}
	kv := payload{start: int(order.Uint32(state[8:])), prefix: prefixHash(order.Uint64(state[16:])), tokens: make([]int32, count)}
	for i := range kv.tokens {
		kv.tokens[i] = int32(order.Uint32(state[headerBytes+i*idBytes:]))
	}
	return kv, nil
}
