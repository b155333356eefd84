package store

import (
	"cmp"
	"time"

	"github.com/baton/baton/kvtransfer"
)

const (
	// redundantShare is the part of a full store that redundant copies may keep, so that hot prefixes stay on every worker.
	redundantShare = 1.0 / 32
	// checkpointShare is the most of the store that checkpoints keep. One can be as large as the blocks of thousands of tokens,
	// so a burst of short prompts would otherwise evict every block, and with them every long prefix.
	checkpointShare = 0.75
)

// memoryTier decides which blocks stay in host memory. It has no lock and reads no clock.
//
// A transfer can pin another block whenever the pinned bytes are below the capacity. A block of any size
// can therefore pass through, and the tier exceeds its capacity by one block at most.
type memoryTier struct {
	catalog                 *catalog
	capacity, minBlockBytes int64
	// used counts all bytes, and pinned those that cannot be evicted. Both include room that is reserved for blocks on their way.
	used, pinned int64
	// checkpointBytes is the part of used that checkpoints take.
	checkpointBytes, checkpointBudget int64
	blocks, checkpoints               evictable
	quotas                            quotas
}

// evictable has unpinned entries. Each is on one of the heaps: inUse while a request refers to it, and afterwards cached or redundant.
type evictable struct{ inUse, cached, redundant evictionHeap }

func newMemoryTier(blocks *catalog, c Config) *memoryTier {
	return &memoryTier{
		catalog: blocks, capacity: c.Capacity, minBlockBytes: c.MinBlockBytes,
		checkpointBudget: int64(checkpointShare * float64(c.Capacity)), quotas: newQuotas(c.Capacity, c.RetainShare),
	}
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
	e := &entry{Extent: b.Extent, size: max(int64(len(b.Data)), m.minBlockBytes), data: b.Data, checksum: b.Checksum, redundant: true}
	m.catalog.add(m.catalog.inMemory, e)
	m.count(e, e.size)
	return e
}

// count adds to the bytes that are held for entries of e's kind.
func (m *memoryTier) count(e *entry, bytes int64) {
	m.used += bytes
	if e.IsCheckpoint() {
		m.checkpointBytes += bytes
	}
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
	heaps := &m.blocks
	if e.IsCheckpoint() {
		heaps = &m.checkpoints
	}
	switch {
	case e.evicted || e.pins > 0:
	case m.quotas.retains(e):
		heaps.cached.put(e)
	case e.refs > 0:
		heaps.inUse.put(e)
	case e.transient:
		m.drop(e)
	case e.redundant:
		heaps.redundant.put(e)
	default:
		heaps.cached.put(e)
	}
}

// evict drops entries until the checkpoints are within their budget and the tier is within its capacity, or only pinned ones are left.
func (m *memoryTier) evict(now time.Time) {
	for {
		var victim *entry
		if m.checkpointBytes > m.checkpointBudget {
			victim = m.victim(now, &m.checkpoints)
		}
		if victim == nil && m.used > m.capacity {
			victim = m.victim(now, &m.checkpoints, &m.blocks)
		}
		if victim == nil {
			return
		}
		m.drop(victim)
	}
}

// victim prefers, in this order: redundant copies beyond their share, cached entries that are not retained,
// the other redundant copies, entries in use, and retained entries.
func (m *memoryTier) victim(now time.Time, among ...*evictable) *entry {
	var inUse, cached, redundant *entry
	var redundantBytes int64
	for _, heaps := range among {
		inUse = older(inUse, heaps.inUse.first())
		cached = older(cached, heaps.cached.first())
		redundant = older(redundant, heaps.redundant.first())
		redundantBytes += heaps.redundant.bytes
	}
	tooManyRedundant := float64(redundantBytes) > redundantShare*float64(m.capacity)
	if cached != nil && !cached.lastUse.After(now) && !tooManyRedundant {
		return cached
	}
	return cmp.Or(redundant, inUse, cached)
}

func (m *memoryTier) drop(e *entry) {
	m.catalog.remove(m.catalog.inMemory, e)
	m.quotas.release(e)
	m.count(e, -e.size)
	e.data = nil
	e.evicted = true
}
