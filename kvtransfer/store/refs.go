package store

import (
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Refs is one request's references to blocks. A referenced block outlasts the blocks of finished requests,
// but unlike a block in a Queue it can still be evicted.
//
// A request whose other worker keeps the blocks (CachePlan.Spare) only passes them through this store. Its references protect
// nothing, or each long prompt would evict the only copies of other prompts.
type Refs struct {
	store  *Store
	plan   *batonv1.CachePlan
	opened time.Time

	// These are guarded by the store's lock. entries is nil once the references are closed.
	entries   map[*entry]struct{}
	transient bool
	// protects is set if the references count in their entries' refs.
	protects bool
}

// NewRefs returns empty references, which must be closed. The plan says how the request's blocks are kept, and may be nil.
func (s *Store) NewRefs(plan *batonv1.CachePlan) *Refs {
	r := &Refs{store: s, plan: plan, opened: s.config.Now(), entries: map[*entry]struct{}{}, transient: plan.GetTransient()}
	r.protects = !plan.GetSpare() || r.transient
	if len(plan.GetRetentions()) > 0 {
		s.update(func() { s.memory.quotas.expire(r.opened) })
	}
	return r
}

// Get returns a block's data if it is in memory, and refers to the block from then on. The data must not be changed.
func (r *Refs) Get(key kvtransfer.Key) (data []byte, ok bool) {
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	e := r.store.catalog.inMemory[key]
	if e == nil {
		return nil, false
	}
	data = e.data
	r.add(e)
	return data, true
}

// Hold refers to what memory has of a chain, so that it is still there when a request that has to wait gets its turn.
func (r *Refs) Hold(c kvtransfer.Chain) {
	s := r.store
	s.mu.Lock()
	defer s.mu.Unlock()
	end := c.Match(s.memory, 0, c.Len())
	for _, block := range c.Blocks(0, end) {
		r.add(s.catalog.inMemory[block.Key])
	}
	if c.HasCheckpoints() && end > 0 {
		r.add(s.catalog.inMemory[c.Checkpoint(end).Key])
	}
}

// Protect is for a request that will read its blocks back from this store, even though its other worker keeps them.
func (r *Refs) Protect() {
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	if r.protects {
		return
	}
	r.protects = true
	for e := range r.entries {
		e.refs++
		r.store.memory.classify(e)
	}
}

// Put caches a block, unless it is larger than all the room for its kind and would only evict everything else.
func (r *Refs) Put(extent kvtransfer.Extent, data []byte) {
	room := r.store.Capacity()
	if extent.IsCheckpoint() {
		room = r.store.CheckpointBudget()
	}
	if int64(len(data)) > room {
		return
	}
	b := kvtransfer.Block{Extent: extent, Data: data, Checksum: kvtransfer.Checksum(data)}
	r.store.update(func() { r.add(r.store.memory.insert(b)) })
}

// LoadPartialMatch reads the best partial match for a chain into memory, in case only the disk has it.
// A failure is ignored, since it costs less than computing one block.
func (r *Refs) LoadPartialMatch(c kvtransfer.Chain, boundary int) {
	s := r.store
	s.mu.Lock()
	best, divergence := s.catalog.partialMatch(s.catalog, c, boundary)
	s.mu.Unlock()
	if divergence == boundary {
		return
	}
	if b, err := s.Find(best.Key); err == nil {
		s.update(func() { r.add(s.memory.insert(b)) })
	}
}

// Keep leaves a transient request's blocks in memory after Close, so that the worker which takes the request over can fetch them.
func (r *Refs) Keep() {
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	if !r.transient {
		return
	}
	r.transient = false
	for e := range r.entries {
		e.transient = false
	}
}

// Close drops the references. It counts as a use of all the blocks at once, so that no block is evicted before those that follow it.
func (r *Refs) Close() {
	s := r.store
	s.update(func() {
		now := s.config.Now()
		for e := range r.entries {
			if r.protects {
				e.refs--
			}
			e.touch(now)
			s.memory.classify(e)
			s.disk.touch(e)
		}
		r.entries = nil
	})
}

// add refers to an entry. The store's lock must be held.
func (r *Refs) add(e *entry) {
	memory := r.store.memory
	defer memory.classify(e)
	if _, known := r.entries[e]; known {
		return
	}
	e.transient = r.transient
	if r.entries == nil {
		return
	}
	r.entries[e] = struct{}{}
	if r.protects {
		e.refs++
	}
	e.touch(r.opened)
	e.redundant = e.redundant && r.plan.GetSpare()
	for _, retention := range r.plan.GetRetentions() {
		if e.End <= int(retention.GetTokens()) && memory.quotas.retain(e, r.plan.GetTenant(), true) {
			e.touch(r.opened.Add(retention.GetTime().AsDuration()))
		}
	}
	if !r.plan.GetTransient() {
		r.store.disk.save(e)
	}
}
