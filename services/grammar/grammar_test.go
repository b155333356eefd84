package grammar_test

import (
	"errors"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/baton/baton/services/fixtures"
	g "github.com/baton/baton/services/grammar"
)

func TestRunesAreExactlyTheirRange(t *testing.T) {
	near := rapid.Custom(func(t *rapid.T) rune {
		edge := rapid.OneOf(rapid.SampledFrom([]rune{0x80, 0x800, 0x1000, 0xd800, 0xe000, 0x10000, 0x40000, unicode.MaxRune}), rapid.Int32Range(0, unicode.MaxRune))
		return min(unicode.MaxRune, max(0, edge.Draw(t, "edge")+rapid.Int32Range(-70, 70).Draw(t, "offset")))
	})
	fixtures.Property(t, func(t *rapid.T) {
		first, last := near.Draw(t, "first"), near.Draw(t, "last")
		grammar := fixtures.Must(g.New(g.Alt(g.Runes(first, last), g.Text("never"))))
		for _, r := range []rune{first - 1, first, (first + last) / 2, last, last + 1, near.Draw(t, "other")} {
			if utf8.ValidRune(r) && grammar.Matches(string(r)) != (first <= r && r <= last) {
				t.Fatalf("wrong about %U", r)
			}
		}
		for _, broken := range []string{"\xc0\x80", "\xe0\x80\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"} {
			if grammar.Matches(broken) {
				t.Fatalf("%q is no character", broken)
			}
		}
	})
}

func TestMarkers(t *testing.T) {
	word := func(least, most int) *rapid.Generator[string] {
		return rapid.StringOfN(rapid.RuneFrom([]rune("ab!")), least, most, -1)
	}
	fixtures.Property(t, func(t *rapid.T) {
		marker, text, optional := word(1, 4).Draw(t, "marker"), word(0, 8).Draw(t, "text"), rapid.Bool().Draw(t, "optional")
		_, after, found := strings.Cut(text, marker)
		if fixtures.Must(g.New(g.Until(marker, g.Text("!"), optional))).Matches(text) != (after == "!" || optional && !found) {
			t.Fatal("Until is wrong")
		}
		if fixtures.Must(g.New(g.IfLeading(marker, g.Text("!")))).Matches(text) != (text == marker+"!" || !strings.HasPrefix(text, marker)) {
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
	if m := fixtures.Must(g.New(g.Seq(g.Optional(endless), g.Text("x")))).Matcher(); m.Allows([]byte("[")) || !m.Allows([]byte("x")) {
		t.Error("the matcher can enter a dead end")
	}
}

func TestAmbiguityIsCutOffButLengthIsNot(t *testing.T) {
	nested := new(g.Rule)
	nested.Define(g.Alt(g.Text("x"), g.Seq(g.Text("["), nested, g.Text("a")), g.Seq(g.Text("["), nested, g.Text("b"))))
	m, err := fixtures.Must(g.New(nested)).Matcher(), error(nil)
	for i := 0; i < 64 && err == nil; i++ {
		err = m.Accept([]byte("["))
	}
	if !errors.Is(err, g.ErrTooAmbiguous) {
		t.Errorf("got %v", err)
	}

	const length = 20_000
	m = fixtures.Must(g.New(g.Repeat(g.Runes('a', 'z'), length, length))).Matcher()
	for range length {
		fixtures.Check(t, m.Accept([]byte("a")))
	}
	if !m.Complete() || !m.Finished() {
		t.Error("the count was lost")
	}
}
