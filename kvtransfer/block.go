// Package kvtransfer names KV blocks, and moves them between workers.
//
// A sequence's KV is cut into blocks. Each block's key is a hash of the model and of every token up to
// the block's end, and a [Chain] computes those keys. A [Sender] streams blocks over gRPC, and a [Puller]
// receives and verifies them. Gateways track which blocks each worker has in an [Index].
// Package store keeps the blocks.
//
// A sliding window or a recurrent state cannot be cut into blocks. It is saved as a checkpoint at one position, and the
// sequence can be continued only from there. A checkpoint is named, stored and sent as a block without tokens.
package kvtransfer

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// BlockTokens is the length of every block but a sequence's last, which is called a partial block.
const BlockTokens = 64

// Key identifies a block by its tokens and all tokens before them. It does not depend on the block's bytes.
type Key [sha256.Size]byte

// Extent describes a block without its KV. It covers the positions from Start up to, but not including, End.
type Extent struct {
	Key        Key
	Start, End int
	// Parent is the key of the block before this one, or the chain's root. Key is the hash of Parent and TokenIDs.
	Parent   Key
	TokenIDs []int32
}

// Tokens returns the block's length.
func (e Extent) Tokens() int { return e.End - e.Start }

// IsCheckpoint reports whether the block is the checkpoint at End. Its Parent is then the block that ends there.
func (e Extent) IsCheckpoint() bool { return e.Start == e.End }

// AppendPreimage appends the bytes whose SHA-256 is the block's key.
func (e Extent) AppendPreimage(to []byte) []byte {
	return appendTokens(append(to, e.Parent[:]...), e.TokenIDs)
}

func (e Extent) hash() Key {
	var buffer [sha256.Size + 4*BlockTokens]byte
	return sha256.Sum256(e.AppendPreimage(buffer[:0]))
}

func appendTokens(to []byte, tokens []int32) []byte {
	for _, token := range tokens {
		to = binary.LittleEndian.AppendUint32(to, uint32(token))
	}
	return to
}

// hintEndBits is how many low bits of a hint hold the block's end position. The other bits are the start of its key.
const hintEndBits = 24

// Hint returns the short form of the block's key that goes into workers' reports. Two blocks can have the
// same hint, but a false match only costs time, because blocks are always requested by their full key.
func (e Extent) Hint() uint64 {
	keyPrefix := binary.BigEndian.Uint64(e.Key[:]) >> hintEndBits << hintEndBits
	return keyPrefix | uint64(e.End)%(1<<hintEndBits)
}

func endOfHint(hint uint64) int { return int(hint % (1 << hintEndBits)) }

// CheckpointSize bounds the size of a model's checkpoints. It is zero for a model that has none.
type CheckpointSize struct {
	// Bytes is the size after one block's tokens. It grows by at most that for each further block, up to GrowsFor tokens.
	Bytes, GrowsFor int
}

// At returns the bound for the checkpoint at a position.
func (s CheckpointSize) At(position int) int64 {
	blocks := (min(position, s.GrowsFor) + BlockTokens - 1) / BlockTokens
	return int64(s.Bytes) * int64(blocks)
}

// Block is a block's KV, in the format of this worker's engine.
type Block struct {
	Extent
	Data     []byte
	Checksum uint32
	Progress
	Arrival
}

// Progress is what a prefill job had spent when one of its blocks was ready. It travels with the block, for the request's record.
type Progress struct {
	// Prefill is the time from the start of the job's first chunk until this block was computed.
	Prefill time.Duration
	// Computed is when the block was computed, on this process's clock.
	Computed time.Time
	// Hits counts the tokens that the job took from caches, and Loading is how long it took to load them.
	Hits    *batonv1.CacheHits
	Loading time.Duration
	// Joules is the job's energy, or nil if that is not known.
	Joules *float64
	// DeviceSeconds is the job's share of its worker's engine calls.
	DeviceSeconds float64
}

// Origin says where a block came from.
type Origin int

// The origins.
const (
	// Memory and Disk are the tiers of this worker's own store.
	Memory Origin = iota
	Disk
	// Peer is another worker's cache.
	Peer
	// Job is a prefill job on another worker.
	Job
)

// Arrival says how a block reached this worker.
type Arrival struct {
	Origin Origin
	// Address is the sender's address.
	Address string
	// Wire and WireBytes are the format and the size in which the block was sent.
	Wire      Format
	WireBytes int
	// Took is the time of the transfer, without any wait for the block to be computed or for room in the store.
	Took time.Duration
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum returns the CRC-32C that guards a block's data on the wire and on disk.
func Checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }
