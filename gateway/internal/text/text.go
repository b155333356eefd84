// Package text turns token pieces into what a client may see: whole characters,
// and nothing of a stop string. How the bytes are cut into pieces makes no difference.
package text

import (
	"bytes"
	"unicode/utf8"
)

// Stage is the text of one answer.
type Stage struct {
	stops [][]byte
	// partial is the start of a character.
	partial []byte
	// held is text that may turn out to begin a stop string.
	held []byte
}

// NewStage returns a stage that ends before any of the stop strings, which must not be empty.
func NewStage(stops []string) *Stage {
	s := new(Stage)
	for _, stop := range stops {
		s.stops = append(s.stops, []byte(stop))
	}
	return s
}

// Add takes the next piece and returns the text that is now certain; with last, all
// that is left. Bytes that are no character become U+FFFD.
func (s *Stage) Add(piece []byte, last bool) (text string, stopped bool) {
	s.partial = append(s.partial, piece...)
	for len(s.partial) > 0 && (last || utf8.FullRune(s.partial)) {
		r, size := utf8.DecodeRune(s.partial)
		s.partial = s.partial[size:]
		s.held = utf8.AppendRune(s.held, r)
		if length := s.stopAtEnd(); length > 0 {
			return string(s.held[:len(s.held)-length]), true
		}
	}
	certain := 0
	for certain < len(s.held) && (last || !s.beginsStop(s.held[certain:])) {
		certain++
	}
	text, s.held = string(s.held[:certain]), s.held[certain:]
	return text, false
}

func (s *Stage) stopAtEnd() (longest int) {
	for _, stop := range s.stops {
		if bytes.HasSuffix(s.held, stop) {
			longest = max(longest, len(stop))
		}
	}
	return longest
}

func (s *Stage) beginsStop(text []byte) bool {
	for _, stop := range s.stops {
		if bytes.HasPrefix(stop, text) {
			return true
		}
	}
	return false
}
