package grammar

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
)

// Clients write the grammars, so matching is metered in abstract units of work. One unit is a look at one frame.
// The meter is a token bucket, which bounds how far one request can delay a worker's steps.
const (
	// maxBurstWork is the size of the bucket, and takes some tens of milliseconds.
	maxBurstWork = 1 << 21
	// workPerToken is what each accepted token puts back in the bucket.
	workPerToken = 1 << 16
	// frameWork and stateWork are the costs of making a frame and a state.
	frameWork = 16
	stateWork = 512
	// maxCachedWork bounds memory: after this much work, the cached frames and states are dropped.
	maxCachedWork = 1 << 20
)

var (
	// ErrTooAmbiguous is returned when the text so far has so many possible parses that the work budget has run out.
	ErrTooAmbiguous = errors.New("too many alternatives fit the answer at once")
	errForbidden    = errors.New("the grammar forbids this text")
)

// frame is the top of a parse stack: a position in a rule, and the frames to return to when that rule ends.
// Frames are interned, so equal stacks are the same pointer. The nil frame is the empty stack, at the end of the text.
type frame struct {
	position
	id uint64
	// lastVisit is the serial number of the last call of expand that visited the frame.
	lastVisit uint64
	// canonical is the same stack with each repetition count lowered to at most its rule's minimum.
	// Two frames with the same canonical frame differ only in how many optional repetitions they have used.
	canonical *frame
}

type position struct {
	rule *Rule
	// index counts the bytes of a literal, the items of a sequence, or the repetitions that are already matched.
	// In an unordered rule it is beforeMember or afterMember.
	index  int
	parent *frame
	// used has the members of an unordered rule that have come.
	used bitSet
}

const (
	beforeMember = iota
	afterMember
)

// state is a state of the automaton: the set of all possible parses of a text.
type state struct {
	// waiting has the top frame of each parse that can take another byte.
	waiting []*frame
	// complete is set if some parse has reached the end of the grammar.
	complete bool
	// terminatorBytes is how many of the first bytes of the grammar's terminator the text ends in.
	terminatorBytes int
	// next caches the state that each byte leads to. An entry is nil until it is needed.
	next [256]*state
}

// Matcher tracks the text of one choice through a grammar, and says which tokens may come next.
// It is not safe for concurrent use.
type Matcher struct {
	*automaton
	current *state
}

// Matcher returns a Matcher at the start of a text.
func (g *Grammar) Matcher() *Matcher {
	m := &automaton{grammar: g, dead: new(state), frames: map[position]*frame{}, states: map[string]*state{}, workLimit: maxBurstWork}
	return &Matcher{m, m.expand([]*frame{m.frame(g.root, 0, nil)})}
}

// Fork returns an independent Matcher at the same point of the text. The two share their cached states and
// their work budget, so they must be used from the same goroutine.
func (m *Matcher) Fork() *Matcher { return new(*m) }

// Work returns the units of work done so far, a measure of the time taken.
func (m *Matcher) Work() int { return m.work }

// Fits reports whether the text so far, followed by rest, matches the whole grammar.
func (m *Matcher) Fits(rest string) bool { return m.after([]byte(rest)).complete }

// Complete reports whether the text so far matches the whole grammar.
func (m *Matcher) Complete() bool { return m.current.complete }

// Finished reports whether no more text can follow.
func (m *Matcher) Finished() bool { return len(m.current.waiting) == 0 }

// Allows reports whether piece, a token's bytes, can come next. The result is valid only while Err is nil.
func (m *Matcher) Allows(piece []byte) bool { return m.after(piece) != m.dead }

// Accept appends piece to the text.
func (m *Matcher) Accept(piece []byte) error {
	next := m.after(piece)
	if err := m.Err(); err != nil {
		return err
	}
	if next == m.dead {
		return errForbidden
	}
	m.current = next
	m.workLimit = min(m.workLimit+workPerToken, m.work+maxBurstWork)
	if m.work-m.workAtReset > maxCachedWork {
		// The current state is copied without its transitions, which would keep the old states alive.
		m.current = &state{waiting: next.waiting, complete: next.complete, terminatorBytes: next.terminatorBytes}
		m.frames = map[position]*frame{}
		m.states = map[string]*state{}
		m.workAtReset = m.work
	}
	return nil
}

