package workload

import (
	"fmt"
	"math/rand/v2"
)

// maxTreeBlocks bounds the memory of a tree that spans many files.
const maxTreeBlocks = 1 << 24

// prefixTree turns prompts that are lists of hash ids, one for each block, into parts. A whole branch of the tree is one part,
// which a later prompt may lengthen, so a prompt of thousands of blocks has only a few parts.
type prefixTree struct {
	// root keeps the parts of different trees apart.
	root        uint64
	blockTokens int
	// blocks has each block by its key, which is a hash of the hash ids up to it.
	blocks  map[uint64]treeBlock
	prompts uint64
}

type treeBlock struct {
	partID uint64
	// open is set on the last block of a part, if the next new block after it may lengthen that part.
	open bool
}

func newPrefixTree(root uint64, blockTokens int) *prefixTree {
	return &prefixTree{root: mix(root, 0), blockTokens: blockTokens, blocks: map[uint64]treeBlock{}}
}

// mix hashes two numbers into one.
func mix(a, b uint64) uint64 { return rand.NewPCG(a, b).Uint64() }

// shareOpening gives the tools and the system prompt that an agent's first prompt begins with the same tokens in every tree.
// The files give only their lengths, so equally long ones are taken to be equal. It does nothing if the tree knows that beginning.
func (t *prefixTree) shareOpening(hashIDs []int64, toolTokens, systemTokens int) {
	toolsID := mix(uint64(toolTokens), uint64(t.blockTokens))
	systemID := mix(toolsID, uint64(systemTokens))
	key := t.root
	for i, id := range hashIDs[:min(len(hashIDs), (toolTokens+systemTokens)/t.blockTokens)] {
		key = mix(key, uint64(id))
		if _, known := t.blocks[key]; known {
			return
		}
		t.blocks[key] = treeBlock{partID: systemID}
		if i < toolTokens/t.blockTokens {
			t.blocks[key] = treeBlock{partID: toolsID}
		}
	}
}

// add returns the parts of a prompt of so many tokens. What follows its last full block with a hash id is shared with no other prompt.
func (t *prefixTree) add(hashIDs []int64, tokens int) (parts []Part) {
	hashIDs = hashIDs[:min(len(hashIDs), tokens/t.blockTokens)]
	parent := t.root
	for _, id := range hashIDs {
		key := mix(parent, uint64(id))
		partID := t.partOf(key, parent)
		if len(parts) == 0 || parts[len(parts)-1].ID != partID {
			parts = append(parts, Part{ID: partID})
		}
		parts[len(parts)-1].Tokens += t.blockTokens
		parent = key
	}
	t.prompts++
	if rest := tokens - len(hashIDs)*t.blockTokens; rest > 0 {
		parts = append(parts, Part{mix(^t.root, t.prompts), rest})
	}
	return parts
}

// partOf returns the ID of the part that a block belongs to, and adds the block if it is new.
func (t *prefixTree) partOf(key, parent uint64) uint64 {
	if block, known := t.blocks[key]; known {
		return block.partID
	}
	partID := key
	if before := t.blocks[parent]; before.open {
		partID = before.partID
		t.blocks[parent] = treeBlock{partID: partID}
	}
	t.blocks[key] = treeBlock{partID: partID, open: true}
	return partID
}

func (t *prefixTree) checkSize() error {
	if len(t.blocks) > maxTreeBlocks {
		return fmt.Errorf("the trace has more than %d different blocks; read less of it with --requests", maxTreeBlocks)
	}
	return nil
}
