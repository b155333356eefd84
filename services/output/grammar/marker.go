package grammar

import (
	"math"
	"slices"
	"strings"
)

// Until matches any text up to the first occurrence of marker, then the marker, and then the rule then.
// If optional is set, it also matches any text that does not contain the marker.
func Until(marker string, then *Rule, optional bool) *Rule {
	// The rules form a string-search automaton: after[i] matches the rest of a text that so far ends in the marker's first i bytes.
	after := make([]*Rule, len(marker), len(marker)+1)
	for i := range after {
		after[i] = new(Rule)
	}
	after = append(after, then)
	letters := slices.Compact(slices.Sorted(slices.Values([]byte(marker))))
	for i := range len(marker) {
		options := []*Rule{Seq(bytesExcept(letters...), after[0])}
		for _, letter := range letters {
			options = append(options, Seq(Bytes(letter, letter), after[matchedAfter(marker, i, letter)]))
		}
		if optional {
			options = append(options, Seq())
		}
		after[i].Define(Alt(options...))
	}
	return after[0]
}

// matchedAfter returns how many of the marker's first bytes a text ends in, if it ended in matched of them before its last byte.
func matchedAfter(marker string, matched int, last byte) int {
	end := marker[:matched] + string([]byte{last})
	for !strings.HasPrefix(marker, end) {
		end = end[1:]
	}
	return len(end)
}

// IfLeading matches the marker followed by the rule then, or any text that does not begin with the marker.
// White space before the marker does not count.
func IfLeading(marker string, then *Rule) *Rule {
	anything := Repeat(Bytes(0, math.MaxUint8), 0, Unbounded)
	for _, letter := range slices.Backward([]byte(marker[1:])) {
		then = Alt(Seq(), Seq(Bytes(letter, letter), then), Seq(bytesExcept(letter), anything))
	}
	const whitespace = "\t\n\r "
	otherStart := bytesExcept(slices.Sorted(slices.Values([]byte(whitespace + marker[:1])))...)
	skipped := Repeat(Texts(strings.Split(whitespace, "")...), 0, Unbounded)
	return Seq(skipped, Alt(Seq(), Seq(Text(marker[:1]), then), Seq(otherStart, anything)))
}

// NotCompleting matches the same characters as a rule that is made of Runes, except where one would be the end of the terminator.
// A string that has no escapes is made of such characters, whatever else constrains it. A grammar can have only one terminator.
func NotCompleting(terminator string, characters *Rule) *Rule {
	guarded := *characters
	if guarded.kind == byteRange {
		guarded.terminator = terminator
	}
	guarded.items = make([]*Rule, len(characters.items))
	for i, item := range characters.items {
		guarded.items[i] = NotCompleting(terminator, item)
	}
	return &guarded
}

// bytesExcept matches any one byte but the given ones, which must be sorted.
func bytesExcept(sorted ...byte) *Rule {
	var ranges []*Rule
	first := 0
	for _, b := range sorted {
		if first < int(b) {
			ranges = append(ranges, Bytes(byte(first), b-1))
		}
		first = int(b) + 1
	}
	if first <= math.MaxUint8 {
		ranges = append(ranges, Bytes(byte(first), math.MaxUint8))
	}
	return Alt(ranges...)
}
