package kvtransfer

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// keyDomain goes into every key. It must change whenever the way of computing keys does.
const keyDomain = "baton kv block 1"

// Chain computes the block keys of a token sequence and of each of its prefixes.
type Chain struct {
	root        Key
	checkpoints bool
	tokens      []int32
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
	c := Chain{root: Root(model, salt), checkpoints: model.GetCheckpoints()}.Extended(tokens)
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
	for (len(c.keys)+1)*BlockTokens <= len(tokens) {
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

// HasCheckpoints reports whether the sequence can be continued only from a checkpoint.
func (c Chain) HasCheckpoints() bool { return c.checkpoints }

// WithCheckpoints returns a copy that has checkpoints or not. One without them serves to move only the blocks of a sequence.
func (c Chain) WithCheckpoints(has bool) Chain {
	c.checkpoints = has
	return c
}

// Tokens returns the sequence.
func (c Chain) Tokens() []int32 { return c.tokens }

// Len returns the length of the sequence.
func (c Chain) Len() int { return len(c.tokens) }

// Boundary returns the start of the block that holds a position. An engine can import KV only from such a position.
func (c Chain) Boundary(position int) int { return position - position%BlockTokens }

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
	return c.extent(start, min(end, start+BlockTokens))
}

// Checkpoint returns the checkpoint at a position above 0.
func (c Chain) Checkpoint(position int) Extent { return checkpointAfter(c.Block(position-1, position)) }

func checkpointAfter(block Extent) Extent {
	e := Extent{Start: block.End, End: block.End, Parent: block.Key}
	e.Key = e.hash()
	return e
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

// HandOff returns what a prefill job sends to a worker that holds the blocks before a position: the other blocks, and any checkpoint.
func (c Chain) HandOff(held int) []Extent {
	blocks := c.Blocks(held, c.Len())
	if c.checkpoints {
		blocks = append(blocks, c.Checkpoint(c.Len()))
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

// Match returns the farthest position, up to limit, from which a set lets the sequence be continued. The set must have
// the blocks that lead there from the position from, and any checkpoint. Without such a position, Match returns from.
func (c Chain) Match(set BlockSet, from, limit int) int {
	if !c.checkpoints || from != c.Boundary(from) {
		return c.matchBlocks(set, from, limit)
	}
	fullBlocks := c.matchFullBlocks(set, from, limit)
	for end := range endsDownFrom(set, min(limit, fullBlocks+BlockTokens-1), from) {
		if last := c.Block(end-1, end); set.Has(last) && set.Has(checkpointAfter(last)) {
			return end
		}
	}
	return from
}

// matchBlocks is Match without regard to checkpoints.
func (c Chain) matchBlocks(set BlockSet, from, limit int) int {
	if from != c.Boundary(from) {
		return from
	}
	from = c.matchFullBlocks(set, from, limit)
	// A partial block may follow.
	for end := range endsDownFrom(set, min(limit, from+BlockTokens-1), from) {
		if set.Has(c.Block(from, end)) {
			return end
		}
	}
	return from
}

func (c Chain) matchFullBlocks(set BlockSet, from, limit int) int {
	for from+BlockTokens <= limit && set.Has(c.Block(from, limit)) {
		from += BlockTokens
	}
	return from
}

// LastCheckpoint returns the position of a set's last checkpoint up to limit, whether or not the set has the blocks before it.
// It returns 0 if there is none.
func (c Chain) LastCheckpoint(set BlockSet, limit int) int {
	for end := range endsDownFrom(set, limit, 0) {
		if set.Has(c.Checkpoint(end)) {
			return end
		}
	}
	return 0
}

// CommonPrefixLen returns how many tokens two sequences share from their start.
func CommonPrefixLen(a, b []int32) int {
	length := 0
	for length < min(len(a), len(b)) && a[length] == b[length] {
		length++
	}
	return length
}
