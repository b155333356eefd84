package llamacpp

import (
	"bytes"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/baton/baton/services/fixtures"
)

func exported(t testing.TB, kind fixtures.Kind, length int) []byte {
	e := open(t, Config{Model: fixtures.Tiny{Kind: kind}.Write(t), Slots: 4, Batch: 64})
	fill(t, e, 0, fixtures.Prompt(1, length))
	return fixtures.Must(e.Export(0, 0, length))
}

func TestOnlyTheWindowIsHandedOver(t *testing.T) {
	// The longest has gone round the window's cache.
	for _, length := range []int{1, fixtures.Window, fixtures.Window + 1, 1000} {
		full, after, _ := parseCache(exported(t, fixtures.SlidingWindow, length)[stateHeaderBytes:])
		window, rest, ok := parseCache(after)
		if !ok || len(rest) > 0 || len(full.cells) != length*cellBytes || len(window.cells) != min(length, fixtures.Window)*cellBytes {
			t.Errorf("%d tokens gave caches of %d and %d cells", length, len(full.cells)/cellBytes, len(window.cells)/cellBytes)
		}
	}
}

func TestStatesWithoutAWindowAreNotTrimmed(t *testing.T) {
	for _, kind := range []fixtures.Kind{fixtures.Dense, fixtures.Recurrent, fixtures.Hybrid} {
		for _, length := range []int{1, 2, 300} {
			if state := exported(t, kind, length); !bytes.Equal(trimWindow(slices.Clone(state), length-1), state) {
				t.Errorf("a %s state of %d tokens was changed", kind, length)
			}
		}
	}
}

func TestTrimmingTakesAnyLayout(t *testing.T) {
	state := exported(t, fixtures.SlidingWindow, 2)
	fixtures.Property(t, func(t *rapid.T) {
		changed := slices.Clone(state)
		changed[rapid.IntRange(0, len(state)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
		changed = changed[:len(state)-rapid.IntRange(0, len(state)).Draw(t, "cut")]
		if trimmed := trimWindow(changed, 1); len(trimmed) > len(changed) {
			t.Fatalf("%d bytes became %d", len(changed), len(trimmed))
		}
	})
}

func FuzzKVState(f *testing.F) {
	for _, kind := range []fixtures.Kind{fixtures.SlidingWindow, fixtures.Dense} {
		f.Add(exported(f, kind, 2), 1)
	}
	f.Fuzz(func(t *testing.T, state []byte, first int) {
		trimmed := trimWindow(slices.Clone(state), first)
		if len(trimmed) > len(state) || !bytes.Equal(trimWindow(slices.Clone(trimmed), first), trimmed) {
			t.Fatalf("%d bytes became %d, or trimming again changed them", len(state), len(trimmed))
		}
	})
}
