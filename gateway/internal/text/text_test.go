package text

import (
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/baton/baton/services/fixtures"
)

// visible is the rule put plainly: the text up to the stop string that is complete first.
func visible(raw string, stops []string) (text string, stopped bool) {
	text = string([]rune(raw))
	for end := range len(text) + 1 {
		start := end
		for _, stop := range stops {
			if strings.HasSuffix(text[:end], stop) {
				start = min(start, end-len(stop))
			}
		}
		if start < end {
			return text[:start], true
		}
	}
	return text, false
}

func TestAnyCutIntoPiecesGivesTheSameText(t *testing.T) {
	joined := func(least, most int, parts ...string) *rapid.Generator[string] {
		return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(parts), least, most), func(p []string) string { return strings.Join(p, "") })
	}
	fixtures.Property(t, func(t *rapid.T) {
		raw := joined(1, 20, "a", "b", "é", "è", "字", "😀", "\xff", "\xe5\xad", "\x97").Draw(t, "raw")
		stops := rapid.SliceOfN(joined(1, 3, "a", "b", "é", "字", "😀", "\ufffd"), 0, 3).Draw(t, "stops")
		stage, got, stopped := NewStage(stops), "", false
		for rest := raw; rest != "" && !stopped; {
			size := min(len(rest), rapid.IntRange(0, 5).Draw(t, "piece"))
			var delta string
			if delta, stopped = stage.Add([]byte(rest[:size]), size == len(rest)); !utf8.ValidString(delta) {
				t.Fatalf("the delta %q is not UTF-8", delta)
			}
			got, rest = got+delta, rest[size:]
		}
		if want, wantStopped := visible(raw, stops); got != want || stopped != wantStopped {
			t.Fatalf("got %q, %t; want %q, %t", got, stopped, want, wantStopped)
		}
	})
}

func TestTextIsHeldNoLongerThanItMust(t *testing.T) {
	stage := NewStage([]string{"END"})
	for _, c := range [][2]string{{"the E", "the "}, {"N", ""}, {"d\xc3", "ENd"}, {"\xa9", "é"}} {
		if got, _ := stage.Add([]byte(c[0]), false); got != c[1] {
			t.Errorf("%q released %q, want %q", c[0], got, c[1])
		}
	}
}
