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
			seen := marker[:i] + string([]byte{letter})
			for !strings.HasPrefix(marker, seen) {
				seen = seen[1:]
			}
			options = append(options, Seq(Bytes(letter, letter), after[len(seen)]))
		}
		if optional {
			options = append(options, Seq())
		}
		after[i].Define(Alt(options...))
	}
	return after[0]
}

// IfLeading matches the marker followed by the rule then, or any text that does not begin with the marker.
func IfLeading(marker string, then *Rule) *Rule {
	anything := Repeat(Bytes(0, math.MaxUint8), 0, Unbounded)
	for _, letter := range slices.Backward([]byte(marker)) {
		then = Alt(Seq(), Seq(Bytes(letter, letter), then), Seq(bytesExcept(letter), anything))
	}
	return then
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