// after returns the state that piece leads to, without moving the matcher.
func (m *Matcher) after(piece []byte) *state {
	s := m.current
	for _, b := range piece {
		if s.next[b] == nil {
			next, first, last := m.advance(s, int(b))
			for same := first; same <= last; same++ {
				s.next[same] = next
			}
		}
		s = s.next[b]
		if s == m.dead {
			break
		}
	}
	return s
}

// automaton is a lazily built DFA over bytes, shared by a matcher and its forks. States are made on demand and
// cache their transitions, so testing a whole vocabulary takes mostly table look-ups.
type automaton struct {
	grammar *Grammar
	// dead is the state of a text that the grammar forbids.
	dead   *state
	frames map[position]*frame
	// states is keyed by the ids of the frames that a state was expanded from.
	states map[string]*state
	// serial numbers frames and the calls of expand.
	serial uint64

	work        int // done in all
	workLimit   int // the value of work at which the budget runs out
	workAtReset int // the value of work when frames and states were last dropped
}

// Err returns ErrTooAmbiguous if the work budget has run out.
func (m *automaton) Err() error {
	if m.work > m.workLimit {
		return ErrTooAmbiguous
	}
	return nil
}

// advance returns the state that byte b leads to, and the range of bytes around b that lead to the same state.
func (m *automaton) advance(from *state, b int) (next *state, first, last int) {
	first, last = 0, math.MaxUint8
	m.work += len(from.waiting)
	if m.Err() != nil {
		return m.dead, first, last
	}
	terminator := m.grammar.terminator
	// Each byte of the terminator may lead to a state of its own.
	for _, letter := range []byte(terminator) {
		if int(letter) <= b {
			first = max(first, min(b, int(letter)+1))
		}
		if int(letter) >= b {
			last = min(last, max(b, int(letter)-1))
		}
	}
	terminatorBytes := matchedAfter(terminator, from.terminatorBytes, byte(b))

	var moved []*frame
	key := binary.AppendUvarint(nil, uint64(terminatorBytes))
	for _, f := range from.waiting {
		low, high := f.rule.min, f.rule.max
		if f.rule.kind == literal {
			low, high = int(f.rule.text[f.index]), int(f.rule.text[f.index])
		}
		switch {
		case high < b:
			first = max(first, high+1)
			continue
		case low > b:
			last = min(last, low-1)
			continue
		case f.rule.terminator != "" && terminatorBytes == len(terminator):
			continue
		case f.rule.kind == literal:
			f = m.frame(f.rule, f.index+1, f.parent)
		default:
			f = f.parent
		}
		first = max(first, low)
		last = min(last, high)
		var id uint64
		if f != nil {
			id = f.id
		}
		moved = append(moved, f)
		key = binary.AppendUvarint(key, id)
	}
	if len(moved) == 0 {
		return m.dead, first, last
	}
	next = m.states[string(key)]
	if next == nil {
		next = m.expand(moved)
		next.terminatorBytes = terminatorBytes
		m.states[string(key)] = next
	}
	return next, first, last
}

// frame returns the interned frame for a position. A rule that is at its end is popped at once,
// so a right-recursive rule does not grow the stack.
func (m *automaton) frame(rule *Rule, index int, parent *frame) *frame {
	switch {
	case rule.kind == literal && index == len(rule.text),
		rule.kind == sequence && index == len(rule.items),
		rule.kind == repetition && index == rule.max:
		return parent
	case rule.kind == repetition && rule.max == Unbounded:
		index = min(index, rule.min)
	}
	return m.intern(position{rule: rule, index: index, parent: parent})
}

