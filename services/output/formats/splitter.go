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
	// announced is the tool whose Call has been emitted, while the rest of its name is still to come.
	announced *batonv1.Tool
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
		for _, header := range slices.Concat(c.GetHeaders(), []string{""}) {
			s.branches = append(s.branches, branch{header + c.GetTrigger(), s.startCalls})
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

// startCalls follows the trigger. If only one tool may be called, its name is known already.
func (s *Splitter) startCalls() bool {
	c := s.format.GetCalls()
	if len(c.GetTools()) == 1 {
		s.announce(c.GetTools()[0])
	}
	return s.switchTo(s.skipPast(c.GetOpen(), s.inToolName), s.pending)
}

func (s *Splitter) announce(tool *batonv1.Tool) {
	s.announced = tool
	s.parts = append(s.parts, Part{Call, tool.GetName()})
}

// inToolName emits the call as soon as its name is known. The grammar allows only the tools' names, so a part of one can be enough.
func (s *Splitter) inToolName() bool {
	c := s.format.GetCalls()
	afterWord := strings.TrimLeft(s.pending, wordCharacters)
	word := s.pending[:len(s.pending)-len(afterWord)]
	if tool := onlyCandidate(c.GetTools(), word); s.announced == nil && tool != nil {
		s.announce(tool)
	}
	if afterWord == "" {
		return false
	}
	if s.announced == nil {
		s.announce(longestNameIn(c.GetTools(), word))
	}
	called := s.announced
	s.announced = nil
	return s.switchTo(s.skipPast(c.GetMiddle(), s.arguments(called)), strings.TrimPrefix(s.pending, called.GetName()))
}

// onlyCandidate returns the tool that the shortest possible start of a word singles out, or nil.
func onlyCandidate(tools []*batonv1.Tool, word string) *batonv1.Tool {
	candidates := slices.Clone(tools)
	for length := 1; length <= len(word) && len(candidates) > 0; length++ {
		start := word[:length]
		candidates = slices.DeleteFunc(candidates, func(tool *batonv1.Tool) bool {
			return !strings.HasPrefix(tool.GetName(), start) && !strings.HasPrefix(start, tool.GetName())
		})
		if len(candidates) == 1 {
			return candidates[0]
		}
	}
	return nil
}

// longestNameIn returns the tool with the longest name that a word begins with, since the word can go on past the name,
// as in "get_weather:0". If there is none, it returns a tool with the word as its name.
func longestNameIn(tools []*batonv1.Tool, word string) *batonv1.Tool {
	var longest *batonv1.Tool
	for _, tool := range tools {
		if strings.HasPrefix(word, tool.GetName()) && len(tool.GetName()) > len(longest.GetName()) {
			longest = tool
		}
	}
	return cmp.Or(longest, &batonv1.Tool{Name: word})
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
