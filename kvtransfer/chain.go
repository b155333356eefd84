package kvtransfer

import (
	"crypto/sha256"
	"encoding/binary"
	"math/bits"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// keyDomain changes whenever the derivation of keys does.
const keyDomain = "baton kv block 1"

// Chain names the blocks of a sequence and of each of its prefixes.
// A model whose state moves whole has one block for any length.
type Chain struct {
	root   Key
	whole  bool
	tokens []int32
	keys   []Key // of the full blocks
	// short, if set, has the keys of the short blocks that have been hashed, by their end.
	short map[int]Key
}

// Root is what every key of a model and a salt derives from. The salt keeps tenants' blocks apart.
func Root(model *batonv1.Fingerprint, salt string) Key {
	var root []byte
	for _, part := range []string{keyDomain, model.GetWeights(), model.GetTokenizer(), model.GetRope(), model.GetStateFormat(), salt} {
		root = append(binary.LittleEndian.AppendUint32(root, uint32(len(part))), part...)
	}
	return sha256.Sum256(root)
}

// NewChain hashes tokens, which must not change afterwards.
func NewChain(model *batonv1.Fingerprint, salt string, tokens []int32) Chain {
	c := Chain{root: Root(model, salt), whole: model.GetWholeState()}.Grown(tokens)
	c.keys = slices.Clip(c.keys)
	return c
}

// Grown returns the chain of tokens that begin with c's. Only one of the copies of a grown chain may grow further.
func (c Chain) Grown(tokens []int32) Chain {
	c.tokens = tokens
	for !c.whole && (len(c.keys)+1)*BlockTokens <= len(tokens) {
		start := len(c.keys) * BlockTokens
		c.keys = append(c.keys, c.extent(start, start+BlockTokens).Key)
	}
	return c
}

// Outline returns a chain whose full blocks have the given keys, for a simulation in which tokens mean nothing.
func Outline(root Key, keys []Key, tokens []int32) Chain {
	return Chain{root: root, keys: keys, tokens: tokens}
}

// Remembering returns a copy for one goroutine, which hashes each short block only once.
func (c Chain) Remembering() Chain {
	c.short = map[int]Key{}
	return c
}

// Tokens returns the sequence.
func (c Chain) Tokens() []int32 { return c.tokens }

// Boundary returns the start of the block that holds a position. Blocks are imported only there.
func (c Chain) Boundary(position int) int {
	if c.whole {
		return 0
	}
	return position - position%BlockTokens
}

func (c Chain) extent(start, end int) Extent {
	e := Extent{Start: start, End: end, parent: c.root, tokens: c.tokens[start:end]}
	if start > 0 {
		e.parent = c.keys[start/BlockTokens-1]
	}
	if full := start / BlockTokens; e.Tokens() == BlockTokens && full < len(c.keys) {
		e.Key = c.keys[full]
	} else if key, known := c.short[end]; known {
		e.Key = key
	} else if e.Key = e.hash(); c.short != nil {
		c.short[end] = e.Key
	}
	return e
}

func (e Extent) hash() Key {
	var room [sha256.Size + 4*BlockTokens]byte
	return sha256.Sum256(appendTokens(append(room[:0], e.parent[:]...), e.tokens))
}

func appendTokens(to []byte, tokens []int32) []byte {
	for _, token := range tokens {
		to = binary.LittleEndian.AppendUint32(to, uint32(token))
	}
	return to
}

// Block returns the block that holds a position, if the sequence is cut at end.
func (c Chain) Block(position, end int) Extent {
	start := c.Boundary(position)
	if !c.whole {
		end = min(end, start+BlockTokens)
	}
	return c.extent(start, end)
}

// Blocks returns those from the one that holds a position, if the sequence is cut at end.
func (c Chain) Blocks(position, end int) (blocks []Extent) {
	for position < end {
		blocks = append(blocks, c.Block(position, end))
		position = blocks[len(blocks)-1].End
	}
	return blocks
}

// holder is a set of blocks.
type holder interface {
	has(Extent) bool
	// endsNear spares hashing for most of the positions at which no short block ends.
	endsNear(position int) uint64
}

// reach returns how far h's blocks continue the sequence from a position, up to limit.
func (c Chain) reach(h holder, from, limit int) int {
	if from != c.Boundary(from) {
		return from
	}
	if c.whole {
		return c.longestWhole(h, limit)
	}
	for from+BlockTokens <= limit && h.has(c.Block(from, limit)) {
		from += BlockTokens
	}
	for lengths := h.endsNear(from) &^ 1; lengths != 0; {
		longest := bits.Len64(lengths) - 1
		if end := from + longest; end <= limit && h.has(c.Block(from, end)) {
			return end
		}
		lengths &^= 1 << longest
	}
	return from
}

func (c Chain) longestWhole(h holder, limit int) (longest int) {
	digest, hashed := sha256.New(), 0
	digest.Write(c.root[:])
	for end := 1; end <= limit; end++ {
		if h.endsNear(end)>>(end%BlockTokens)&1 != 0 {
			digest.Write(appendTokens(nil, c.tokens[hashed:end]))
			hashed = end
			if h.has(Extent{Key: Key(digest.Sum(nil)), End: end}) {
				longest = end
			}
		}
	}
	return longest
}

// ends counts a set's blocks by their end, in runs of BlockTokens positions.
type ends map[int]*endRun

type endRun struct {
	counts [BlockTokens]int32
	any    uint64
}

// endsNear has a bit for each position of the run that holds this one.
func (e ends) endsNear(position int) uint64 {
	if run := e[position/BlockTokens]; run != nil {
		return run.any
	}
	return 0
}

func (e ends) add(position, count int) {
	at, offset := position/BlockTokens, position%BlockTokens
	if e[at] == nil {
		e[at] = new(endRun)
	}
	run := e[at]
	run.counts[offset] += int32(count)
	if run.counts[offset] > 0 {
		run.any |= 1 << offset
	} else if run.any &^= 1 << offset; run.any == 0 {
		delete(e, at)
	}
}
