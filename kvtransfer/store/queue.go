package store

import (
	"context"
	"errors"

	"github.com/baton/baton/kvtransfer"
)

// Queue holds one transfer's blocks in order. Each block is pinned in the store until it is popped.
// It is a kvtransfer.Sink, and is safe for concurrent use.
type Queue struct {
	refs  *Refs
	store *Store

	// These are guarded by the store's lock.
	blocks []kvtransfer.Block
	bytes  int64
	closed bool
}

// NewQueue returns an empty queue, which must be closed. The request refers to every block that passes through it.
func (r *Refs) NewQueue() *Queue { return &Queue{refs: r, store: r.store} }

// HasRoom reports whether the queue can take another block.
func (q *Queue) HasRoom() bool {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	return q.hasRoom()
}

// passingBlocks is how many blocks a queue of redundant copies may always have, so that the transfer does not wait for each import.
const passingBlocks = 128

// hasRoom leaves half of the store to other transfers, so that one stalled transfer does not stop them.
// In a full store, redundant copies get far less, since a transfer that runs ahead of the imports evicts other prompts.
func (q *Queue) hasRoom() bool {
	memory := q.store.memory
	share := int64(redundantShare * float64(memory.capacity))
	if !q.refs.protects && len(q.blocks) >= passingBlocks && q.bytes >= share && memory.used+share > memory.capacity {
		return false
	}
	return memory.pinned < memory.capacity && q.bytes < (memory.capacity+1)/2
}

// Reserve implements kvtransfer.Sink.
func (q *Queue) Reserve(ctx context.Context, bytes int64) error {
	return q.store.await(ctx, func() bool {
		if !q.hasRoom() {
			return false
		}
		q.store.memory.reserve(bytes)
		q.store.memory.evict(q.store.config.Now())
		return true
	})
}

// Unreserve implements kvtransfer.Sink.
func (q *Queue) Unreserve(bytes int64) { q.store.update(func() { q.store.memory.reserve(-bytes) }) }

// Push implements kvtransfer.Sink.
func (q *Queue) Push(b kvtransfer.Block, reserved int64) {
	memory := q.store.memory
	q.store.update(func() {
		memory.reserve(-reserved)
		if q.closed {
			return
		}
		e := memory.insert(b)
		memory.pin(e)
		q.refs.add(e)
		// If the store already had this key, its copy is used and the new one is dropped.
		b.Data = e.data
		b.Checksum = e.checksum
		q.blocks = append(q.blocks, b)
		q.bytes += e.size
	})
}

// PushOwn appends a block of this worker's own, whose checksum has yet to be filled in. The caller should have checked HasRoom.
func (q *Queue) PushOwn(b kvtransfer.Block) {
	q.store.mu.Lock()
	e := q.store.catalog.inMemory[b.Key]
	// Data that came from the store need not be read again.
	fromStore := e != nil && len(b.Data) > 0 && len(e.data) == len(b.Data) && &e.data[0] == &b.Data[0]
	q.store.mu.Unlock()
	if fromStore {
		b.Checksum = e.checksum
	} else {
		b.Checksum = kvtransfer.Checksum(b.Data)
	}
	q.Push(b, 0)
}

// Load appends blocks from either tier of the store, waiting for room as needed, and returns how many it appended.
// It stops without an error at a block that has been evicted.
func (q *Queue) Load(ctx context.Context, blocks []kvtransfer.Extent) (loaded int, err error) {
	for i, extent := range blocks {
		if err := q.Reserve(ctx, 0); err != nil {
			return i, err
		}
		b, err := q.store.Find(extent.Key)
		if errors.Is(err, kvtransfer.ErrEvicted) {
			return i, nil
		}
		if err != nil {
			return i, err
		}
		q.Push(b, 0)
	}
	return len(blocks), nil
}

// Peek returns the oldest block, if there is one.
func (q *Queue) Peek() (kvtransfer.Block, bool) {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	if len(q.blocks) == 0 {
		return kvtransfer.Block{}, false
	}
	return q.blocks[0], true
}

// Await waits until the queue has a block, and returns the oldest.
func (q *Queue) Await(ctx context.Context) (oldest kvtransfer.Block, err error) {
	err = q.store.await(ctx, func() bool {
		if len(q.blocks) == 0 {
			return false
		}
		oldest = q.blocks[0]
		return true
	})
	return oldest, err
}

// Pop removes and unpins the oldest block.
func (q *Queue) Pop() { q.store.update(func() { q.unpin(min(1, len(q.blocks))) }) }

// Close unpins all blocks. Blocks that are pushed later are dropped.
func (q *Queue) Close() {
	q.store.update(func() {
		q.closed = true
		q.unpin(len(q.blocks))
	})
}

func (q *Queue) unpin(count int) {
	for _, b := range q.blocks[:count] {
		e := q.store.catalog.inMemory[b.Key]
		q.bytes -= e.size
		q.store.memory.unpin(e)
	}
	clear(q.blocks[:count])
	q.blocks = q.blocks[count:]
}
