package grammar

import (
	"encoding/binary"
	"errors"
	"slices"
)

const (
	// workPerToken bounds what one answer can take from a worker's step: some tens of milliseconds.
	workPerToken = 1 << 21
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
	grammar       *Grammar
	current, dead *state
	frames        map[place]*frame
	states        map[string]*state
	serial        uint64
	// work is since the last Accept; learned, since the maps were cleared.
	work, learned int
}

// Matcher returns one at the start of a text.
func (g *Grammar) Matcher() *Matcher {
	m := &Matcher{grammar: g, dead: new(state), frames: map[place]*frame{}, states: map[string]*state{}}
	m.current = m.expand([]*frame{m.frame(g.root, 0, nil)})
	return m
}

// Complete reports whether the text so far fits.
func (m *Matcher) Complete() bool { return m.current.complete }

// Finished reports whether nothing can follow.
func (m *Matcher) Finished() bool { return len(m.current.waiting) == 0 }

// Allows reports whether piece can come next. Its answer counts only while Err is nil.
func (m *Matcher) Allows(piece []byte) bool { return m.after(piece) != m.dead }

// Err reports whether the work allowed for this piece has run out.
func (m *Matcher) Err() error {
	if m.work > workPerToken {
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
	m.current, m.learned, m.work = next, m.learned+m.work, 0
	if m.learned > workRemembered {
		m.current, m.learned = &state{waiting: next.waiting, complete: next.complete}, 0
		m.frames, m.states = map[place]*frame{}, map[string]*state{}
	}
	return nil
}

func (m *Matcher) after(piece []byte) *state {
	s := m.current
	for _, b := range piece {
		if s.next[b] == nil {
			s.next[b] = m.advance(s, b)
		}
		if s = s.next[b]; s == m.dead {
			break
		}
	}
	return s
}

func (m *Matcher) advance(from *state, b byte) *state {
	if m.work += len(from.waiting); m.Err() != nil {
		return m.dead
	}
	var moved []*frame
	var key []byte
	for _, f := range from.waiting {
		switch r := f.rule; {
		case r.kind == byteRange && r.min <= int(b) && int(b) <= r.max:
			f = f.below
		case r.kind == literal && r.text[f.at] == b:
			f = m.frame(r, f.at+1, f.below)
		default:
			continue
		}
		var id uint64
		if f != nil {
			id = f.id
		}
		moved, key = append(moved, f), binary.AppendUvarint(key, id)
	}
	if len(moved) == 0 {
		return m.dead
	}
	s := m.states[string(key)]
	if s == nil {
		s = m.expand(moved)
		m.states[string(key)] = s
	}
	return s
}

// frame gives equal places one identity. A rule at its end takes no frame, so a rule
// that ends in itself does not grow the stack.
func (m *Matcher) frame(rule *Rule, at int, below *frame) *frame {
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
		m.frames[p] = f
	}
	return f
}

// expand enters rules until each way of reading waits for a byte.
func (m *Matcher) expand(open []*frame) *state {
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
	return s
}
