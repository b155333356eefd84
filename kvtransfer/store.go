package kvtransfer

import (
	"context"
	"sync"
)

// Store holds blocks in host memory while a Queue pins them. Equal keys share one copy.
//
// It takes a block whenever it is under its capacity, so it exceeds that by one
// block at most, and a block of any size can pass.
type Store struct {
	capacity int64
	changed  func()

	mu     sync.Mutex
	used   int64
	copies map[Key]*stored
	// moved is closed and replaced at every change to the store or its queues.
	moved chan struct{}
}

type stored struct {
	data     []byte
	checksum uint32
	pins     int
}

// NewStore returns an empty store. It calls changed, which must not block, whenever blocks come or go.
func NewStore(capacity int64, changed func()) *Store {
	return &Store{capacity: capacity, changed: changed, copies: map[Key]*stored{}, moved: make(chan struct{})}
}

// Bytes returns how much the store holds.
func (s *Store) Bytes() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}

// update runs change under the lock and wakes whoever waits.
func (s *Store) update(change func()) {
	s.mu.Lock()
	change()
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

// Queue is one transfer's blocks in order, each pinned in the store until it is popped.
type Queue struct {
	store  *Store
	blocks []Block
	bytes  int64
	closed bool
}

// NewQueue returns an empty queue, which must be closed.
func (s *Store) NewQueue() *Queue { return &Queue{store: s} }

// hasRoom leaves half of the store to others, so that one stalled transfer does not stop them.
func (q *Queue) hasRoom() bool {
	return q.store.used < q.store.capacity && q.bytes < (q.store.capacity+1)/2
}

// reserve waits for room and counts size bytes that are on their way, until release.
func (q *Queue) reserve(ctx context.Context, size int64) error {
	return q.store.await(ctx, func() bool {
		room := q.hasRoom()
		if room {
			q.store.used += size
		}
		return room
	})
}

func (q *Queue) release(size int64) { q.store.update(func() { q.store.used -= size }) }

// push appends a block in place of the bytes reserved for it.
func (q *Queue) push(b Block, reserved int64) {
	s := q.store
	s.update(func() {
		s.used -= reserved
		if q.closed {
			return
		}
		held, ok := s.copies[b.Key]
		if !ok {
			held = &stored{data: b.Data, checksum: b.checksum}
			s.copies[b.Key] = held
			s.used += int64(len(b.Data))
		}
		held.pins++
		b.Data, b.checksum = held.data, held.checksum
		q.blocks = append(q.blocks, b)
		q.bytes += int64(len(b.Data))
	})
}

func (q *Queue) first() (Block, bool) {
	if len(q.blocks) == 0 {
		return Block{}, false
	}
	return q.blocks[0], true
}

// Peek returns the oldest block, if there is one.
func (q *Queue) Peek() (Block, bool) {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	return q.first()
}

// Pop lets go of the oldest block.
func (q *Queue) Pop() { q.store.update(func() { q.unpin(min(1, len(q.blocks))) }) }

// Close lets go of all blocks, and of any pushed later.
func (q *Queue) Close() {
	q.store.update(func() {
		q.closed = true
		q.unpin(len(q.blocks))
	})
}

func (q *Queue) unpin(count int) {
	for _, b := range q.blocks[:count] {
		q.bytes -= int64(len(b.Data))
		held := q.store.copies[b.Key]
		if held.pins--; held.pins == 0 {
			delete(q.store.copies, b.Key)
			q.store.used -= int64(len(b.Data))
		}
	}
	clear(q.blocks[:count])
	q.blocks = q.blocks[count:]
}
