package formats

import (
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Kind says what a Part is.
type Kind int

// The kinds of Part, in the order in which they come.
const (
	Reasoning Kind = iota
	Content
	// Call begins a call, and is the tool's name.
	Call
	// Arguments continues the latest call.
	Arguments
)

// Part is a piece of an answer, without its markers.
type Part struct {
	Kind Kind
	Text string
}

const blanks = " \t\r\n"

// Splitter takes one answer apart as it comes. Where the text is cut makes no difference.
// White space beside a marker belongs to the marker.
type Splitter struct {
	form *batonv1.AnswerForm
	// read takes what it can from held, and reports whether it has passed on to another.
	read  func() bool
	held  string
	last  bool
	parts []Part
	// afterMarker is set until something other than white space has come.
	afterMarker bool
	// Of the arguments' JSON.
	depth            int
	inString, escape bool
}

// NewSplitter returns a splitter at the start of an answer. With no form, all is Content.
func NewSplitter(form *batonv1.AnswerForm) *Splitter {
	s := &Splitter{form: form}
	switch r := form.GetReasoning(); {
	case r == nil:
		s.read = s.start
	case r.GetBegun():
		s.read, s.afterMarker = s.reasoning, true
	default:
		s.read = s.beforeReasoning
	}
	return s
}

// Add takes more text, in whole characters, and returns the parts that are now certain;
// with last, all that are left.
func (s *Splitter) Add(text string, last bool) []Part {
	s.held, s.last, s.parts = s.held+text, last, nil
	for passedOn := true; passedOn; {
		if s.afterMarker {
			s.held = strings.TrimLeft(s.held, blanks)
			s.afterMarker = s.held == ""
		}
		passedOn = s.held != "" && s.read()
	}
	return s.parts
}

// Held returns how many bytes are not yet certain.
func (s *Splitter) Held() int { return len(s.held) }

func (s *Splitter) emit(kind Kind, text string) {
	if text != "" {
		s.parts = append(s.parts, Part{kind, text})
	}
}

// ifLeading passes on to then if text, the end of held, begins with marker, and to otherwise if it cannot.
func (s *Splitter) ifLeading(text, marker string, then, otherwise func() bool) bool {
	rest, found := strings.CutPrefix(text, marker)
	switch {
	case found:
		s.held, s.read = rest, then
	case !s.last && strings.HasPrefix(marker, text):
		return false
	default:
		s.read = otherwise
	}
	return true
}

// until emits the text before marker, and then passes on.
func (s *Splitter) until(marker string, kind Kind, then func() bool) bool {
	if before, after, found := strings.Cut(s.held, marker); found {
		s.emit(kind, strings.TrimRight(before, blanks))
		s.held, s.read = after, then
		return true
	}
	certain := s.held
	if !s.last {
		end := max(0, len(s.held)-len(marker))
		for !strings.HasPrefix(marker, s.held[end:]) {
			end++
		}
		certain = strings.TrimRight(s.held[:end], blanks)
	}
	s.emit(kind, certain)
	s.held = s.held[len(certain):]
	return false
}

// skip returns a reader that drops everything up to and with marker.
func (s *Splitter) skip(marker string, then func() bool) func() bool {
	return func() bool {
		_, after, found := strings.Cut(s.held, marker)
		if found {
			s.held, s.read = after, then
		} else {
			s.held = s.held[max(0, len(s.held)-len(marker)):]
		}
		return found
	}
}

// trimmed returns a reader that drops white space first.
func (s *Splitter) trimmed(then func() bool) func() bool {
	return func() bool {
		s.afterMarker, s.read = true, then
		return true
	}
}

func (s *Splitter) beforeReasoning() bool {
	return s.ifLeading(strings.TrimLeft(s.held, blanks), s.form.GetReasoning().GetOpen(), s.trimmed(s.reasoning), s.start)
}

func (s *Splitter) reasoning() bool {
	return s.until(s.form.GetReasoning().GetClose(), Reasoning, s.trimmed(s.start))
}

func (s *Splitter) start() bool {
	c := s.form.GetCalls()
	calls := s.skip(c.GetOpen(), s.name)
	switch {
	case c == nil:
		s.read = s.content
	case c.GetRequired():
		s.read = s.skip(c.GetTrigger(), calls)
	case c.GetAfterText():
		s.read = func() bool { return s.until(c.GetTrigger(), Content, calls) }
	default:
		return s.ifLeading(s.held, c.GetTrigger(), calls, s.content)
	}
	return true
}

func (s *Splitter) content() bool {
	s.emit(Content, s.held)
	s.held = ""
	return false
}

func (s *Splitter) name() bool {
	name, after, found := strings.Cut(s.held, s.form.GetCalls().GetMiddle())
	if found {
		s.parts = append(s.parts, Part{Call, name})
		s.held, s.read = after, s.arguments
	}
	return found
}

func (s *Splitter) arguments() bool {
	length, ended := len(s.held), false
	for i, r := range s.held {
		switch {
		case s.escape:
			s.escape = false
		case s.inString:
			s.inString, s.escape = r != '"', r == '\\'
		case r == '"':
			s.inString = true
		case r == '{':
			s.depth++
		case r == '}':
			s.depth = max(0, s.depth-1)
			ended = s.depth == 0
		}
		if ended {
			length = i + 1
			break
		}
	}
	s.emit(Arguments, s.held[:length])
	s.held = s.held[length:]
	if ended {
		s.read = s.rest
		if between := s.form.GetCalls().GetBetween(); between != "" {
			s.read = s.skip(between, s.name)
		}
	}
	return ended
}

func (s *Splitter) rest() bool {
	s.held = ""
	return false
}
