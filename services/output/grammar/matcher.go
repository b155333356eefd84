package grammar

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
)

const (
	// A request may spend mostWork at once, which takes some tens of milliseconds, and
	// earns workPerToken back with each token. That bounds what it takes from a worker's steps.
	mostWork, workPerToken = 1 << 21, 1 << 16
	// What making a frame and a state counts as, beside looking at a frame.
	frameWork, stateWork = 16, 512
	// Past this much work, what has been learned is dropped, to bound memory.
	workRemembered = 1 << 20
)

var (
	// ErrTooAmbiguous is returned when an answer so far can be read in too many ways.
	ErrTooAmbiguous = errors.New("too many alternatives fit the answer at once")
	errForbidden    = errors.New("the grammar forbids this text")
)

// frame is a place in a rule, and where to go on once that rule ends. Nil is the end of the text.
type frame struct {
	place
	id   uint64
	seen uint64 // the last expansion that came by
	// shape is the same frame without the repetitions that were optional.
	shape *frame
}

type place struct {
	rule  *Rule
	at    int
	below *frame
}

// state is every way to read a text. States are made on demand and remember their
// successors, so testing a whole vocabulary is mostly table look-ups.
type state struct {
	waiting  []*frame // each for a byte
	complete bool
	next     [256]*state
}

// Matcher follows one answer.
type Matcher struct {
	*memory
	current *state
}

// memory is shared by a matcher and its forks.
type memory struct {
	grammar *Grammar
	dead    *state
	frames  map[place]*frame
	states  map[string]*state
	serial  uint64
	// work has been done in all, and may reach limit. The maps were last cleared at forgotten.
	work, limit, forgotten int
}

// Matcher returns one at the start of a text.
func (g *Grammar) Matcher() *Matcher {
	m := &memory{grammar: g, dead: new(state), frames: map[place]*frame{}, states: map[string]*state{}, limit: mostWork}
	return &Matcher{m, m.expand([]*frame{m.frame(g.root, 0, nil)})}
}

// Fork returns a matcher at the same place. The two share what they learn and the work that
// they may do, and so must be used by one goroutine.
func (m *Matcher) Fork() *Matcher { return new(*m) }

// Work returns a measure of the time taken so far.
func (m *Matcher) Work() int { return m.work }

// Fits reports whether rest would make the text complete.
func (m *Matcher) Fits(rest string) bool { return m.after([]byte(rest)).complete }

// Complete reports whether the text so far fits.
func (m *Matcher) Complete() bool { return m.current.complete }

// Finished reports whether nothing can follow.
func (m *Matcher) Finished() bool { return len(m.current.waiting) == 0 }

// Allows reports whether piece can come next. Its answer counts only while Err is nil.
func (m *Matcher) Allows(piece []byte) bool { return m.after(piece) != m.dead }

// Err reports whether the work allowed has run out.
func (m *memory) Err() error {
	if m.work > m.limit {
		return ErrTooAmbiguous
	}
	return nil
}

// Accept moves past piece.
func (m *Matcher) Accept(piece []byte) error {
	next := m.after(piece)
	if err := m.Err(); err != nil {
		return err
	}
	if next == m.dead {
		return errForbidden
	}
	m.current, m.limit = next, min(m.limit+workPerToken, m.work+mostWork)
	if m.work-m.forgotten > workRemembered {
		m.current, m.forgotten = &state{waiting: next.waiting, complete: next.complete}, m.work
		m.frames, m.states = map[place]*frame{}, map[string]*state{}
	}
	return nil
}

func (m *Matcher) after(piece []byte) *state {
	s := m.current
	for _, b := range piece {
		if s.next[b] == nil {
			next, first, last := m.advance(s, int(b))
			for alike := first; alike <= last; alike++ {
				s.next[alike] = next
			}
		}
		s = s.next[b]
		if s == m.dead {
			break
		}
	}
	return s
}