func (m *automaton) intern(p position) *frame {
	m.work += frameWork + len(p.used)/frameWork
	f := m.frames[p]
	if f != nil {
		return f
	}
	m.serial++
	f = &frame{position: p, id: m.serial}
	f.canonical = f
	m.frames[p] = f
	canonical := p
	if p.rule.kind == repetition {
		canonical.index = min(p.index, p.rule.min)
	}
	if p.parent != nil {
		canonical.parent = p.parent.canonical
	}
	if canonical != p {
		f.canonical = m.intern(canonical)
	}
	return f
}

// expand builds a state from the given stacks. It descends into rules until every parse waits for a byte or is complete.
func (m *automaton) expand(open []*frame) *state {
	m.work += stateWork
	m.serial++
	s := new(state)
	visit := m.serial
	for len(open) > 0 && m.Err() == nil {
		f := pop(&open)
		if f == nil {
			s.complete = true
			continue
		}
		if f.lastVisit == visit {
			continue
		}
		f.lastVisit = visit
		switch r := f.rule; r.kind {
		case literal, byteRange:
			s.waiting = append(s.waiting, f)
		case sequence:
			open = append(open, m.frame(r.items[f.index], 0, m.frame(r, f.index+1, f.parent)))
		case choice:
			for _, item := range slices.Backward(r.items) {
				if m.grammar.productive[item] {
					open = append(open, m.frame(item, 0, f.parent))
				}
			}
		case repetition:
			if f.index >= r.min {
				open = append(open, f.parent)
			}
			if m.grammar.productive[r.items[0]] {
				open = append(open, m.frame(r.items[0], 0, m.frame(r, f.index+1, f.parent)))
			}
		case unordered:
			open = append(open, m.continuations(f)...)
		}
	}
	s.waiting = m.withoutDominated(s.waiting)
	return s
}

// continuations returns the stacks with which a parse in an unordered rule can go on.
func (m *automaton) continuations(f *frame) (stacks []*frame) {
	separator, members := f.rule.items[0], f.rule.items[1].items
	m.work += len(members)
	var unused []int
	for i, member := range members {
		if !f.used.has(i) && m.grammar.productive[member] {
			unused = append(unused, i)
		}
	}
	if f.index == beforeMember {
		for _, i := range unused {
			after := m.intern(position{rule: f.rule, index: afterMember, parent: f.parent, used: f.used.with(i)})
			stacks = append(stacks, m.frame(members[i], 0, after))
		}
		return stacks
	}
	if !slices.ContainsFunc(unused, f.rule.required.has) {
		stacks = append(stacks, f.parent)
	}
	if len(unused) > 0 {
		before := m.intern(position{rule: f.rule, index: beforeMember, parent: f.parent, used: f.used})
		stacks = append(stacks, m.frame(separator, 0, before))
	}
	return stacks
}

// withoutDominated drops each parse that differs from another only in having used up more repetitions, since the other
// parse accepts all that it would. Without this, a pattern such as (\S+\s*){1,30} would be parsed in 30 ways at once.
func (m *automaton) withoutDominated(waiting []*frame) []*frame {
	if !slices.ContainsFunc(waiting, func(f *frame) bool { return f.canonical != f }) {
		return waiting
	}
	byCanonical := map[*frame][]*frame{}
	for _, f := range waiting {
		byCanonical[f.canonical] = append(byCanonical[f.canonical], f)
	}
	m.work += frameWork * len(waiting)
	return slices.DeleteFunc(waiting, func(f *frame) bool {
		return m.Err() == nil && slices.ContainsFunc(byCanonical[f.canonical], func(other *frame) bool { return m.dominates(other, f) })
	})
}

// dominates reports whether stack a has used no more repetitions than b at every level, and fewer at some level.
// The two must have the same canonical frame.
func (m *automaton) dominates(a, b *frame) (fewer bool) {
	for ; a != b; a, b = a.parent, b.parent {
		m.work++
		if a.index > b.index {
			return false
		}
		fewer = fewer || a.index < b.index
	}
	return fewer
}
