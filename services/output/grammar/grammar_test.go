package grammar_test

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"pgregory.net/rapid"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/testkit"
)

func TestRunesAreExactlyTheirRange(t *testing.T) {
	near := rapid.Custom(func(t *rapid.T) rune {
		boundaries := rapid.SampledFrom([]rune{0x80, 0x800, 0x1000, 0xd800, 0xe000, 0x10000, 0x40000, unicode.MaxRune})
		edge := rapid.OneOf(boundaries, rapid.Int32Range(0, unicode.MaxRune))
		return min(unicode.MaxRune, max(0, edge.Draw(t, "edge")+rapid.Int32Range(-70, 70).Draw(t, "offset")))
	})
	testkit.Property(t, func(t *rapid.T) {
		first, last := near.Draw(t, "first"), near.Draw(t, "last")
		grammar := testkit.Must(g.New(g.Alt(g.Runes(first, last), g.Text("never"))))
		for _, r := range []rune{first - 1, first, (first + last) / 2, last, last + 1, near.Draw(t, "other")} {
			if utf8.ValidRune(r) && grammar.Matcher().Fits(string(r)) != (first <= r && r <= last) {
				t.Fatalf("wrong about %U", r)
			}
		}
		for _, broken := range []string{"\xc0\x80", "\xe0\x80\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"} {
			if grammar.Matcher().Fits(broken) {
				t.Fatalf("%q is no character", broken)
			}
		}
	})
}

func TestMarkers(t *testing.T) {
	word := func(least, most int) *rapid.Generator[string] {
		return rapid.StringOfN(rapid.RuneFrom([]rune("ab!")), least, most, -1)
	}
	testkit.Property(t, func(t *rapid.T) {
		marker := word(1, 4).Draw(t, "marker")
		text := word(0, 8).Draw(t, "text")
		optional := rapid.Bool().Draw(t, "optional")
		_, after, found := strings.Cut(text, marker)
		if testkit.Must(g.New(g.Until(marker, g.Text("!"), optional))).Matcher().Fits(text) != (after == "!" || optional && !found) {
			t.Fatal("Until is wrong")
		}
		fits := testkit.Must(g.New(g.IfLeading(marker, g.Text("!")))).Matcher().Fits(text)
		if fits != (text == marker+"!" || !strings.HasPrefix(text, marker)) {
			t.Fatal("IfLeading is wrong")
		}
	})
}

func TestWhatCannotEndCannotBegin(t *testing.T) {
	endless := new(g.Rule)
	endless.Define(g.Seq(g.Text("["), endless))
	if _, err := g.New(endless); !errors.Is(err, g.ErrEmpty) {
		t.Errorf("got %v", err)
	}
	if m := testkit.Must(g.New(g.Seq(g.Optional(endless), g.Text("x")))).Matcher(); m.Allows([]byte("[")) || !m.Allows([]byte("x")) {
		t.Error("the matcher can enter a dead end")
	}
}

func TestAmbiguityIsCutOffButLengthIsNot(t *testing.T) {
	nested := new(g.Rule)
	nested.Define(g.Alt(g.Text("x"), g.Seq(g.Text("["), nested, g.Text("a")), g.Seq(g.Text("["), nested, g.Text("b"))))
	m := testkit.Must(g.New(nested)).Matcher()
	var err error
	for i := 0; i < 64 && err == nil; i++ {
		err = m.Accept([]byte("["))
	}
	if !errors.Is(err, g.ErrTooAmbiguous) {
		t.Errorf("got %v", err)
	}

	const length = 20_000
	m = testkit.Must(g.New(g.Repeat(g.Runes('a', 'z'), length, length))).Matcher()
	for range length {
		testkit.Check(t, m.Accept([]byte("a")))
	}
	if !m.Complete() || !m.Finished() {
		t.Error("the count was lost")
	}
}

// Neither the pruning of dominated parses nor the shared prefixes of Texts may change which texts match.
func TestCountsAndListsAgreeWithRegexp(t *testing.T) {
	word := rapid.StringOfN(rapid.RuneFrom([]rune("ab")), 0, 3, -1)
	var draw func(t *rapid.T, depth int) (*g.Rule, string)
	draw = func(t *rapid.T, depth int) (*g.Rule, string) {
		if depth == 0 {
			words := rapid.SliceOfN(word, 1, 4).Draw(t, "words")
			return g.Texts(words...), "(" + strings.Join(words, "|") + ")"
		}
		item, source := draw(t, depth-1)
		next, nextSource := draw(t, rapid.IntRange(0, depth-1).Draw(t, "depth"))
		least := rapid.IntRange(0, 2).Draw(t, "least")
		most := least + rapid.IntRange(0, 3).Draw(t, "more")
		return g.Seq(g.Repeat(item, least, most), next), fmt.Sprintf("(%s{%d,%d}%s)", source, least, most, nextSource)
	}
	testkit.Property(t, func(t *rapid.T) {
		rule, source := draw(t, rapid.IntRange(0, 2).Draw(t, "depth"))
		m := testkit.Must(g.New(rule)).Matcher()
		want := regexp.MustCompile("^" + source + "$")
		for range 10 {
			text := rapid.StringOfN(rapid.RuneFrom([]rune("aab")), 0, 14, -1).Draw(t, "text")
			if m.Fits(text) != want.MatchString(text) {
				t.Fatalf("%s is wrong about %q", source, text)
			}
		}
	})
}

func TestForksShareTheirWork(t *testing.T) {
	m := testkit.Must(g.New(g.Repeat(g.Optional(g.Text("a")), 100, 100))).Matcher()
	first, second := m.Fork(), m.Fork()
	testkit.Check(t, first.Accept([]byte("aaa")))
	before := m.Work()
	testkit.Check(t, second.Accept([]byte("aaa")))
	if before == 0 || m.Work() != before || !m.Fits(strings.Repeat("a", 100)) {
		t.Errorf("the work went from %d to %d", before, m.Work())
	}
}