// advance returns the state after b, and the bytes around b that lead to the same.
func (m *memory) advance(from *state, b int) (next *state, first, last int) {
	first, last = 0, math.MaxUint8
	m.work += len(from.waiting)
	if m.Err() != nil {
		return m.dead, first, last
	}
	var moved []*frame
	var key []byte
	for _, f := range from.waiting {
		low, high := f.rule.min, f.rule.max
		if f.rule.kind == literal {
			low, high = int(f.rule.text[f.at]), int(f.rule.text[f.at])
		}
		switch {
		case high < b:
			first = max(first, high+1)
			continue
		case low > b:
			last = min(last, low-1)
			continue
		case f.rule.kind == literal:
			f = m.frame(f.rule, f.at+1, f.below)
		default:
			f = f.below
		}
		first, last = max(first, low), min(last, high)
		var id uint64
		if f != nil {
			id = f.id
		}
		moved, key = append(moved, f), binary.AppendUvarint(key, id)
	}
	if len(moved) == 0 {
		return m.dead, first, last
	}
	next = m.states[string(key)]
	if next == nil {
		next = m.expand(moved)
		m.states[string(key)] = next
	}
	return next, first, last
}

// frame gives equal places one identity. A rule at its end takes no frame, so a rule
// that ends in itself does not grow the stack.
func (m *memory) frame(rule *Rule, at int, below *frame) *frame {
	switch {
	case rule.kind == literal && at == len(rule.text),
		rule.kind == sequence && at == len(rule.items),
		rule.kind == repetition && at == rule.max:
		return below
	case rule.kind == repetition && rule.max == Unbounded:
		at = min(at, rule.min)
	}
	m.work += frameWork
	p := place{rule, at, below}
	f := m.frames[p]
	if f == nil {
		m.serial++
		f = &frame{place: p, id: m.serial}
		m.frames[p], f.shape = f, f
		if rule.kind == repetition {
			at = min(at, rule.min)
		}
		if below != nil {
			below = below.shape
		}
		if (place{rule, at, below}) != p {
			f.shape = m.frame(rule, at, below)
		}
	}
	return f
}

// expand enters rules until each way of reading waits for a byte.
func (m *memory) expand(open []*frame) *state {
	m.work += stateWork
	m.serial++
	s, visit := new(state), m.serial
	for len(open) > 0 && m.Err() == nil {
		f := pop(&open)
		if f == nil {
			s.complete = true
			continue
		}
		if f.seen == visit {
			continue
		}
		f.seen = visit
		switch r := f.rule; r.kind {
		case literal, byteRange:
			s.waiting = append(s.waiting, f)
		case sequence:
			open = append(open, m.frame(r.items[f.at], 0, m.frame(r, f.at+1, f.below)))
		case choice:
			for _, item := range slices.Backward(r.items) {
				if m.grammar.live[item] {
					open = append(open, m.frame(item, 0, f.below))
				}
			}
		case repetition:
			if f.at >= r.min {
				open = append(open, f.below)
			}
			if m.grammar.live[r.items[0]] {
				open = append(open, m.frame(r.items[0], 0, m.frame(r, f.at+1, f.below)))
			}
		}
	}
	s.waiting = m.withoutCovered(s.waiting)
	return s
}

// withoutCovered drops each way of reading that differs from another only in having used up more
// repetitions. A pattern such as (\S+\s*){1,30} would otherwise be read in 30 ways at once.
func (m *memory) withoutCovered(waiting []*frame) []*frame {
	if !slices.ContainsFunc(waiting, func(f *frame) bool { return f.shape != f }) {
		return waiting
	}
	byShape := map[*frame][]*frame{}
	for _, f := range waiting {
		byShape[f.shape] = append(byShape[f.shape], f)
	}
	m.work += frameWork * len(waiting)
	return slices.DeleteFunc(waiting, func(f *frame) bool {
		return m.Err() == nil && slices.ContainsFunc(byShape[f.shape], func(other *frame) bool { return m.covers(other, f) })
	})
}

func (m *memory) covers(a, b *frame) (fewer bool) {
	for ; a != b; a, b = a.below, b.below {
		m.work++
		if a.at > b.at {
			return false
		}
		fewer = fewer || a.at < b.at
	}
	return fewer
}
