package llamacpp

import (
	"testing"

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
		full, after, _ := parseCache(exported(t, fixtures.SlidingWindow, length)[stateHeaderBytes:], plainCellBytes)
		window, rest, ok := parseCache(after, plainCellBytes)
		if !ok || len(rest) > 0 || full.cellCount != length || window.cellCount != min(length, fixtures.Window) {
			t.Errorf("%d tokens gave caches of %d and %d cells", length, full.cellCount, window.cellCount)
		}
	}
}
