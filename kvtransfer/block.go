// Package kvtransfer moves KV between workers.
//
// A prompt's KV is cut into blocks, each named by a hash of the model and of every
// token up to its end. The prefill worker offers blocks under a [Lease] as it computes
// them, and on the decode worker [Pull] streams them into a [Queue]. On both sides they
// wait in a [Store] of bounded size.
package kvtransfer

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// BlockTokens is the length of every block but a prompt's last.
const BlockTokens = 64

// keyDomain changes whenever the derivation of keys does.
const keyDomain = "baton kv block 1"

// Key names a block's tokens and all before them, not its bytes.
type Key [sha256.Size]byte

// Extent is the place of a block: positions Start to End, without End.
type Extent struct {
	Key        Key
	Start, End int
}

// Block is KV as an engine exported it.
type Block struct {
	Extent
	Data     []byte
	checksum uint32
	// Prefill runs from the start of the job's first chunk until this block was computed.
	Prefill time.Duration
	// Computed is when that was, on this process's clock.
	Computed time.Time
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

// Extents cuts tokens into blocks, or into one block if whole is set.
// The salt keeps tenants' blocks apart.
func Extents(model *batonv1.Fingerprint, salt string, tokens []int32, whole bool) []Extent {
	var root []byte
	for _, part := range []string{keyDomain, model.GetWeights(), model.GetTokenizer(), model.GetRope(), model.GetStateFormat(), salt} {
		root = append(binary.LittleEndian.AppendUint32(root, uint32(len(part))), part...)
	}
	parent := Key(sha256.Sum256(root))

	length := BlockTokens
	if whole {
		length = len(tokens)
	}
	var extents []Extent
	var content []byte
	for start := 0; start < len(tokens); start += length {
		end := min(start+length, len(tokens))
		content = append(content[:0], parent[:]...)
		for _, token := range tokens[start:end] {
			content = binary.LittleEndian.AppendUint32(content, uint32(token))
		}
		parent = sha256.Sum256(content)
		extents = append(extents, Extent{Key: parent, Start: start, End: end})
	}
	return extents
}
