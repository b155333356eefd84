package store

import (
	"bytes"
	"cmp"
	"container/heap"
	"time"

	"github.com/baton/baton/kvtransfer"
)

// entry is one block in one tier.
type entry struct {
	kvtransfer.Extent
	size int64
	// lastUse orders eviction. For a retained block it is the end of the retention, which lies in the future.
	lastUse time.Time
	// heap holds the entry at heapIndex. It is nil while the entry cannot be evicted.
	heap      *evictionHeap
	heapIndex int

	// The other fields are used only in the memory tier.
	data     []byte
	checksum uint32
	// pins counts the transfer queues that hold the block, and refs the requests that use it.
	pins, refs int
	// redundant is set if another worker keeps a copy too.
	redundant bool
	// transient is set if no later request can use the block.
	transient bool
	// evicted is set once the entry has left the tier. Requests may still refer to it.
	evicted bool
}

func (e *entry) block() kvtransfer.Block {
	return kvtransfer.Block{Extent: e.Extent, Data: e.data, Checksum: e.checksum}
}

// touch moves the entry's last use forward to a time. It takes the entry off its heap, so the caller must put it back.
func (e *entry) touch(at time.Time) {
	e.leaveHeap()
	if at.After(e.lastUse) {
		e.lastUse = at
	}
}

func (e *entry) leaveHeap() {
	if e.heap == nil {
		return
	}
	heap.Remove(e.heap, e.heapIndex)
	e.heap.bytes -= e.size
	e.heap = nil
}

// evictionHeap orders entries for eviction, the least recently used first. Of entries that were last used together,
// the one farthest into its sequence comes first, because a block is useless without the blocks before it.
type evictionHeap struct {
	nodes []heapNode
	bytes int64
}

// heapNode has a copy of its entry's sort key, so that comparing two nodes follows no pointer.
type heapNode struct {
	lastUse int64
	end     int
	entry   *entry
}

// put moves an entry onto this heap.
func (h *evictionHeap) put(e *entry) {
	e.leaveHeap()
	e.heap = h
	h.bytes += e.size
	heap.Push(h, e)
}

// first returns the entry to evict next, or nil.
func (h *evictionHeap) first() *entry {
	if len(h.nodes) == 0 {
		return nil
	}
	return h.nodes[0].entry
}

// older returns the entry that an evictionHeap would order first, or a if neither is. Either may be nil.
func older(a, b *entry) *entry {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	if cmp.Or(a.lastUse.Compare(b.lastUse), cmp.Compare(b.End, a.End)) <= 0 {
		return a
	}
	return b
}

func (h *evictionHeap) Len() int { return len(h.nodes) }

func (h *evictionHeap) Less(i, j int) bool {
	a, b := &h.nodes[i], &h.nodes[j]
	switch {
	case a.lastUse != b.lastUse:
		return a.lastUse < b.lastUse
	case a.end != b.end:
		return a.end > b.end
	default:
		// Entries are put back in the order of a map, so only a total order keeps a simulation repeatable.
		return bytes.Compare(a.entry.Key[:], b.entry.Key[:]) < 0
	}
}

func (h *evictionHeap) Swap(i, j int) {
	h.nodes[i], h.nodes[j] = h.nodes[j], h.nodes[i]
	h.nodes[i].entry.heapIndex = i
	h.nodes[j].entry.heapIndex = j
}

func (h *evictionHeap) Push(x any) {
	e, _ := x.(*entry)
	e.heapIndex = len(h.nodes)
	h.nodes = append(h.nodes, heapNode{lastUse: e.lastUse.UnixNano(), end: e.End, entry: e})
}

func (h *evictionHeap) Pop() any {
	last := len(h.nodes) - 1
	e := h.nodes[last].entry
	h.nodes[last] = heapNode{}
	h.nodes = h.nodes[:last]
	return e
}
