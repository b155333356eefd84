package kvtransfer

import (
	"crypto/sha256"
	"encoding/binary"
	"math/bits"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// keyDomain goes into every key. It must change whenever the way of computing keys does.
const keyDomain = "baton kv block 1"

// Chain computes the block keys of a token sequence and of each of its prefixes.
// For a model whose state cannot be cut into ranges, a prefix of any length is one block.
type Chain struct {
	root       Key
	wholeState bool
	tokens     []int32
	// keys are those of the full blocks.
	keys []Key
	// partialKeys memoizes the keys of partial blocks by their end position. It is nil unless Memoized made the chain.
	partialKeys map[int]Key
}

// Root returns the key from which all keys of a model and a salt derive. The salt keeps tenants' blocks apart.
func Root(model *batonv1.Fingerprint, salt string) Key {
	var preimage []byte
	for _, part := range []string{keyDomain, model.GetWeights(), model.GetTokenizer(), model.GetRope(), model.GetStateFormat(), salt} {
		preimage = binary.LittleEndian.AppendUint32(preimage, uint32(len(part)))
		preimage = append(preimage, part...)
	}
	return sha256.Sum256(preimage)
}

// NewChain hashes tokens, which must not change afterwards.
func NewChain(model *batonv1.Fingerprint, salt string, tokens []int32) Chain {
	c := Chain{root: Root(model, salt), wholeState: model.GetWholeState()}.Extended(tokens)
	// Clipping lets every copy of the new chain be extended without writing into the others' keys.
	c.keys = slices.Clip(c.keys)
	return c
}

// ChainOfKeys returns a chain whose full blocks have the given keys. The simulator uses it to avoid hashing made-up tokens.
func ChainOfKeys(root Key, keys []Key, tokens []int32) Chain {
	return Chain{root: root, keys: keys, tokens: tokens}
}

// Extended returns the chain of a longer sequence that begins with c's tokens.
// The result appends to its keys in place, so only one copy of it may be extended again.
func (c Chain) Extended(tokens []int32) Chain {
	c.tokens = tokens
	for !c.wholeState && (len(c.keys)+1)*BlockTokens <= len(tokens) {
		start := len(c.keys) * BlockTokens
		c.keys = append(c.keys, c.extent(start, start+BlockTokens).Key)
	}
	return c
}

// Memoized returns a copy that hashes each partial block only once. The copy is not safe for concurrent use.
func (c Chain) Memoized() Chain {
	c.partialKeys = map[int]Key{}
	return c
}

// Tokens returns the sequence.
func (c Chain) Tokens() []int32 { return c.tokens }

// Len returns the length of the sequence.
func (c Chain) Len() int { return len(c.tokens) }

// Boundary returns the start of the block that holds a position. An engine can import KV only from such a position.
func (c Chain) Boundary(position int) int {
	if c.wholeState {
		return 0
	}
	return position - position%BlockTokens
}

// Parent returns the key that precedes the block which starts at a boundary.
func (c Chain) Parent(boundary int) Key {
	if boundary == 0 {
		return c.root
	}
	return c.keys[boundary/BlockTokens-1]
}

func (c Chain) extent(start, end int) Extent {
	e := Extent{Start: start, End: end, Parent: c.Parent(start), TokenIDs: c.tokens[start:end]}
	if index := start / BlockTokens; e.Tokens() == BlockTokens && index < len(c.keys) {
		e.Key = c.keys[index]
		return e
	}
	if key, memoized := c.partialKeys[end]; memoized {
		e.Key = key
		return e
	}
	e.Key = e.hash()
	if c.partialKeys != nil {
		c.partialKeys[end] = e.Key
	}
	return e
}

// Block returns the block that holds a position, in the prefix of the sequence that ends at end.
func (c Chain) Block(position, end int) Extent {
	start := c.Boundary(position)
	if !c.wholeState {
		end = min(end, start+BlockTokens)
	}
	return c.extent(start, end)
}

// Blocks returns the blocks from the one that holds a position up to end.
func (c Chain) Blocks(position, end int) (blocks []Extent) {
	for position < end {
		block := c.Block(position, end)
		blocks = append(blocks, block)
		position = block.End
	}
	return blocks
}

// Hints returns the hints of a few blocks, spread evenly from a position to the end of the sequence.
// They let another request find out cheaply about how long a prefix it shares with this one.
func (c Chain) Hints(from int) (hints []uint64) {
	const count = 8
	previous := from
	for i := 1; i <= count; i++ {
		end := c.Len()
		if i < count {
			end = c.Boundary(from + (c.Len()-from)*i/count)
		}
		if end > previous {
			hints = append(hints, c.Block(end-1, end).Hint())
			previous = end
		}
	}
	return hints
}

// MatchHints returns the length of the prefix that c is known to share with the chain whose Hints are given.
func (c Chain) MatchHints(hints []uint64) (length int) {
	for _, hint := range hints {
		end := endOfHint(hint)
		if end <= length || end > c.Len() || c.Block(end-1, end).Hint() != hint {
			break
		}
		length = end
	}
	return length
}

// Match returns the position up to which a set's blocks continue the sequence from a position, without passing limit.
func (c Chain) Match(set BlockSet, from, limit int) int {
	if from != c.Boundary(from) {
		return from
	}
	if c.wholeState {
		return c.matchWholeState(set, limit)
	}
	for from+BlockTokens <= limit && set.Has(c.Block(from, limit)) {
		from += BlockTokens
	}
	// A partial block may follow. Each bit is a length that one could have; the longest is tried first.
	lengths := set.EndMask(from) &^ 1
	for lengths != 0 {
		longest := bits.Len64(lengths) - 1
		if end := from + longest; end <= limit && set.Has(c.Block(from, end)) {
			return end
		}
		lengths &^= 1 << longest
	}
	return from
}

// matchWholeState tries every length at which the set has a state, and hashes each token only once.
func (c Chain) matchWholeState(set BlockSet, limit int) (longest int) {
	digest := sha256.New()
	digest.Write(c.root[:])
	hashed := 0
	for end := 1; end <= limit; end++ {
		if set.EndMask(end)>>(end%BlockTokens)&1 == 0 {
			continue
		}
		digest.Write(appendTokens(nil, c.tokens[hashed:end]))
		hashed = end
		if set.Has(Extent{Key: Key(digest.Sum(nil)), End: end}) {
			longest = end
		}
	}
	return longest
}
