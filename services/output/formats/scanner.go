package formats

import (
	"strings"

	"github.com/baton/baton/services/output/jsontree"
)

const whitespace = " \t\r\n"

// scanner runs a state machine over streamed text. The Splitter and the readers of arguments are states of one scanner.
type scanner struct {
	state state
	// pending is text that is not emitted yet, because it may turn out to belong to a marker.
	pending string
	// last is set once no more text will come.
	last bool
	// parts collects the result of the current call of scan.
	parts []Part
}

// A state consumes what it can of the pending text, which may be empty. It returns true if the scanner's state
// should run again, and false if it needs more text.
type state func() (again bool)

// branch is the state that follows a marker. The marker may have an AnyWord.
type branch struct {
	marker string
	then   state
}

func (s *scanner) scan(text string, last bool) []Part {
	s.pending += text
	s.last = last
	s.parts = nil
	for again := true; again; {
		again = s.state()
	}
	return s.parts
}

func (s *scanner) emit(kind Kind, text string) {
	previous := len(s.parts) - 1
	switch {
	case text == "":
	case previous >= 0 && s.parts[previous].Kind == kind:
		s.parts[previous].Text += text
	default:
		s.parts = append(s.parts, Part{kind, text})
	}
}

// switchTo moves to the next state, with rest as the pending text. It returns true, for a state to return in turn.
func (s *scanner) switchTo(next state, rest string) bool {
	s.state = next
	s.pending = rest
	return true
}

// branchAt finds the first of the branches with whose marker a text begins, and returns the text after that marker.
// The verdict is tooEarly while an earlier branch could still match.
func (s *scanner) branchAt(text string, branches []branch) (then state, rest string, v verdict) {
	for _, b := range branches {
		// Most positions fail on their first byte.
		if text != "" && b.marker != "" && text[0] != b.marker[0] {
			continue
		}
		rest, v := matchStart(text, b.marker)
		if v == match || v == tooEarly && !s.last {
			return b.then, rest, v
		}
	}
	return nil, "", mismatch
}

// choose takes the branch with which the pending text begins. If there is none, it switches to otherwise.
func (s *scanner) choose(otherwise state, branches ...branch) bool {
	then, rest, v := s.branchAt(s.pending, branches)
	switch v {
	case match:
		return s.switchTo(then, rest)
	case mismatch:
		return s.switchTo(otherwise, s.pending)
	default:
		return false
	}
}

// chooseAfterSpace returns a state that is like choose, but drops white space that does not begin a branch, and all other text.
// XGrammar lets a model put white space between the parts of its arguments.
func (s *scanner) chooseAfterSpace(branches ...branch) (self state) {
	dropSpace := func() bool {
		if s.pending == "" || !strings.Contains(whitespace, s.pending[:1]) {
			return s.switchTo(s.discard, s.pending)
		}
		return s.switchTo(self, s.pending[1:])
	}
	return func() bool { return s.choose(dropSpace, branches...) }
}

// search returns the pending text that is certain to come before the first marker of any branch.
// If that marker is complete, it also returns the branch's state and the text after the marker.
// The search begins at the byte offset start.
func (s *scanner) search(start int, branches ...branch) (before string, then state, rest string) {
	for offset := range s.pending[start:] {
		i := start + offset
		then, rest, v := s.branchAt(s.pending[i:], branches)
		switch v {
		case match:
			return s.pending[:i], then, rest
		case tooEarly:
			return s.pending[:i], nil, ""
		}
	}
	return s.pending, nil, ""
}

// emitUntil emits the text before the first marker, without the white space next to it, and then takes that marker's branch.
func (s *scanner) emitUntil(kind Kind, branches ...branch) bool {
	// Any amount of white space can be held back, and none of these markers begins with it.
	held := len(s.pending) - len(strings.TrimLeft(s.pending, whitespace))
	before, then, rest := s.search(held, branches...)
	if then != nil || !s.last {
		before = strings.TrimRight(before, whitespace)
	}
	s.emit(kind, before)
	if then != nil {
		return s.switchTo(then, rest)
	}
	s.pending = s.pending[len(before):]
	return false
}

// skipPast returns a state that drops everything up to the end of a pattern, and then switches to then.
func (s *scanner) skipPast(pattern string, then state) state {
	end := lastLiteral(pattern)
	return func() bool {
		if _, after, found := strings.Cut(s.pending, end); found {
			return s.switchTo(then, after)
		}
		s.pending = s.pending[max(0, len(s.pending)-len(end)):]
		return false
	}
}

// skipWhitespace returns a state that drops white space, and switches to then at the first other character.
func (s *scanner) skipWhitespace(then state) state {
	return func() bool {
		s.pending = strings.TrimLeft(s.pending, whitespace)
		return s.pending != "" && s.switchTo(then, s.pending)
	}
}

// discard is the state that drops all remaining text.
func (s *scanner) discard() bool {
	s.pending = ""
	return false
}

// emitting returns a state that emits a piece of the arguments, and then switches to then.
func (s *scanner) emitting(arguments string, then state) state {
	return func() bool {
		s.emit(Arguments, arguments)
		return s.switchTo(then, s.pending)
	}
}

// rawString returns a state that emits the text up to a terminator as a JSON string. It drops the terminator.
func (s *scanner) rawString(terminator string, then state) state {
	return s.emitting(`"`, func() bool {
		before, next, rest := s.search(0, branch{terminator, s.emitting(`"`, then)})
		quoted := jsontree.Quote(before)
		s.emit(Arguments, quoted[1:len(quoted)-1])
		if next != nil {
			return s.switchTo(next, rest)
		}
		s.pending = s.pending[len(before):]
		return false
	})
}
