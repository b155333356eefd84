package formats

import (
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Kind says what a Part is.
type Kind int

// The kinds of Part, in the order in which they appear in the output.
const (
	Reasoning Kind = iota
	Content
	// Call begins a tool call. Its text is the tool's name.
	Call
	// Arguments is a piece of the JSON arguments of the latest call.
	Arguments
)

// Part is a piece of generated text, without the format's markers.
type Part struct {
	Kind Kind
	Text string
}

const whitespace = " \t\r\n"

// Splitter parses the streamed text of one choice into reasoning, content and tool calls. The result does not depend
// on how the text is cut into chunks. White space next to a marker is dropped with the marker.
type Splitter struct {
	format *batonv1.AnswerForm
	state  state
	// pending is text that is not emitted yet, because it may turn out to belong to a marker.
	pending string
	// last is set once no more text will come.
	last bool
	// parts collects the result of the current call of Add.
	parts []Part
	// afterMarker is set from a marker until the first character that is not white space.
	afterMarker bool

	// These track the JSON of a call's arguments, to find where it ends.
	depth            int
	inString, escape bool
}

// A state consumes what it can of the pending text. It returns true if it has switched to another state,
// which should run next, and false if it needs more text.
type state func() (switched bool)

// NewSplitter returns a Splitter at the start of a choice. With a nil format, all text is Content.
func NewSplitter(format *batonv1.AnswerForm) *Splitter {
	s := &Splitter{format: format}
	switch r := format.GetReasoning(); {
	case r == nil:
		s.state = s.beforeBody
	case r.GetBegun():
		s.state = s.inReasoning
		s.afterMarker = true
	default:
		s.state = s.beforeReasoning
	}
	return s
}

// Add takes the next chunk of text, which must consist of whole characters, and returns the parts whose kind
// has become certain. With last set, it returns everything that is left.
func (s *Splitter) Add(text string, last bool) []Part {
	s.pending += text
	s.last = last
	s.parts = nil
	for switched := true; switched; {
		if s.afterMarker {
			s.pending = strings.TrimLeft(s.pending, whitespace)
			s.afterMarker = s.pending == ""
		}
		switched = s.pending != "" && s.state()
	}
	return s.parts
}

// Held returns how many bytes of text the Splitter is holding back.
func (s *Splitter) Held() int { return len(s.pending) }

func (s *Splitter) emit(kind Kind, text string) {
	if text != "" {
		s.parts = append(s.parts, Part{kind, text})
	}
}

// switchTo moves to the next state, with rest as the pending text. It returns true, for a state to return in turn.
func (s *Splitter) switchTo(next state, rest string) bool {
	s.state = next
	s.pending = rest
	return true
}

// ifLeading switches to then if text, a suffix of the pending text, begins with marker. It switches to otherwise
// if text cannot begin with marker, and waits if it is too early to tell.
func (s *Splitter) ifLeading(text, marker string, then, otherwise state) bool {
	rest, found := strings.CutPrefix(text, marker)
	switch {
	case found:
		return s.switchTo(then, rest)
	case !s.last && strings.HasPrefix(marker, text):
		return false
	default:
		return s.switchTo(otherwise, s.pending)
	}
}

// emitUntil emits the text before marker, and switches to then once the marker has come.
func (s *Splitter) emitUntil(marker string, kind Kind, then state) bool {
	if before, after, found := strings.Cut(s.pending, marker); found {
		s.emit(kind, strings.TrimRight(before, whitespace))
		return s.switchTo(then, after)
	}
	certain := s.pending
	if !s.last {
		// Hold back the longest suffix that could be the start of the marker, and the white space before it.
		end := max(0, len(s.pending)-len(marker))
		for !strings.HasPrefix(marker, s.pending[end:]) {
			end++
		}
		certain = strings.TrimRight(s.pending[:end], whitespace)
	}
	s.emit(kind, certain)
	s.pending = s.pending[len(certain):]
	return false
}

// skipPast returns a state that drops everything up to and including marker, and then switches to then.
func (s *Splitter) skipPast(marker string, then state) state {
	return func() bool {
		if _, after, found := strings.Cut(s.pending, marker); found {
			return s.switchTo(then, after)
		}
		s.pending = s.pending[max(0, len(s.pending)-len(marker)):]
		return false
	}
}

// skipWhitespace returns a state that switches to then, and has Add drop leading white space first.
func (s *Splitter) skipWhitespace(then state) state {
	return func() bool {
		s.afterMarker = true
		return s.switchTo(then, s.pending)
	}
}

// The states follow, in the order in which a choice passes through them.

func (s *Splitter) beforeReasoning() bool {
	text := strings.TrimLeft(s.pending, whitespace)
	return s.ifLeading(text, s.format.GetReasoning().GetOpen(), s.skipWhitespace(s.inReasoning), s.beforeBody)
}

func (s *Splitter) inReasoning() bool {
	return s.emitUntil(s.format.GetReasoning().GetClose(), Reasoning, s.skipWhitespace(s.beforeBody))
}

// beforeBody decides how to read what follows the reasoning: as content, as tool calls, or as content and then calls.
func (s *Splitter) beforeBody() bool {
	c := s.format.GetCalls()
	calls := s.skipPast(c.GetOpen(), s.inToolName)
	switch {
	case c == nil:
		s.state = s.inContent
	case c.GetRequired():
		s.state = s.skipPast(c.GetTrigger(), calls)
	case c.GetAfterText():
		s.state = func() bool { return s.emitUntil(c.GetTrigger(), Content, calls) }
	default:
		return s.ifLeading(s.pending, c.GetTrigger(), calls, s.inContent)
	}
	return true
}

func (s *Splitter) inContent() bool {
	s.emit(Content, s.pending)
	s.pending = ""
	return false
}

func (s *Splitter) inToolName() bool {
	name, after, found := strings.Cut(s.pending, s.format.GetCalls().GetMiddle())
	if !found {
		return false
	}
	s.parts = append(s.parts, Part{Call, name})
	return s.switchTo(s.inArguments, after)
}

// inArguments emits text up to the brace that closes the arguments' JSON object.
func (s *Splitter) inArguments() bool {
	length := len(s.pending)
	ended := false
	for i, r := range s.pending {
		switch {
		case s.escape:
			s.escape = false
		case s.inString:
			s.inString = r != '"'
			s.escape = r == '\\'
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
	s.emit(Arguments, s.pending[:length])
	s.pending = s.pending[length:]
	if ended {
		s.state = s.afterCalls
		if between := s.format.GetCalls().GetBetween(); between != "" {
			s.state = s.skipPast(between, s.inToolName)
		}
	}
	return ended
}

// afterCalls drops the closing marker and anything after it.
func (s *Splitter) afterCalls() bool {
	s.pending = ""
	return false
}
