package workload

import (
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"
)

// These are the names that traces give their columns and fields, as normalizeName returns them.
var (
	timeNames   = withUnits("timestamp", "time", "arrival", "arrivaltime", "arrivedat")
	inputNames  = []string{"contexttokens", "requesttokens", "inputlength", "inputtokens", "prompttokens"}
	outputNames = []string{"generatedtokens", "responsetokens", "outputlength", "outputtokens", "completiontokens"}
)

const day = 24 * time.Hour

// timeUnits are the units that a timestamp's name may end in, and the values of --trace-time-unit.
var timeUnits = map[string]time.Duration{
	"s": time.Second, "sec": time.Second, "seconds": time.Second, "ms": time.Millisecond, "us": time.Microsecond, "ns": time.Nanosecond,
	"min": time.Minute, "minutes": time.Minute, "h": time.Hour, "hours": time.Hour, "d": day, "day": day, "days": day,
}

// Qwen-Bailian's traces have Mooncake's fields, but count seconds and blocks of 16 tokens. This field of their own tells them apart.
const bailianField = "chatid"

// normalizeName keeps only a name's letters, in lower case, so that "Context Tokens" and "context_tokens" are the same name.
func normalizeName(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, name)
}

// withUnits returns the names, followed by each name with each unit of time appended.
func withUnits(names ...string) []string {
	all := slices.Clone(names)
	for _, name := range names {
		for _, unit := range slices.Sorted(maps.Keys(timeUnits)) {
			all = append(all, name+unit)
		}
	}
	return all
}

// unitOf returns the unit that a timestamp's name ends in, as in "timestamp_ms" or "timestampMs", or else 0.
func unitOf(name string) time.Duration {
	if strings.HasSuffix(name, "Ms") {
		return time.Millisecond
	}
	words := strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return !unicode.IsLetter(r) })
	return timeUnits[words[len(words)-1]]
}
