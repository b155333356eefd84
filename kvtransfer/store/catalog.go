package store

import (
	"slices"

	"github.com/baton/baton/kvtransfer"
)

// maxChildren bounds how many of the blocks that follow one block are compared with a prompt.
const maxChildren = 16

// tier has one tier's entries by key.
type tier map[kvtransfer.Key]*entry

// catalog knows which blocks the two tiers hold. It is a kvtransfer.BlockSet of all of them.
type catalog struct {
	inMemory, onDisk tier
	kvtransfer.BlockEnds
	// children lists the latest entries of both tiers by their parent's key, for partial-block reuse.
	// A block that was stored without its token ids is not listed.
	children map[kvtransfer.Key][]*entry
	journal  journal
}

func newCatalog() *catalog {
	c := &catalog{inMemory: tier{}, onDisk: tier{}, BlockEnds: kvtransfer.BlockEnds{}, children: map[kvtransfer.Key][]*entry{}}
	c.snapshot()
	return c
}

// Has implements kvtransfer.BlockSet.
func (c *catalog) Has(e kvtransfer.Extent) bool {
	return c.inMemory[e.Key] != nil || c.onDisk[e.Key] != nil
}

func (c *catalog) add(t tier, e *entry) {
	if !c.Has(e.Extent) {
		c.journal.record(e.Hint(), true)
	}
	t[e.Key] = e
	c.Count(e.End, 1)
	if e.Start == 0 {
		// First blocks are left out of the child index, so two prompts match only if they share a whole block.
		e.TokenIDs = nil
	}
	if e.TokenIDs == nil {
		return
	}
	// Without a copy, the entry would keep the request's whole prompt in memory.
	e.TokenIDs = slices.Clone(e.TokenIDs)
	siblings := c.children[e.Parent]
	if len(siblings) == maxChildren {
		siblings = slices.Delete(siblings, 0, 1)
	}
	c.children[e.Parent] = append(siblings, e)
}

func (c *catalog) remove(t tier, e *entry) {
	e.leaveHeap()
	delete(t, e.Key)
	c.Count(e.End, -1)
	if !c.Has(e.Extent) {
		c.journal.record(e.Hint(), false)
	}
	if e.TokenIDs == nil {
		return
	}
	siblings := slices.DeleteFunc(c.children[e.Parent], func(other *entry) bool { return other == e })
	if len(siblings) == 0 {
		delete(c.children, e.Parent)
	} else {
		c.children[e.Parent] = siblings
	}
}

// partialMatch is Store.PartialMatch over the blocks of a set.
func (c *catalog) partialMatch(set kvtransfer.BlockSet, chain kvtransfer.Chain, boundary int) (best kvtransfer.Extent, divergence int) {
	divergence = boundary
	tokens := chain.Tokens()
	for _, e := range c.children[chain.Parent(boundary)] {
		end := boundary
		for end < min(e.End, len(tokens)) && e.TokenIDs[end-boundary] == tokens[end] {
			end++
		}
		if end > divergence && set.Has(e.Extent) {
			best = e.Extent
			divergence = end
		}
	}
	return best, divergence
}

// snapshot starts the journal anew, with every block as an addition.
func (c *catalog) snapshot() {
	c.journal.isSnapshot = true
	c.journal.changes = map[uint64]bool{}
	for _, t := range []tier{c.inMemory, c.onDisk} {
		for _, e := range t {
			c.journal.changes[e.Hint()] = true
		}
	}
}
