package text

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/testkit"
)

// visible is the reference implementation. It returns the text up to the stop string that is complete first.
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
	testkit.Property(t, func(t *rapid.T) {
		raw := joined(1, 20, "a", "b", "é", "è", "字", "😀", "\xff", "\xe5\xad", "\x97").Draw(t, "raw")
		stops := rapid.SliceOfN(joined(1, 3, "a", "b", "é", "字", "😀", "\ufffd"), 0, 3).Draw(t, "stops")
		text := NewDetokenizer(nil, stops)
		got := ""
		stopped := false
		for rest := raw; rest != "" && !stopped; {
			size := min(len(rest), rapid.IntRange(0, 5).Draw(t, "piece"))
			var parts []formats.Part
			parts, stopped = text.Add(Piece{Bytes: []byte(rest[:size]), Last: size == len(rest)})
			for _, part := range parts {
				got += part.Text
				if !utf8.ValidString(part.Text) {
					t.Fatalf("the delta %q is not UTF-8", part.Text)
				}
			}
			rest = rest[size:]
		}
		if want, wantStopped := visible(raw, stops); got != want || stopped != wantStopped {
			t.Fatalf("got %q, %t; want %q, %t", got, stopped, want, wantStopped)
		}
	})
}

// show writes parts with a digit for each change of kind.
func show(parts []formats.Part) (shown string) {
	for i, part := range parts {
		if i == 0 || part.Kind != parts[i-1].Kind || part.Kind == formats.Call {
			shown += strconv.Itoa(int(part.Kind))
		}
		shown += part.Text
	}
	return shown
}

func TestAnyCutGivesTheSameReasoningTextAndCalls(t *testing.T) {
	words := []string{"<t>", "</t>", "<c>", "(", ":", `{"a":`, `"}\""`, "}", ");(", ")", " ", "\n", "x", "é", "\xc3", "<", "END", "EN"}
	testkit.Property(t, func(t *rapid.T) {
		form := &batonv1.AnswerForm{
			Reasoning: &batonv1.ReasoningForm{Open: "<t>", Close: "</t>", Begun: rapid.Bool().Draw(t, "begun")},
			Calls: &batonv1.CallForm{
				Trigger: "<c>", Open: "(", Middle: ":", Between: ");(", Close: ")",
				AfterText: rapid.Bool().Draw(t, "after text"), Required: rapid.Bool().Draw(t, "required"),
			},
		}
		raw := strings.Join(rapid.SliceOfN(rapid.SampledFrom(words), 1, 30).Draw(t, "raw"), "")
		stops := []string{"END", "x\nx"}
		want, wantStopped := NewDetokenizer(form, stops).Add(Piece{Bytes: []byte(raw), Last: true})
		var got []formats.Part
		text := NewDetokenizer(form, stops)
		stopped := false
		for rest := raw; rest != "" && !stopped; {
			size := min(len(rest), rapid.IntRange(0, 6).Draw(t, "piece"))
			var parts []formats.Part
			parts, stopped = text.Add(Piece{Bytes: []byte(rest[:size]), Last: size == len(rest)})
			got = append(got, parts...)
			rest = rest[size:]
		}
		if show(got) != show(want) || stopped != wantStopped {
			t.Fatalf("got %q, %t; want %q, %t", show(got), stopped, show(want), wantStopped)
		}
	})
}

func TestTextIsHeldNoLongerThanItMust(t *testing.T) {
	text := NewDetokenizer(nil, []string{"END"})
	for _, c := range [][2]string{{"the E", "1the "}, {"N", ""}, {"d\xc3", "1ENd"}, {"\xa9", "1é"}} {
		if got, _ := text.Add(Piece{Bytes: []byte(c[0])}); show(got) != c[1] {
			t.Errorf("%q released %q, want %q", c[0], show(got), c[1])
		}
	}
}

func TestStopStringsSpareReasoningAndEarlyText(t *testing.T) {
	text := NewDetokenizer(&batonv1.AnswerForm{Reasoning: &batonv1.ReasoningForm{Open: "<t>", Close: "</t>"}}, []string{"."})
	first, _ := text.Add(Piece{Bytes: []byte("<t>a.b</t>")})
	early, _ := text.Add(Piece{Bytes: []byte("c."), IgnoreStops: true})
	late, stopped := text.Add(Piece{Bytes: []byte("d.e")})
	if got := show(slices.Concat(first, early, late)); got != "0a.b1c.d" || !stopped || text.Withheld() != len(".e") {
		t.Errorf("got %q, %t, with %d bytes withheld", got, stopped, text.Withheld())
	}
}
