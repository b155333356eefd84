package kvtransfer

import (
	"cmp"
	"context"
	"sync"
	"time"
)

// sparePart of a full store is left to copies that another worker also has, so that hot prefixes stay everywhere.
const sparePart = 32

// Store holds blocks in host memory, and on disk if it has that tier. Equal keys share one copy.
//
// A Queue can pin a block whenever the pinned ones are under the capacity, so the store
// exceeds that by one block at most, and a block of any size can pass.
type Store struct {
	capacity int64
	changed  func()
	disk     *DiskTier // nil without one

	mu sync.Mutex
	// pinned is the part of used that cannot be evicted. It includes room that is reserved.
	used, pinned int64
	entries      map[Key]*entry
	files        map[Key]*entry
	// Unpinned entries are held while a request uses them, and then kept or spare.
	held, kept, spare shelf
	ends
	kin     kin
	quotas  quotas
	journal journal
	// moved is closed and replaced at every change to the store or its queues.
	moved chan struct{}
}

// NewStore returns an empty store, of which each tenant may retain a share.
// It calls changed, which must not block, whenever blocks come or go.
func NewStore(capacity int64, retainShare float64, changed func()) *Store {
	return &Store{
		capacity: capacity, changed: changed, entries: map[Key]*entry{}, files: map[Key]*entry{}, ends: ends{}, kin: kin{},
		quotas: newQuotas(capacity, retainShare), journal: journal{added: map[uint64]bool{}, snapshot: true}, moved: make(chan struct{}),
	}
}

// Capacity returns the size of the memory tier.
func (s *Store) Capacity() int64 { return s.capacity }

// Usage is in bytes. Memory includes Pinned.
type Usage struct{ Pinned, Memory, Disk int64 }

// Usage returns how much the store holds.
func (s *Store) Usage() Usage {
	s.mu.Lock()
	defer s.mu.Unlock()
	usage := Usage{Pinned: s.pinned, Memory: s.used}
	if s.disk != nil {
		usage.Disk = s.disk.shelf.bytes
	}
	return usage
}

// update runs change under the lock, evicts what no longer fits, and wakes whoever waits.
func (s *Store) update(change func()) {
	s.mu.Lock()
	change()
	s.evict()
	close(s.moved)
	s.moved = make(chan struct{})
	s.mu.Unlock()
	s.changed()
}

// await runs try under the lock, after each change, until it succeeds.
func (s *Store) await(ctx context.Context, try func() bool) error {
	for {
		s.mu.Lock()
		done, moved := try(), s.moved
		s.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-moved:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// insert returns the entry of b's key, which keeps its bytes if it was there.
func (s *Store) insert(b Block) *entry {
	e := s.entries[b.Key]
	if e == nil {
		e = &entry{Extent: b.Extent, size: int64(len(b.Data)), data: b.Data, checksum: b.checksum, spare: true}
		s.enter(s.entries, e)
		s.used += e.size
	}
	return e
}

func (s *Store) enter(tier map[Key]*entry, e *entry) {
	if !s.has(e.Extent) {
		s.journal.note(e.Extent, true)
	}
	tier[e.Key] = e
	s.kin.add(e)
	s.add(e.End, 1)
}

func (s *Store) leave(tier map[Key]*entry, e *entry) {
	e.takeDown()
	delete(tier, e.Key)
	s.kin.remove(e)
	s.add(e.End, -1)
	if !s.has(e.Extent) {
		s.journal.note(e.Extent, false)
	}
}

func (s *Store) shelve(e *entry) {
	switch {
	case e.pins > 0 || s.entries[e.Key] != e:
	case s.quotas.covers(e):
		s.kept.put(e)
	case e.holders > 0:
		s.held.put(e)
	case e.spare:
		s.spare.put(e)
	default:
		s.kept.put(e)
	}
}

func (s *Store) evict() {
	for s.used > s.capacity {
		e := s.kept.first()
		if s.spare.bytes > s.capacity/sparePart || e == nil || e.rank.After(time.Now()) {
			e = cmp.Or(s.spare.first(), s.held.first(), e)
		}
		if e == nil {
			return
		}
		s.drop(e)
	}
}

func (s *Store) drop(e *entry) {
	s.leave(s.entries, e)
	s.quotas.release(e)
	s.used, e.data = s.used-e.size, nil
}

// handOn makes a block spare, unless a request here is using it.
func (s *Store) handOn(key Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.entries[key]; e != nil && e.holders == 0 {
		e.spare = true
		s.shelve(e)
	}
}

// Forget drops a block that the engine has refused, so that it is computed anew.
func (s *Store) Forget(key Key) {
	s.update(func() {
		if e := s.entries[key]; e != nil && e.pins == 0 {
			s.drop(e)
		}
		if file := s.files[key]; file != nil {
			s.disk.discard(file)
		}
	})
}

func (s *Store) has(e Extent) bool { return s.entries[e.Key] != nil || s.files[e.Key] != nil }

// memoryTier is a store without its disk.
type memoryTier struct{ *Store }

func (m memoryTier) has(e Extent) bool { return m.entries[e.Key] != nil }

// Reach returns how far the blocks in memory continue a chain from a position, up to limit.
func (s *Store) Reach(c Chain, from, limit int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.reach(memoryTier{s}, from, limit)
}

// ReachWithDisk is Reach through both tiers.
func (s *Store) ReachWithDisk(c Chain, from, limit int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.reach(s, from, limit)
}

func (e *entry) block() Block { return Block{Extent: e.Extent, Data: e.data, checksum: e.checksum} }

// find looks in both tiers, and counts as no use.
func (s *Store) find(key Key) (Block, error) {
	s.mu.Lock()
	e, file := s.entries[key], s.files[key]
	if e != nil {
		defer s.mu.Unlock()
		return e.block(), nil
	}
	s.mu.Unlock()
	if file == nil {
		return Block{}, errEvicted
	}
	return s.disk.read(file)
}

// checksumOf spares reading a block that is already here.
func (s *Store) checksumOf(b Block) uint32 {
	s.mu.Lock()
	e := s.entries[b.Key]
	known := e != nil && len(b.Data) > 0 && len(e.data) == len(b.Data) && &e.data[0] == &b.Data[0]
	s.mu.Unlock()
	if known {
		return e.checksum
	}
	return checksum(b.Data)
}
