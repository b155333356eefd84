// Package kvtransfer keeps KV in host memory and on disk, and moves it between workers.
//
// A sequence's KV is cut into blocks, each named by a hash of the model and of every token up
// to its end: a [Chain]. Each worker has one [Store], which is its prefix cache and its transfer
// buffer. A prefill worker offers blocks under a [Lease] as it computes them, and a [Puller]
// streams them, or a peer's cached ones, into a [Queue]. Gateways follow each store in an [Index].
package kvtransfer

import (
	"crypto/sha256"
	"hash/crc32"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// BlockTokens is the length of every block but a sequence's last.
const BlockTokens = 64

// Key names a block's tokens and all before them, not its bytes.
type Key [sha256.Size]byte

// Extent is the place of a block: positions Start to End, without End.
type Extent struct {
	Key        Key
	Start, End int
	// The key is the hash of these.
	parent Key
	tokens []int32
}

// Tokens returns its length.
func (e Extent) Tokens() int { return e.End - e.Start }

// Origin says where a block in a Queue came from.
type Origin int

// The origins.
const (
	Memory Origin = iota
	Disk
	Peer
	Job
)

// Block is KV in the format of this worker's engine.
type Block struct {
	Extent
	Data     []byte
	checksum uint32
	Progress
	Arrival
}

// Progress is a prefill job's account up to one of its blocks.
type Progress struct {
	// Prefill runs from the start of the job's first chunk until this block was computed.
	Prefill time.Duration
	// Computed is when that was, on this process's clock.
	Computed time.Time
	// Hits are the tokens that it took from caches, and Loading the time that took.
	Hits    *batonv1.CacheHits
	Loading time.Duration
	// Joules is nil if it is not known.
	Joules *float64
}

// Arrival is how a block reached this worker.
type Arrival struct {
	Origin Origin
	// Address is the sender's, and Wire what it sent.
	Address   string
	Wire      Format
	WireBytes int
	// Took leaves out any wait for the block to be computed, or for room.
	Took time.Duration
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }
