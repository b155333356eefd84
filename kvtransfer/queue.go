package kvtransfer

import (
	"context"
	"errors"
)

var errEvicted = errors.New("the block has been evicted")

// Queue is one transfer's blocks in order, each pinned in the store until it is popped.
type Queue struct {
	hold   *Hold
	store  *Store
	blocks []Block
	bytes  int64
	closed bool
}

// NewQueue returns an empty queue, which must be closed.
func (h *Hold) NewQueue() *Queue { return &Queue{hold: h, store: h.store} }

// hasRoom leaves half of the store to others, so that one stalled transfer does not stop them.
func (q *Queue) hasRoom() bool {
	return q.store.pinned < q.store.capacity && q.bytes < (q.store.capacity+1)/2
}

// reserve waits for room and counts size bytes that are on their way, until release.
func (q *Queue) reserve(ctx context.Context, size int64) error {
	return q.store.await(ctx, func() bool {
		room := q.hasRoom()
		if room {
			q.store.count(size)
			q.store.evict()
		}
		return room
	})
}

func (s *Store) count(reserved int64) { s.used, s.pinned = s.used+reserved, s.pinned+reserved }

func (q *Queue) release(size int64) { q.store.update(func() { q.store.count(-size) }) }

// push appends a block in place of the bytes reserved for it.
func (q *Queue) push(b Block, reserved int64) {
	s := q.store
	s.update(func() {
		s.count(-reserved)
		if q.closed {
			return
		}
		e := s.insert(b)
		e.pins++
		if e.pins == 1 {
			e.takeDown()
			s.pinned += e.size
		}
		q.hold.take(e)
		b.Data, b.checksum = e.data, e.checksum
		q.blocks = append(q.blocks, b)
		q.bytes += e.size
	})
}

// Load appends blocks that the store has in either tier, as room allows, and returns how many.
// It stops without an error at one that has been evicted.
func (q *Queue) Load(ctx context.Context, blocks []Extent) (loaded int, err error) {
	for i, extent := range blocks {
		if err := q.reserve(ctx, 0); err != nil {
			return i, err
		}
		b, err := q.store.find(extent.Key)
		if errors.Is(err, errEvicted) {
			return i, nil
		}
		if err != nil {
			return i, err
		}
		q.push(b, 0)
	}
	return len(blocks), nil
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
		e := q.store.entries[b.Key]
		q.bytes -= e.size
		e.pins--
		if e.pins == 0 {
			q.store.pinned -= e.size
			q.store.shelve(e)
		}
	}
	clear(q.blocks[:count])
	q.blocks = q.blocks[count:]
}
