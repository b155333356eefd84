// Package text turns a choice's token pieces into what a client may see: whole characters, sorted into reasoning, content and
// tool calls, with nothing of a stop string. The result does not depend on how the bytes are cut into pieces.
package text

import (
	"slices"
	"strings"
	"unicode/utf8"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// Detokenizer builds the text of one choice incrementally, and holds back whatever is not yet certain.
type Detokenizer struct {
	splitter *formats.Splitter
	stops    []string
	// partial has the first bytes of a character that is not complete yet.
	partial []byte
	// held is content that may turn out to be the start of a stop string. After a stop, it is the text from that string on.
	held string
	// unsorted counts the tokens that may yet turn out to open reasoning. reasoningTokens counts those that belong to it.
	unsorted, reasoningTokens int
}

// NewDetokenizer returns a detokenizer whose content ends before any of the stop strings, none of which may be empty.
// Stop strings do not apply to reasoning or to tool calls.
func NewDetokenizer(form *batonv1.AnswerForm, stops []string) *Detokenizer {
	return &Detokenizer{splitter: formats.NewSplitter(form), stops: stops}
}

// Piece is a token's bytes.
type Piece struct {
	Bytes []byte
	// NotAToken is set for text that an external engine sends without a token.
	NotAToken bool
	// Last is set for the choice's last token.
	Last bool
	// IgnoreStops keeps a stop string that ends in this piece from counting, as min_tokens asks.
	IgnoreStops bool
}

// Add returns the parts that have become certain, which with the last piece are all that are left. stopped reports that a stop string
// has ended the text. Bytes that are not valid UTF-8 become U+FFFD.
func (d *Detokenizer) Add(piece Piece) (parts []formats.Part, stopped bool) {
	release := func(length int) {
		if length > 0 {
			parts = append(parts, formats.Part{Kind: formats.Content, Text: d.held[:length]})
			d.held = d.held[length:]
		}
	}
	for _, part := range d.split(piece) {
		if part.Kind != formats.Content {
			release(len(d.held))
			parts = append(parts, part)
			continue
		}
		searched := len(d.held)
		d.held += part.Text
		if start, found := d.firstStop(searched); found && !piece.IgnoreStops {
			release(start)
			return parts, true
		}
	}
	certain := 0
	for certain < len(d.held) && (piece.Last || !d.beginsStop(d.held[certain:])) {
		certain++
	}
	release(certain)
	return parts, false
}

// split passes a piece to the splitter, and counts the tokens of reasoning.
func (d *Detokenizer) split(piece Piece) []formats.Part {
	wasReasoning := d.splitter.InReasoning()
	parts := d.splitter.Add(d.characters(piece), piece.Last)
	if !piece.NotAToken {
		d.unsorted++
	}
	switch {
	case wasReasoning || d.splitter.InReasoning():
		d.reasoningTokens += d.unsorted
		d.unsorted = 0
	case len(parts) > 0:
		d.unsorted = 0
	}
	return parts
}

// NewReasoningTokens returns how many tokens have turned out to be reasoning, or its markers, since the last call.
func (d *Detokenizer) NewReasoningTokens() int {
	count := d.reasoningTokens
	d.reasoningTokens = 0
	return count
}

// characters returns the characters that the piece completes.
func (d *Detokenizer) characters(piece Piece) string {
	if len(d.partial) == 0 && utf8.Valid(piece.Bytes) {
		return string(piece.Bytes)
	}
	var whole []byte
	d.partial = append(d.partial, piece.Bytes...)
	for len(d.partial) > 0 && (piece.Last || utf8.FullRune(d.partial)) {
		r, size := utf8.DecodeRune(d.partial)
		whole = utf8.AppendRune(whole, r)
		d.partial = d.partial[size:]
	}
	return string(whole)
}

// Stop returns the stop string that has ended the text. Of several that begin at one place, it is the shortest, which was complete first.
func (d *Detokenizer) Stop() (found string) {
	for _, stop := range d.stops {
		if strings.HasPrefix(d.held, stop) && (found == "" || len(stop) < len(found)) {
			found = stop
		}
	}
	return found
}

// Withheld returns how many of the latest bytes have not been released.
func (d *Detokenizer) Withheld() int { return len(d.held) + d.splitter.Held() + len(d.partial) }

// firstStop returns where the stop string starts that is complete first. It skips those that end within the bytes already searched.
func (d *Detokenizer) firstStop(searched int) (start int, found bool) {
	for end := searched + 1; end <= len(d.held); end++ {
		start = end
		for _, stop := range d.stops {
			if strings.HasSuffix(d.held[:end], stop) {
				start = min(start, end-len(stop))
			}
		}
		if start < end {
			return start, true
		}
	}
	return 0, false
}

func (d *Detokenizer) beginsStop(text string) bool {
	return slices.ContainsFunc(d.stops, func(stop string) bool { return strings.HasPrefix(stop, text) })
}
