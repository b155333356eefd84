package line

import (
	"fmt"
	"time"

	"github.com/baton/baton/services/policy/cost"
)

// reach returns how far a member gets without computing.
func (l *Line[M]) reach(m M) int {
	s, chain := m.seat(), m.Chain()
	if s.distrusts {
		return s.Cached
	}
	return max(s.Cached, l.Store.Reach(chain, chain.Boundary(s.Cached), len(chain.Tokens())))
}

// restore imports blocks from the store up to end, for as long as the budget of bytes lasts.
func (l *Line[M]) restore(m M, end int, budget *int) {
	s, chain, started := m.seat(), m.Chain(), time.Now()
	for s.Cached < end && *budget > 0 {
		block := chain.Block(s.Cached, end)
		data, ok := s.Hold.Get(block.Key)
		if !ok {
			break
		}
		err := l.rewind(s, block.Start)
		if err == nil {
			err = l.importBlock(s, block, data)
		}
		*budget -= len(data)
		if err != nil {
			s.distrusts = true
			s.Tally.fail(err)
			l.Store.Forget(block.Key)
			break
		}
	}
	if s.Tally.FirstChunk.IsZero() {
		s.Tally.Loading += time.Since(started)
	}
}

// leastBorrowed is how many tokens make it worth importing a block that then parts from a member's.
const leastBorrowed = 4

// borrow continues a member with the beginning of another prompt's block, and reports whether it did.
func (l *Line[M]) borrow(m M) bool {
	s, started := m.seat(), time.Now()
	block, parting := l.Store.Nearest(m.Chain(), m.Chain().Boundary(s.Cached))
	if s.distrusts || parting < s.Cached+leastBorrowed || block.End > m.Wants()+l.slack {
		return false
	}
	data, ok := s.Hold.Get(block.Key)
	if !ok || l.rewind(s, block.Start) != nil {
		return false
	}
	saved, err := s.Saved, l.importBlock(s, block, data)
	s.Saved = min(saved, block.Start)
	if err != nil {
		s.Tally.fail(err)
		l.Store.Forget(block.Key)
	} else if err := l.rewind(s, parting); err != nil {
		s.distrusts = true
		s.Tally.fail(err)
		_ = l.rewind(s, 0)
	}
	if s.Tally.FirstChunk.IsZero() {
		s.Tally.Loading += time.Since(started)
	}
	return true
}

// rewind drops a member's KV from a position on.
func (l *Line[M]) rewind(s *Seat, length int) (err error) {
	switch length {
	case s.Cached:
	case 0:
		l.Engine.Clear(s.Slot)
	default:
		err = l.Engine.Truncate(s.Slot, length)
	}
	if err == nil {
		s.Cached = length
	}
	return err
}

// Save puts the blocks of a member's first so many tokens into the store. It stops where they
// would only evict each other. A failure costs only time later, and goes into the tally.
//
// Each export takes its predicted time from secondsLeft. Save returns false if it stopped for lack of time.
func (l *Line[M]) Save(m M, end int, secondsLeft *float64) (done bool) {
	s, chain := m.seat(), m.Chain()
	room := l.Store.Capacity()
	for position := s.Saved; position < end && room > 0 && !s.Broken; {
		block := chain.Block(position, end)
		data, ok := s.Hold.Get(block.Key)
		if !ok {
			cost := cost.ExportTime(l.Engine.Costs(), block.Tokens())
			if cost > *secondsLeft {
				s.Saved = max(s.Saved, chain.Boundary(position))
				return false
			}
			*secondsLeft -= cost
			var err error
			data, err = l.Engine.Export(s.Slot, block.Start, block.End)
			if err != nil {
				s.Tally.fail(fmt.Errorf("export KV: %w", err))
				break
			}
			s.Hold.Put(block, data)
		}
		position, room = block.End, room-int64(len(data))
	}
	s.Saved = max(s.Saved, chain.Boundary(end))
	return true
}
