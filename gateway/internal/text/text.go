// Package text turns token pieces into what a client may see: whole characters, sorted into
// reasoning, text and tool calls, with nothing of a stop string. How the bytes are cut into
// pieces makes no difference.
package text

import (
	"slices"
	"strings"
	"unicode/utf8"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// Stage is the text of one answer.
type Stage struct {
	splitter *formats.Splitter
	stops    []string
	// partial is the start of a character.
	partial []byte
	// held is text that may turn out to begin a stop string; after a stop, all from that string on.
	held string
}

// NewStage returns a stage whose text ends before any of the stop strings, which must not be empty.
// They do not apply to reasoning or to calls.
func NewStage(form *batonv1.AnswerForm, stops []string) *Stage {
	return &Stage{splitter: formats.NewSplitter(form), stops: stops}
}

// Piece is a token's bytes.
type Piece struct {
	Bytes []byte
	Last  bool
	// TooEarly keeps a stop string that ends in this piece from counting.
	TooEarly bool
}

// Add returns the parts that are now certain; with the last piece, all that are left.
// Bytes that are no character become U+FFFD.
func (s *Stage) Add(piece Piece) (parts []formats.Part, stopped bool) {
	release := func(length int) {
		if length > 0 {
			parts, s.held = append(parts, formats.Part{Kind: formats.Content, Text: s.held[:length]}), s.held[length:]
		}
	}
	for _, part := range s.splitter.Add(s.characters(piece), piece.Last) {
		if part.Kind != formats.Content {
			release(len(s.held))
			parts = append(parts, part)
			continue
		}
		searched := len(s.held)
		s.held += part.Text
		if start, found := s.firstStop(searched); found && !piece.TooEarly {
			release(start)
			return parts, true
		}
	}
	certain := 0
	for certain < len(s.held) && (piece.Last || !s.beginsStop(s.held[certain:])) {
		certain++
	}
	release(certain)
	return parts, false
}

// characters returns those that the piece completes.
func (s *Stage) characters(piece Piece) string {
	if len(s.partial) == 0 && utf8.Valid(piece.Bytes) {
		return string(piece.Bytes)
	}
	var whole []byte
	s.partial = append(s.partial, piece.Bytes...)
	for len(s.partial) > 0 && (piece.Last || utf8.FullRune(s.partial)) {
		r, size := utf8.DecodeRune(s.partial)
		s.partial, whole = s.partial[size:], utf8.AppendRune(whole, r)
	}
	return string(whole)
}

// Withheld returns how many of the latest bytes have not been released.
func (s *Stage) Withheld() int { return len(s.held) + s.splitter.Held() + len(s.partial) }

// firstStop finds the stop string that is complete first, past the bytes already searched.
func (s *Stage) firstStop(searched int) (start int, found bool) {
	for end := searched + 1; end <= len(s.held); end++ {
		start = end
		for _, stop := range s.stops {
			if strings.HasSuffix(s.held[:end], stop) {
				start = min(start, end-len(stop))
			}
		}
		if start < end {
			return start, true
		}
	}
	return 0, false
}

func (s *Stage) beginsStop(text string) bool {
	return slices.ContainsFunc(s.stops, func(stop string) bool { return strings.HasPrefix(stop, text) })
}
