package grammar

import (
	"math"
	"slices"
	"strings"
)

// Until is any text up to the first marker, the marker, and then.
// If optional, it is also any text without the marker.
func Until(marker string, then *Rule, optional bool) *Rule {
	// after[i] follows a text that ends in i bytes of the marker.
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

// IfLeading is the marker and then, or any text that does not begin with the marker.
func IfLeading(marker string, then *Rule) *Rule {
	anything := Repeat(Bytes(0, math.MaxUint8), 0, Unbounded)
	for _, letter := range slices.Backward([]byte(marker)) {
		then = Alt(Seq(), Seq(Bytes(letter, letter), then), Seq(bytesExcept(letter), anything))
	}
	return then
}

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
