package store

import (
	"cmp"
	"time"

	"github.com/baton/baton/kvtransfer"
)

// redundantShare is the part of a full store that redundant copies may keep, so that hot prefixes stay on every worker.
const redundantShare = 1.0 / 32

// memoryTier decides which blocks stay in host memory. It has no lock and reads no clock.
//
// A transfer can pin another block whenever the pinned bytes are below the capacity. A block of any size
// can therefore pass through, and the tier exceeds its capacity by one block at most.
type memoryTier struct {
	catalog  *catalog
	capacity int64
	// used counts all bytes, and pinned those that cannot be evicted. Both include room that is reserved for blocks on their way.
	used, pinned int64
	// Every unpinned entry is on one of these heaps: inUse while a request refers to it, and afterwards cached or redundant.
	inUse, cached, redundant evictionHeap
	quotas                   quotas
}

func newMemoryTier(blocks *catalog, capacity int64, retainShare float64) *memoryTier {
	return &memoryTier{catalog: blocks, capacity: capacity, quotas: newQuotas(capacity, retainShare)}
}

// Has implements kvtransfer.BlockSet.
func (m *memoryTier) Has(e kvtransfer.Extent) bool { return m.catalog.inMemory[e.Key] != nil }

// EndMask implements kvtransfer.BlockSet. The mask also has bits for blocks on disk, which only costs a hash each.
func (m *memoryTier) EndMask(position int) uint64 { return m.catalog.EndMask(position) }

// insert returns the entry of a block's key. An entry that already exists keeps its own data.
func (m *memoryTier) insert(b kvtransfer.Block) *entry {
	if e := m.catalog.inMemory[b.Key]; e != nil {
		return e
	}
	// The entry stays redundant only if every request that refers to it says so.
	e := &entry{Extent: b.Extent, size: int64(len(b.Data)), data: b.Data, checksum: b.Checksum, redundant: true}
	m.catalog.add(m.catalog.inMemory, e)
	m.used += e.size
	return e
}

// reserve counts bytes that are on their way. A negative amount gives them back.
func (m *memoryTier) reserve(bytes int64) {
	m.used += bytes
	m.pinned += bytes
}

func (m *memoryTier) pin(e *entry) {
	e.pins++
	if e.pins == 1 {
		e.leaveHeap()
		m.pinned += e.size
	}
}

func (m *memoryTier) unpin(e *entry) {
	e.pins--
	if e.pins == 0 {
		m.pinned -= e.size
		m.classify(e)
	}
}

// classify puts an entry on the heap that fits its present use, or drops it if it has no further use.
func (m *memoryTier) classify(e *entry) {
	switch {
	case e.evicted || e.pins > 0:
	case m.quotas.retains(e):
		m.cached.put(e)
	case e.refs > 0:
		m.inUse.put(e)
	case e.transient:
		m.drop(e)
	case e.redundant:
		m.redundant.put(e)
	default:
		m.cached.put(e)
	}
}

// evict drops entries until the tier is within its capacity, or only pinned ones are left.
func (m *memoryTier) evict(now time.Time) {
	for m.used > m.capacity {
		victim := m.victim(now)
		if victim == nil {
			return
		}
		m.drop(victim)
	}
}

// victim prefers, in this order: redundant copies beyond their share, cached blocks that are not retained,
// the other redundant copies, blocks in use, and retained blocks.
func (m *memoryTier) victim(now time.Time) *entry {
	oldest := m.cached.first()
	tooManyRedundant := float64(m.redundant.bytes) > redundantShare*float64(m.capacity)
	if oldest != nil && !oldest.lastUse.After(now) && !tooManyRedundant {
		return oldest
	}
	return cmp.Or(m.redundant.first(), m.inUse.first(), oldest)
}

func (m *memoryTier) drop(e *entry) {
	m.catalog.remove(m.catalog.inMemory, e)
	m.quotas.release(e)
	m.used -= e.size
	e.data = nil
	e.evicted = true
}
