package llamacpp

import (
	"testing"

	"github.com/baton/baton/services/testkit"
)

func exported(t testing.TB, kind testkit.Kind, length int) []byte {
	e := open(t, Config{Model: testkit.Tiny{Kind: kind}.Write(t), Slots: 4, Batch: 64})
	prefill(t, e, 0, testkit.Prompt(1, length))
	return testkit.Must(e.Export(0, 0, length))
}

func TestOnlyTheSlidingWindowIsExported(t *testing.T) {
	// At 1,000 tokens, the window's cache has wrapped around.
	for _, length := range []int{1, testkit.Window, testkit.Window + 1, 1000} {
		full, after, _ := parseCache(exported(t, testkit.SlidingWindow, length)[stateHeaderBytes:], plainCellBytes)
		window, rest, ok := parseCache(after, plainCellBytes)
		if !ok || len(rest) > 0 || full.cellCount != length || window.cellCount != min(length, testkit.Window) {
			t.Errorf("%d tokens gave caches of %d and %d cells", length, full.cellCount, window.cellCount)
		}
	}
}
