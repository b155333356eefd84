// Package store keeps KV blocks in host memory and on disk.
//
// Each worker has one [Store]. It is the worker's prefix cache, the buffer of its transfers, and the swap space
// of its preempted sequences. A request uses the store through its [Refs], and a transfer through a [Queue].
//
// The Store itself only locks and notifies. The catalog knows which blocks exist, the memory tier decides
// what to evict, and the [Disk] tier reads and writes files.
package store

import (
	"context"
	"sync"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Config describes a Store.
type Config struct {
	// Capacity is the size of the memory tier in bytes.
	Capacity int64
	// MinBlockBytes is the least that a block counts for in memory, and MinFileBytes on disk. A recurrent model's blocks are all but empty,
	// and yet each has an entry in memory and a file on disk.
	MinBlockBytes, MinFileBytes int64
	// RetainShare is the part of the capacity that one tenant can have retained by cache_control.
	RetainShare float64
	// Changed, if set, is called whenever blocks come or go. It must not block.
	Changed func()
	// Now, if set, takes the place of time.Now, so that the simulator can evict by its own clock.
	Now func() time.Time
}

// Store holds blocks by their keys, so requests with a common prefix share one copy. It is safe for concurrent use.
type Store struct {
	config Config

	mu      sync.Mutex
	catalog *catalog
	memory  *memoryTier
	// disk is nil unless OpenDisk has been called.
	disk *Disk
	// nextChange is closed at the next change to the store or its queues. It is nil while nobody waits for one.
	nextChange chan struct{}
}

// New returns an empty store.
func New(c Config) *Store {
	if c.Changed == nil {
		c.Changed = func() {}
	}
	if c.Now == nil {
		c.Now = time.Now
	}
	blocks := newCatalog()
	return &Store{config: c, catalog: blocks, memory: newMemoryTier(blocks, c)}
}

// Capacity returns the size of the memory tier in bytes.
func (s *Store) Capacity() int64 { return s.config.Capacity }

// CheckpointBudget returns how many bytes of the memory tier checkpoints may take.
func (s *Store) CheckpointBudget() int64 { return s.memory.checkpointBudget }

// Usage is in bytes. Memory includes Pinned, which is the blocks in transfer.
type Usage struct{ Pinned, Memory, Disk int64 }

// Usage returns how much the store holds.
func (s *Store) Usage() Usage {
	s.mu.Lock()
	defer s.mu.Unlock()
	usage := Usage{Pinned: s.memory.pinned, Memory: s.memory.used}
	if s.disk != nil {
		usage.Disk = s.disk.files.bytes
	}
	return usage
}

// Tiers says where to look for a chain's blocks.
type Tiers int

// The choices.
const (
	InMemory Tiers = iota
	InMemoryOrOnDisk
)

func (s *Store) blocks(in Tiers) kvtransfer.BlockSet {
	if in == InMemory {
		return s.memory
	}
	return s.catalog
}

// Match is Chain.Match over the store.
func (s *Store) Match(in Tiers, c kvtransfer.Chain, from, limit int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.Match(s.blocks(in), from, limit)
}

// MatchBlocks is Match without regard to checkpoints.
func (s *Store) MatchBlocks(in Tiers, c kvtransfer.Chain, from, limit int) int {
	return s.Match(in, c.WithCheckpoints(false), from, limit)
}

// LastCheckpoint is Chain.LastCheckpoint over the store.
func (s *Store) LastCheckpoint(in Tiers, c kvtransfer.Chain, limit int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.LastCheckpoint(s.blocks(in), limit)
}

// PartialMatch returns the block in memory that starts at a boundary and agrees with the chain for the longest, and the
// position at which the two diverge. The block's KV is valid for the chain up to there. With no such block, that position is the boundary.
func (s *Store) PartialMatch(c kvtransfer.Chain, boundary int) (block kvtransfer.Extent, divergence int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.catalog.partialMatch(s.memory, c, boundary)
}

// Find returns a block from either tier, or kvtransfer.ErrEvicted. It does not count as a use of the block.
func (s *Store) Find(key kvtransfer.Key) (kvtransfer.Block, error) {
	s.mu.Lock()
	if e := s.catalog.inMemory[key]; e != nil {
		defer s.mu.Unlock()
		return e.block(), nil
	}
	file := s.catalog.onDisk[key]
	s.mu.Unlock()
	if file == nil {
		return kvtransfer.Block{}, kvtransfer.ErrEvicted
	}
	return s.disk.read(file)
}

// MarkRedundant lets a block be evicted early because another worker has it too, unless a request here is using it.
func (s *Store) MarkRedundant(key kvtransfer.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.catalog.inMemory[key]; e != nil && e.refs == 0 {
		e.redundant = true
		s.memory.classify(e)
	}
}

// Retain keeps what memory has of a chain for a time, within half of the tenant's quota: its blocks, and the last checkpoint that
// they lead to. It leaves out redundant copies, which another worker keeps.
func (s *Store) Retain(c kvtransfer.Chain, tenant string, duration time.Duration) {
	s.update(func() {
		now := s.config.Now()
		s.memory.quotas.expire(now)
		var extents []kvtransfer.Extent
		if c.HasCheckpoints() {
			if position := c.LastCheckpoint(s.memory, c.Len()); position > 0 {
				extents = append(extents, c.Checkpoint(position))
			}
		}
		for _, extent := range append(extents, c.Blocks(0, c.Len())...) {
			e := s.catalog.inMemory[extent.Key]
			if e != nil && !e.redundant && s.memory.quotas.retain(e, tenant, false) {
				e.touch(now.Add(duration))
				s.memory.classify(e)
			}
		}
	})
}

// Delete drops a block that the engine has refused, so that it is computed anew.
func (s *Store) Delete(key kvtransfer.Key) {
	s.update(func() {
		if e := s.catalog.inMemory[key]; e != nil && e.pins == 0 {
			s.memory.drop(e)
		}
		if file := s.catalog.onDisk[key]; file != nil {
			s.disk.delete(file)
		}
	})
}

// Report returns the blocks that have come and gone since the last report, up to maxHints of them, and whether more are left.
func (s *Store) Report(maxHints int) (report *batonv1.CacheReport, more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.catalog.journal.report(maxHints)
}

// Snapshot makes the next reports list every block, for a gateway that has missed a report.
func (s *Store) Snapshot() { s.update(s.catalog.snapshot) }

// update runs change under the lock, evicts what no longer fits, and wakes the goroutines in await.
func (s *Store) update(change func()) {
	s.mu.Lock()
	change()
	s.memory.evict(s.config.Now())
	if s.nextChange != nil {
		close(s.nextChange)
		s.nextChange = nil
	}
	s.mu.Unlock()
	s.config.Changed()
}

// await runs try under the lock, at once and then after each change, until it returns true.
func (s *Store) await(ctx context.Context, try func() bool) error {
	for {
		s.mu.Lock()
		if try() {
			s.mu.Unlock()
			return nil
		}
		if s.nextChange == nil {
			s.nextChange = make(chan struct{})
		}
		changed := s.nextChange
		s.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
