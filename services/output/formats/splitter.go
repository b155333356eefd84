package formats

import (
	"cmp"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/schema"
)

// Kind says what a Part is.
type Kind int

// The kinds of Part, in the order in which they appear in the output.
const (
	Reasoning Kind = iota
	Content
	// Call begins a tool call. Its text is the tool's name.
	Call
	// Arguments is a piece of the latest call's arguments. They are JSON, however the model writes them.
	Arguments
)

// Part is a piece of generated text, without the format's markers.
type Part struct {
	Kind Kind
	Text string
}

// Splitter parses the streamed text of one choice into reasoning, content and tool calls. The result does not depend
// on how the text is cut into chunks. White space next to a marker is dropped with the marker.
type Splitter struct {
	scanner
	format *batonv1.AnswerForm
	// branches are those of the markers that count in the current state, longest first.
	branches  []branch
	reasoning bool
}

// NewSplitter returns a Splitter at the start of a choice. With a nil format, all text is Content.
func NewSplitter(format *batonv1.AnswerForm) *Splitter {
	s := &Splitter{format: format}
	if format.GetReasoning().GetBegun() {
		s.reasoning = true
		s.state = s.skipWhitespace(s.inReasoning)
		return s
	}
	s.watch(s.beforeContent, true, true)
	s.state = s.beforeContent
	return s
}

// Add takes the next chunk of text, which must consist of whole characters, and returns the parts whose kind
// has become certain. With last set, it returns everything that is left.
func (s *Splitter) Add(text string, last bool) []Part { return s.scan(text, last) }

// Held returns how many bytes of text the Splitter is holding back.
func (s *Splitter) Held() int { return len(s.pending) }

// InReasoning reports whether the text so far ends inside reasoning.
func (s *Splitter) InReasoning() bool { return s.reasoning }

// watch sets the markers that count from here on. afterMarker is the state that follows one of the format's Markers.
func (s *Splitter) watch(afterMarker state, reasoning, calls bool) {
	s.branches = nil
	for _, marker := range s.format.GetMarkers() {
		s.branches = append(s.branches, branch{marker, s.skipWhitespace(afterMarker)})
	}
	// A format with markers is a series of messages, of which any can be reasoning.
	if r := s.format.GetReasoning(); r != nil && (reasoning || len(s.format.GetMarkers()) > 0) {
		s.branches = append(s.branches, branch{r.GetOpen(), s.startReasoning})
	}
	if c := s.format.GetCalls(); c != nil && calls {
		start := s.skipPast(c.GetOpen(), s.inToolName)
		for _, header := range slices.Concat(c.GetHeaders(), []string{""}) {
			s.branches = append(s.branches, branch{header + c.GetTrigger(), start})
		}
	}
	slices.SortStableFunc(s.branches, func(a, b branch) int { return cmp.Compare(len(b.marker), len(a.marker)) })
}

// The states follow, in the order in which a choice passes through them.

// beforeContent lasts as long as the text has had only markers and white space.
func (s *Splitter) beforeContent() bool {
	then, rest, v := s.branchAt(strings.TrimLeft(s.pending, whitespace), s.branches)
	switch v {
	case match:
		return s.switchTo(then, rest)
	case tooEarly:
		return false
	default:
		c := s.format.GetCalls()
		s.watch(s.inContent, false, c.GetAfterText() || c.GetRequired())
		if s.format.GetJsonContent() {
			s.branches = nil
		}
		return s.switchTo(s.inContent, s.pending)
	}
}

func (s *Splitter) startReasoning() bool {
	s.reasoning = true
	return s.switchTo(s.skipWhitespace(s.inReasoning), s.pending)
}

func (s *Splitter) inReasoning() bool {
	return s.emitUntil(Reasoning, branch{s.format.GetReasoning().GetClose(), s.endReasoning})
}

func (s *Splitter) endReasoning() bool {
	s.reasoning = false
	s.watch(s.beforeContent, false, true)
	return s.switchTo(s.skipWhitespace(s.beforeContent), s.pending)
}

func (s *Splitter) inContent() bool {
	if len(s.branches) > 0 {
		return s.emitUntil(Content, s.branches...)
	}
	s.emit(Content, s.pending)
	s.pending = ""
	return false
}

// inToolName emits the call as soon as its name has ended.
func (s *Splitter) inToolName() bool {
	c := s.format.GetCalls()
	afterWord := strings.TrimLeft(s.pending, wordCharacters)
	if afterWord == "" {
		return false
	}
	// The word can go on past the name, as in "get_weather:0", so the longest name with which it begins counts.
	word := s.pending[:len(s.pending)-len(afterWord)]
	var called *batonv1.Tool
	for _, tool := range c.GetTools() {
		if strings.HasPrefix(word, tool.GetName()) && len(tool.GetName()) > len(called.GetName()) {
			called = tool
		}
	}
	name := cmp.Or(called.GetName(), word)
	s.parts = append(s.parts, Part{Call, name})
	return s.switchTo(s.skipPast(c.GetMiddle(), s.arguments(called)), s.pending[len(name):])
}

// arguments returns the state that reads a tool's arguments, and goes on to the next call.
func (s *Splitter) arguments(tool *batonv1.Tool) state {
	c := s.format.GetCalls()
	if c.GetTags() == nil {
		afterwards := s.discard
		if c.GetBetween() != "" {
			afterwards = s.skipPast(c.GetBetween(), s.inToolName)
		}
		return readLiteral(&s.scanner, c.GetStringQuote(), afterwards)
	}
	endings := []branch{{c.GetClose(), s.discard}}
	if c.GetBetween() != "" {
		endings = slices.Insert(endings, 0, branch{c.GetBetween(), s.inToolName})
	}
	return tagReader{&s.scanner, c.GetTags()}.arguments(schema.TypesOf(tool.GetParameters()), endings)
}
